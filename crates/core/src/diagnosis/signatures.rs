//! The table that classes a failure by the text that it left.

use crate::model::signature::Signature;

use crate::model::record::Class::{self, Device, Node, Planned, Transient, User, Victim};

#[derive(Debug, PartialEq)]
pub struct Match<'a> {
    pub line: &'a str,
    pub class: Class,
    pub hint: Option<String>,
}

/// Finds the first row, a user's before a built-in one, that matches a line of `text`.
pub fn find<'a>(overrides: &[Signature], text: &'a str) -> Option<Match<'a>> {
    let mut lines: Vec<&str> =
        text.lines().filter(|line| !ADVICE.iter().any(|advice| line.contains(advice))).collect();
    for row in overrides {
        let matching = row.pattern.matching(&lines);
        if row.class == Class::Watch {
            lines.retain(|line| !matching.contains(line));
        } else if let Some(line) = matching.last() {
            return Some(Match { line, class: row.class, hint: row.hint.clone() });
        }
    }
    BUILT_IN.iter().find_map(|row| {
        let line = lines.iter().rfind(|line| row.texts.iter().any(|text| line.contains(text)))?;
        Some(Match { line, class: row.class, hint: row.hint.map(str::to_owned) })
    })
}

/// The text by which the built-in table recognises a line.
pub fn built_in_text(line: &str) -> Option<&'static str> {
    BUILT_IN.iter().flat_map(|row| row.texts).copied().find(|text| line.contains(text))
}

/// The class that a user's row gives to one line.
pub fn overridden(overrides: &[Signature], line: &str) -> Option<Class> {
    overrides.iter().find(|row| !row.pattern.matching(&[line]).is_empty()).map(|row| row.class)
}

/// What a warm-started rank prints when it cannot continue, and needs a new attempt.
pub const WARM_START_VOID: &str = "this warm start is void";

/// PyTorch appends these lines to every CUDA error, whatever the cause.
const ADVICE: [&str; 2] = ["CUDA_LAUNCH_BLOCKING", "TORCH_USE_CUDA_DSA"];

/// How gloo, and PyTorch in its debug mode, say that the ranks' collectives differ.
pub(super) const MISMATCHES: &[&str] = &[
    "op.preamble.length <= op.nbytes",
    "Received data size doesn't match expected size",
    "Detected mismatch between collectives",
];

/// Errors in reaching something outside the job, which any node would meet.
pub(super) const SERVICE_ERRORS: &[&str] = &[
    "Temporary failure in name resolution",
    "Unable to contact slurm controller",
    "Max retries exceeded with url",
    "ConnectionError",
    "ConnectionResetError",
    "ConnectionRefusedError",
    "ConnectTimeout",
    "ReadTimeout",
    "TimeoutError",
];

struct Row {
    class: Class,
    texts: &'static [&'static str],
    hint: Option<&'static str>,
}

const fn row(class: Class, texts: &'static [&'static str], hint: Option<&'static str>) -> Row {
    Row { class, texts, hint }
}

