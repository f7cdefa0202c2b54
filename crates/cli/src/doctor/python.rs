//! The Python that `remuster run` would use, its torch, and the GPUs.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use remuster_agent::{machine_gpus, process};
use remuster_core::wording::{counted, shell_word};
use serde::Deserialize;

use super::Check;
use remuster_launcher::program;

/// The oldest supported Python, as in pyproject.toml.
const VERSION_MIN: [u32; 3] = [3, 9, 0];
/// As in `python/remuster/_torch.py`.
const TORCH_MIN: [u32; 2] = [2, 7];
/// Importing torch from a cold network file system can take a minute.
const PROBE_TIMEOUT: Duration = Duration::from_secs(120);
const PROBE: &str = include_str!("../../../../python/remuster/_doctor.py");
/// Docker's default is 64 MiB, which a DataLoader's workers soon fill.
const SHARED_MEMORY_MIN: u64 = 256 << 20;

/// What the probe found out before it ended or failed.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Findings {
    python: Option<[u32; 3]>,
    torch: Option<String>,
    cuda: Option<String>,
    backends: Vec<String>,
    has_reduced: bool,
    gpus: Option<u32>,
    error: Option<String>,
}

pub(super) fn checks() -> Vec<Check> {
    let gpus = machine_gpus().len() as u32;
    let found = program::interpreter().map(|python| (probe(&python), python));
    let (first, found) = match found {
        Ok((found, python)) => (vec![version(&python, &found), torch(&python, &found)], found),
        Err(error) => {
            let torch = Check::skipped("torch", "there is no Python");
            (vec![Check::of("python", Err(error)), torch], Findings::default())
        }
    };
    first.into_iter().chain([devices(gpus, &found)]).chain(shared_memory()).collect()
}

fn probe(python: &Path) -> Findings {
    let mut command = Command::new(python);
    command.args(["-c", PROBE]).stdin(Stdio::null());
    let (ending, [stdout, stderr]) = match process::output_within(&mut command, PROBE_TIMEOUT) {
        Ok((status, streams)) => (format!("it ended with {status}"), streams),
        Err(error) => (error.to_string(), Default::default()),
    };
    let last = stdout.lines().rev().find_map(|line| serde_json::from_str(line).ok());
    let found: Findings = last.unwrap_or_default();
    let said = stderr.lines().rfind(|line| !line.trim().is_empty()).map(str::to_owned);
    let error = found.error.clone().or(said).unwrap_or(ending);
    Findings { error: Some(remuster_core::text::clipped(&error, 300)), ..found }
}

fn version(python: &Path, found: &Findings) -> Check {
    let (path, error) = (python.display(), found.error.as_deref().unwrap_or_default());
    let hint = "activate an environment with Python 3.9 or later, or set PYTHON_EXEC to one";
    match found.python {
        None => Check::error("python", format!("{path} does not run: {error}"), hint),
        Some(version @ [major, minor, _]) if version < VERSION_MIN => {
            Check::error("python", format!("{path} is {major}.{minor}, which is too old"), hint)
        }
        Some([major, minor, patch]) => {
            Check::ok("python", format!("{major}.{minor}.{patch}, {path}"))
        }
    }
}

fn is_too_old(torch: &str) -> bool {
    torch.split('.').map_while(|number| number.parse::<u32>().ok()).lt(TORCH_MIN)
}

fn torch(python: &Path, found: &Findings) -> Check {
    let error = found.error.as_deref().unwrap_or_default();
    let install = format!("{} -m pip install torch", shell_word(&python.to_string_lossy()));
    match &found.torch {
        None if found.python.is_none() => Check::skipped("torch", "Python does not run"),
        None => Check::error(
            "torch",
            format!("it cannot be imported: {error}"),
            format!(
                "activate the environment that has it, or run `{install}`; only training needs it"
            ),
        ),
        Some(version) if found.backends.is_empty() => Check::error(
            "torch",
            format!("{version} was built without torch.distributed"),
            format!("install an official build: `{install} --force-reinstall`"),
        ),
        Some(version) if !found.has_reduced => Check::error(
            "torch",
            format!("{version} cannot form a process group: {error}"),
            "set GLOO_SOCKET_IFNAME to an interface that `ip address` lists, or unset it",
        ),
        Some(version) if is_too_old(version) => Check::warning(
            "torch",
            format!(
                "{version} is older than {}.{}, so it gets restarts, but no snapshots and no training API",
                TORCH_MIN[0], TORCH_MIN[1]
            ),
            format!("run `{install} --upgrade`"),
        ),
        Some(version) => {
            Check::ok("torch", format!("{version}, with {}", found.backends.join(" and ")))
        }
    }
}

fn devices(listed: u32, found: &Findings) -> Check {
    let gpus = counted(listed, "GPU");
    let is_hidden = std::env::var_os("CUDA_VISIBLE_DEVICES").is_some();
    match (listed, found.gpus, &found.cuda) {
        (0, Some(count @ 1..), _) => Check::warning(
            "gpus",
            format!(
                "torch has {}, but NVML lists none, so no device fault is seen",
                counted(count, "GPU")
            ),
            "on NVIDIA, put libnvidia-ml.so.1 on the library path; on others, give jobs a --probe",
        ),
        (0, ..) if is_hidden => Check::ok("gpus", "none, by CUDA_VISIBLE_DEVICES"),
        (0, ..) if Path::new("/dev/nvidiactl").exists() => Check::error(
            "gpus",
            "there is an NVIDIA driver, but NVML lists no GPU",
            "see what `nvidia-smi` says; after an upgrade of the driver, reboot",
        ),
        (0, ..) => Check::ok("gpus", "none, so jobs run on CPUs"),
        (_, None, _) => Check::ok("gpus", gpus),
        (_, Some(0), None) => Check::error(
            "gpus",
            format!("{gpus}, but this torch was built without CUDA"),
            "install a build for CUDA; pytorch.org says which",
        ),
        (_, Some(count), cuda) if count < listed => Check::error(
            "gpus",
            format!("{gpus}, of which torch can use {count}"),
            format!(
                "check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` shows a driver for CUDA {}",
                cuda.as_deref().unwrap_or_default()
            ),
        ),
        _ => Check::ok("gpus", format!("{gpus}, which torch can use and NVML watches")),
    }
}

fn shared_memory() -> Option<Check> {
    let bytes =
        super::home::free_bytes("/dev/shm".as_ref()).filter(|&own| own < SHARED_MEMORY_MIN)?;
    Some(Check::warning(
        "memory",
        format!(
            "/dev/shm has {} MiB free, so a DataLoader's workers may die of SIGBUS",
            bytes >> 20
        ),
        "enlarge it, as with `docker run --shm-size=8g`",
    ))
}
