//! Starts pods' supervisors on a thread of its own, so that no job's recovery waits for that.

use std::ffi::{CString, c_char};
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::mpsc::{SyncSender, sync_channel};

use remuster_controller::wall_clock;
use remuster_core::model::node::End;
use remuster_core::model::pod::{Failure, PodPhase, PodStatus};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Resource, getrlimit};

use crate::POD_ID_VARIABLE;

/// The server's own variables, which no job may see.
const PRIVATE: [&str; 3] = ["REMUSTER_TOKEN", "REMUSTER_SECRET", "REMUSTER_WEBHOOK"];
/// The most starts that can be queued. Each holds descriptors, so the queue is also kept to a small share of
/// their limit.
const WAITING_MAX: u64 = 4096;

pub struct Start {
    pub name: String,
    /// The supervisor's configuration, from [`input`].
    pub input: File,
    /// The pod's status file, which gets the reason if the supervisor cannot be started.
    pub record: PathBuf,
    /// `listener` and `lock` stay open in the supervisor.
    pub listener: OwnedFd,
    pub lock: Option<OwnedFd>,
}

pub fn starter() -> io::Result<SyncSender<Start>> {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let (sender, starts) = sync_channel::<Start>(WAITING_MAX.min(limit / 16) as usize);
    // The thread opens nothing, so that a lack of descriptors cannot fail a start.
    let null = File::options().write(true).open("/dev/null")?;
    std::thread::Builder::new().name("remuster-start".into()).spawn(move || {
        for start in starts {
            if let Err(error) = spawn(&start, &null) {
                // The record is read when the socket closes. If it cannot be written, the pod counts as gone.
                let json = serde_json::to_vec(&failed(&error)).unwrap_or_default();
                let _ = fs::write(&start.record, json);
            }
        }
    })?;
    Ok(sender)
}

pub fn failed(error: &io::Error) -> PodStatus {
    let reason = Some(format!("could not start: {error}"));
    let (stderr, stdout) = Default::default();
    let failures = vec![Failure { end: End::Code(126), reason, oom: None, stderr, stdout }];
    let (sequence, at, phase) = (u64::MAX, wall_clock(), PodPhase::Failed);
    PodStatus { sequence, at, phase, failures, ..PodStatus::default() }
}

pub fn input(config: &[u8]) -> io::Result<File> {
    let mut input = File::from(memfd_create("remuster-pod", MemfdFlags::CLOEXEC)?);
    input.write_all(config)?;
    input.rewind()?;
    Ok(input)
}

fn spawn(start: &Start, null: &File) -> io::Result<()> {
    // Before glibc 2.29, only a descriptor that is copied to another number survives exec. So the listener
    // and the lock take the numbers that were just freed.
    let (free, also_free) = (start.input.as_raw_fd(), null.as_raw_fd());
    let mut copies = vec![(free, 0), (also_free, 1), (also_free, 2)];
    copies.push((start.listener.as_raw_fd(), free));
    copies.extend(start.lock.iter().map(|lock| (lock.as_raw_fd(), also_free)));
    let arguments = ["remuster", "pod", "--launcher-fd", &free.to_string()].map(CString::new);
    let is_passed = |name: &std::ffi::OsString| {
        name != POD_ID_VARIABLE && PRIVATE.iter().all(|own| name != own)
    };
    let variables = std::env::vars_os().filter(|(name, _)| is_passed(name));
    let variables = variables.chain([(POD_ID_VARIABLE.into(), start.name.clone().into())]);
    let variables = variables
        .map(|(name, value)| CString::new([name.into_vec(), value.into_vec()].join(&b'=')));
    let arguments: Vec<CString> = arguments.into_iter().collect::<Result<_, _>>()?;
    spawn_self(&arguments, &variables.collect::<Result<Vec<_>, _>>()?, &copies)
}

/// Starts this program in a session of its own. `Command` would fork for that, which takes a large server 10
/// ms.
fn spawn_self(
    arguments: &[CString],
    variables: &[CString],
    copies: &[(RawFd, RawFd)],
) -> io::Result<()> {
    let list = |all: &[CString]| -> Vec<*mut c_char> {
        all.iter().map(|own| own.as_ptr().cast_mut()).chain([std::ptr::null_mut()]).collect()
    };
    let (arguments, variables) = (list(arguments), list(variables));
    let (mut actions, mut attributes, mut signals) =
        (MaybeUninit::uninit(), MaybeUninit::uninit(), MaybeUninit::uninit());
    let (actions, attributes, signals) =
        (actions.as_mut_ptr(), attributes.as_mut_ptr(), signals.as_mut_ptr());
    let flags = libc::POSIX_SPAWN_SETSID | libc::POSIX_SPAWN_SETSIGMASK as i16;
    // SAFETY: each of the three is initialised before it is read, and both lists end with a null.
    let code = unsafe {
        libc::posix_spawn_file_actions_init(actions);
        libc::posix_spawnattr_init(attributes);
        libc::sigemptyset(signals);
        libc::posix_spawnattr_setsigmask(attributes, signals);
        libc::posix_spawnattr_setflags(attributes, flags);
        let copy = |&(from, to)| libc::posix_spawn_file_actions_adddup2(actions, from, to);
        // This path still works after the binary has been upgraded or removed.
        let path = c"/proc/self/exe".as_ptr();
        let code = copies.iter().map(copy).find(|&code| code != 0).unwrap_or_else(|| {
            libc::posix_spawn(
                &mut 0,
                path,
                actions,
                attributes,
                arguments.as_ptr(),
                variables.as_ptr(),
            )
        });
        libc::posix_spawn_file_actions_destroy(actions);
        libc::posix_spawnattr_destroy(attributes);
        code
    };
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) }
}