/// The first match wins, so hardware comes first and catch-all wordings last.
const BUILT_IN: &[Row] = &[
    row(Planned, &[WARM_START_VOID], None),
    row(Planned, &["DUE TO PREEMPTION", "DUE TO TIME LIMIT", "DUE TO JOB REQUEUE"], None),
    row(Transient, &["remuster.TransientError"], None),
    row(
        Device,
        &["uncorrectable ECC error encountered", "uncorrectable NVLink error detected"],
        Some("look for an Xid line in `dmesg`, and reset or replace that GPU"),
    ),
    row(
        Node,
        &[
            "system not yet initialized",
            "unsupported display driver",
            "no CUDA-capable device",
            "No CUDA GPUs are available",
            "CUDA unknown error",
            "CUDA driver initialization failed",
            "Found no NVIDIA driver",
            "requires at least one CUDA device",
            "no GPUs found",
            "hardware stack error",
            "Unable to determine the device handle for GPU",
        ],
        Some("check the driver and the GPUs with `nvidia-smi`"),
    ),
    row(
        Node,
        &[
            "DUE TO NODE FAILURE",
            "Node failure on",
            "Kill task failed",
            "JOB NOT ENDING WITH SIGNALS",
        ],
        None,
    ),
    row(
        User,
        &["CUDA out of memory"],
        Some("use a smaller batch, or look for another process on this GPU with `nvidia-smi`"),
    ),
    row(User, &["oom_kill event"], Some("ask for more memory, or use less")),
    row(
        User,
        &["an illegal memory access was encountered", "misaligned address"],
        Some("this is most often a bug in a kernel; an Xid line in `dmesg` would point at the GPU"),
    ),
    row(
        User,
        &[
            "Error while creating shared memory segment",
            "insufficient shared memory",
            "out of shared memory",
            "unable to allocate shared memory",
            "unable to write to file </torch_",
            "unable to resize file </torch_",
        ],
        Some("make /dev/shm larger, or give the DataLoader fewer workers or smaller batches"),
    ),
    row(
        User,
        &["No space left on device", "Disk quota exceeded"],
        Some("free space on the disk that it writes to, or keep fewer checkpoints"),
    ),
    row(
        User,
        &["PytorchStreamWriter failed writing", "unexpected pos "],
        Some(
            "torch.save fails like this when the disk is full; look at its free space and your quota",
        ),
    ),
    row(User, MISMATCHES, Some(super::blockage::CONFLICT_HINT)),
    row(
        User,
        &[
            "invalid device ordinal",
            "Duplicate GPU detected",
            "Multiple Ranks are using the same GPU",
        ],
        Some("start at most one rank for each GPU, and choose the device by LOCAL_RANK"),
    ),
    row(
        User,
        &["no socket interface found", "Unable to find address for"],
        Some("name an interface that exists in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME"),
    ),
    row(
        User,
        &["ModuleNotFoundError"],
        Some("install the module, or name another interpreter in PYTHON_EXEC"),
    ),
    row(
        User,
        &[
            "device-side assert triggered",
            "no kernel image is available",
            "ncclInvalidUsage",
            "ncclInvalidArgument",
            "SyntaxError",
            "error: unrecognized arguments",
            "error: the following arguments are required",
        ],
        None,
    ),
    row(
        Transient,
        &[
            "EADDRINUSE",
            "Address already in use",
            "address already in use",
            "Failed to add port to server",
        ],
        Some(
            "another process has the port; the agent holds MASTER_PORT unless TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 is set",
        ),
    ),
    row(
        Victim,
        &[
            "Invalid access of peer GPU memory over nvlink",
            "Got completion from peer",
            "remote process exited or there was a network error",
            "Watchdog caught collective operation timeout",
            "Connection closed by peer",
            "Read error [",
            "ms for recv operation",
            "ms for send operation",
            "Gloo connectFullMesh failed",
            "gloo/transport/tcp",
            "DistStoreError",
            "DUE TO TASK FAILURE",
        ],
        None,
    ),
    row(
        Transient,
        &[
            "unspecified launch failure",
            "the launch timed out",
            "busy or unavailable",
            "unhandled system error",
            "unhandled cuda error",
            "Socket timed out on send/recv",
            "is killed by signal",
            "Stale file handle",
            "Input/output error",
            "DistNetworkError",
        ],
        None,
    ),
    // These come with any failure of NCCL, so its more exact messages go first.
    row(
        Victim,
        &[
            "] Operation timed out after",
            "NCCL operation timed out",
            "Aborting process on rank",
            "we are taking the entire process down",
            "NCCL operation failed",
            "communicator was aborted",
            "NCCL has aborted a collective",
        ],
        None,
    ),
    row(Transient, SERVICE_ERRORS, None),
];

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::signature::Pattern;

    fn class_of(overrides: &[Signature], text: &str) -> Option<Class> {
        find(overrides, text).map(|found| found.class)
    }

    #[test]
    fn known_messages_get_their_class() {
        let cases = [
            ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", Some(User)),
            ("RuntimeError: CUDA error: uncorrectable ECC error encountered", Some(Device)),
            ("RuntimeError: [pair.cc:547] Connection closed by peer [127.0.0.1]:1", Some(Victim)),
            (
                "NCCL error: unhandled cuda error\nLast error:\nCuda failure 'invalid device ordinal'",
                Some(User),
            ),
            ("NCCL error: unhandled system error", Some(Transient)),
            ("*** STEP 7.0 ON a CANCELLED AT 10:00 DUE TO PREEMPTION ***", Some(Planned)),
            ("Compile with `TORCH_USE_CUDA_DSA` if device-side assert triggered", None),
            ("ValueError: bad batch", None),
            ("[TC][rank=1] Operation timed out after 600000 ms", Some(Victim)),
            ("curl: (28) Operation timed out after 30000 milliseconds", None),
            ("DistBackendError: NCCL communicator was aborted on rank 3", Some(Victim)),
            ("DistBackendError: NCCL has aborted a collective: TIMEOUT", Some(Victim)),
            ("NCCL operation failed: unhandled system error", Some(Transient)),
            ("RuntimeError: No CUDA GPUs are available", Some(Node)),
            ("RuntimeError: CUDA unknown error - this may be due to", Some(Node)),
            ("RuntimeError: Timed out waiting for the dataset lock", None),
            ("Timed out waiting 1800000ms for recv operation to complete", Some(Victim)),
        ];
        for (text, class) in cases {
            assert_eq!(class_of(&[], text), class, "{text}");
        }
    }

    #[test]
    fn a_users_row_overrides_or_mutes_a_built_in_one() {
        let rows = |pattern, class| [Signature { pattern, class, hint: None }];
        let text = "CUDA out of memory";
        assert_eq!(
            class_of(&rows(Pattern::Regex("out of m.*y$".into()), Transient), text),
            Some(Transient)
        );
        assert_eq!(class_of(&rows(Pattern::Text("out of".into()), Class::Watch), text), None);
        assert_eq!(class_of(&rows(Pattern::Text("other".into()), Node), text), Some(User));
    }
}
