//! What a rank's processes ask of their agent when they turn out to be launchers themselves.
//!
//! The other end is `python/remuster/_launchers.py`.

use std::ffi::OsString;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{Path, PathBuf};
use std::{env, fs};

use remuster_core::model::launch::NumaBinding;
use remuster_protocol::accept::accept_with_retry;
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use crate::config::{Config, Program};
use crate::process;

/// This is more than the kernel allows a command line.
const REQUEST_BYTES_MAX: u64 = 16 << 20;
/// The launchers whose processes remuster sees only as one rank, by the names that they give themselves.
const SCRIPT_BYTES_MAX: u64 = 256 << 10;
const LAUNCHERS: [(&str, &str); 8] = [
    ("pt_elastic", "torchrun"),
    ("deepspeed", "deepspeed"),
    ("mpirun", "mpirun"),
    ("mpiexec", "mpiexec"),
    ("mpiexec.hydra", "mpiexec"),
    ("orterun", "mpirun"),
    ("prterun", "mpirun"),
    ("horovodrun", "horovodrun"),
];
/// Stands in front of the real torchrun, for a script that has set PYTHONPATH anew. A shell runs its second line, and
/// Python the rest.
const SHIM: &str = r#"#!/bin/sh
"""exec" "${0%/*}/next" "$@"
"""
import runpy
runpy.run_module("torch.distributed.run", run_name="__main__", alter_sys=True)
"#;
const SHIM_NEXT: &str = r#"#!/bin/sh
own=${0%/*}
PATH=:$PATH:
PATH=${PATH%%":$own:"*}:${PATH#*":$own:"}
PATH=${PATH#:}
PATH=${PATH%:}
read -r package <"$own/package"
read -r role <"$own/role"
PYTHONPATH=$package${PYTHONPATH:+:$PYTHONPATH} REMUSTER_SHIM=$role exec torchrun "$@"
"#;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// torchrun is about to start its ranks.
    Torchrun(Torchrun),
    /// JAX's coordinator is about to listen on `MASTER_PORT`.
    VacatePort,
}

#[derive(Deserialize)]
pub struct Torchrun {
    /// The program, and then its arguments. Each is bytes, since it need not be UTF-8.
    command: Vec<Vec<u8>>,
    /// How many of those words start a Python script. It is 0 if the ranks cannot be forked.
    python_words: usize,
    pub ranks: u32,
    /// Whether the user has told torchrun that it has one node. It is `None` if they have not said how many.
    pub is_alone: Option<bool>,
    pub virtual_local_rank: bool,
    pub numa_binding: Option<NumaBinding>,
}

impl Torchrun {
    /// The ranks' program, and whether it can start warm.
    pub fn program(&self) -> Option<(Program, bool)> {
        let words: Vec<OsString> = self.command.iter().cloned().map(OsString::from_vec).collect();
        let (leading, arguments) = words.split_at_checked(self.python_words.max(1))?;
        let (executable, leading, arguments) =
            (leading[0].clone(), leading[1..].to_vec(), arguments.to_vec());
        Some((Program { executable, leading, arguments }, self.python_words > 0))
    }
}

/// Whether a wrapper's command or script gives some launcher a number of nodes. A torchrun to which it gives
/// none is then meant for one node, as a step that prepares data is.
pub fn states_nodes(wrapper: &Program) -> bool {
    let mentions = |text: &[u8]| {
        let text = String::from_utf8_lossy(text).to_lowercase();
        ["nnodes", "num_machines"].iter().any(|flag| text.contains(flag))
    };
    let is_script = |word: &OsString| {
        fs::metadata(word).is_ok_and(|file| file.is_file() && file.len() <= SCRIPT_BYTES_MAX)
    };
    let mut words =
        [&wrapper.executable].into_iter().chain(&wrapper.leading).chain(&wrapper.arguments);
    words.any(|word| {
        mentions(word.as_encoded_bytes())
            || (is_script(word) && fs::read(word).is_ok_and(|text| mentions(&text)))
    })
}

pub struct Call {
    pub request: Request,
    pub socket: BufReader<UnixStream>,
}

/// Listens for calls from this process's descendants, on the socket with this id.
pub fn listen(id: u64) -> io::Result<mpsc::Receiver<Call>> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(format!(
        "remuster-launchers-{id:016x}"
    ))?)?;
    listener.set_nonblocking(true)?;
    let (listener, (calls, receiver)) =
        (tokio::net::UnixListener::from_std(listener)?, mpsc::channel(1));
    tokio::spawn(async move {
        loop {
            let (stream, _) = accept_with_retry(|| listener.accept()).await;
            tokio::spawn(receive(stream, calls.clone()));
        }
    });
    Ok(receiver)
}

async fn receive(stream: UnixStream, calls: mpsc::Sender<Call>) -> Option<()> {
    // The answer holds the job's secret.
    let pid = stream.peer_cred().ok()?.pid()?.unsigned_abs();
    std::iter::successors(Some(pid), |&pid| Some(process::stat(pid)?.parent))
        .find(|&pid| pid == std::process::id())?;
    let (mut socket, mut line) = (BufReader::new(stream), String::new());
    (&mut socket).take(REQUEST_BYTES_MAX).read_line(&mut line).await.ok()?;
    calls.send(Call { request: serde_json::from_str(&line).ok()?, socket }).await.ok()
}

/// A `PATH` on which torchrun is sure to find its agent, if a container's command may call it.
pub fn path_with_shim(config: &Config, id: u64) -> Option<OsString> {
    let directories: Vec<PathBuf> =
        env::split_paths(&env::var_os("PATH").filter(|_| config.is_opaque)?).collect();
    directories.iter().find(|directory| directory.join("torchrun").is_file())?;
    let own = Path::new(&config.scratch).join("bin");
    fs::create_dir_all(&own).ok()?;
    let files = [
        ("torchrun", SHIM.as_bytes()),
        ("next", SHIM_NEXT.as_bytes()),
        ("package", config.python_path.as_encoded_bytes()),
        ("role", &format!("launcher:{id}").into_bytes()),
    ];
    for (name, text) in files {
        let mut file = fs::File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o700)
            .open(own.join(name))
            .ok()?;
        io::Write::write_all(&mut file, text).ok()?;
    }
    // On a mount that runs no programs, a shell passes over the shim.
    env::join_paths([own].into_iter().chain(directories)).ok()
}

/// Says what a job lacks, if one of these processes is a launcher with processes of its own.
pub fn foreign_launcher(family: &[u32]) -> Option<String> {
    let launcher = |&pid: &u32| {
        let name = process::stat(pid)?.name;
        LAUNCHERS
            .iter()
            .find(|(own, _)| *own == name)
            .filter(|_| !process::children(pid).is_empty())
    };
    let (_, name) = family.iter().find_map(launcher)?;
    Some(format!(
        "WARNING: {name} starts this job's processes, and remuster cannot take its place; a fault restarts the whole command cold, with no snapshot, and no rank is named"
    ))
}
