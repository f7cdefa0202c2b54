//! Puts a launcher on each node of an allocation.
//!
//! Whether a node is there is for its agent's lease to show: srun can exit 0 when its node has died.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::process::{ChildStderr, Command, Stdio};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use remuster_agent::process;
use remuster_core::Signal;

use crate::commands;

/// Each srun takes some megabytes, and the failure of one to start leaves the others alone.
const STEPS_MAX: usize = 32;
/// They describe the tasks that the user had in mind, and here each node has one.
const OF_TASKS: [&str; 10] = [
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_GPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_JOB_NUM_NODES",
    "SLURM_NNODES",
];
/// How srun exits when slurmctld has not let it create its step.
const UNCREATED: i32 = 1;
const RETRY_AFTER: Duration = Duration::from_secs(2);
const RETRY_FOR: Duration = Duration::from_secs(120);
/// After the job's end, for the last output. The srun of a dead node would wait for minutes.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

/// They are ended when this is dropped.
pub struct Steps(Arc<(Mutex<Running>, Condvar)>);

#[derive(Default)]
struct Running {
    pids: BTreeSet<u32>,
    closed: bool,
}

fn lock(mutex: &Mutex<Running>) -> MutexGuard<'_, Running> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Steps {
    /// Given a program, it runs that once on each of `nodes`, with all that the allocation has there.
    pub fn srun(nodes: &[String]) -> Command {
        let (mut srun, count) = (commands::command("srun"), nodes.len());
        srun.args([format!("--nodes={count}"), format!("--ntasks={count}")]);
        srun.args(["--ntasks-per-node=1", &format!("--nodelist={}", nodes.join(","))]);
        srun.args(["--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--overlap", "--whole"]);
        srun.args(["--mpi=none", "--export=ALL", "--job-name=remuster"]);
        srun.args(["--quiet", "--disable-status"]);
        OF_TASKS.iter().for_each(|name| _ = srun.env_remove(name));
        srun
    }

    pub fn sruns(nodes: &[String]) -> impl Iterator<Item = Command> {
        nodes.chunks(nodes.len().div_ceil(STEPS_MAX).max(1)).map(|nodes| {
            let mut srun = Steps::srun(nodes);
            // A site's default could bind the one task, and so all its ranks, to one core.
            srun.args(["--cpu-bind=none", "--input=none"]).stderr(Stdio::piped());
            srun
        })
    }

    pub fn start(commands: impl IntoIterator<Item = Command>) -> io::Result<Steps> {
        let steps = Steps(Arc::default());
        for mut command in commands {
            let (shared, (report, started)) = (steps.0.clone(), std::sync::mpsc::channel());
            // The launcher reaps only what its own thread has started.
            std::thread::Builder::new().name("srun".into()).spawn(move || {
                process::detached(&mut command, &[], false);
                keep(&shared, command, |result| _ = report.send(result))
            })?;
            started.recv().map_err(io::Error::other)??;
        }
        Ok(steps)
    }

    pub fn signal(&self, signal: Signal) {
        lock(&self.0.0).pids.iter().for_each(|&pid| process::signal(pid, signal));
    }
}

/// A launcher that finds one before it on its node exits, so it is safe to try again.
fn keep(shared: &(Mutex<Running>, Condvar), mut command: Command, report: impl Fn(io::Result<()>)) {
    let ((running, changed), began) = (shared, Instant::now());
    let mut guard = lock(running);
    while !guard.closed {
        let mut child = match command.spawn() {
            Ok(child) => child,
            Err(error) => {
                let program = command.get_program().display();
                return report(Err(io::Error::other(format!("cannot run {program}: {error}"))));
            }
        };
        guard.pids.insert(child.id());
        drop(guard);
        report(Ok(()));
        child.stderr.take().into_iter().for_each(pass_on);
        let code = child.wait().ok().and_then(|status| status.code());
        guard = lock(running);
        guard.pids.remove(&child.id());
        changed.notify_all();
        if code != Some(UNCREATED) || began.elapsed() > RETRY_FOR {
            return;
        }
        let paused = changed.wait_timeout_while(guard, RETRY_AFTER, |running| !running.closed);
        guard = paused.unwrap_or_else(PoisonError::into_inner).0;
    }
}

/// Copies srun's standard error, but for a remark that no option turns off.
fn pass_on(mut stderr: ChildStderr) {
    const REMARK: &[u8] = b"srun: cluster configuration lacks support for cpu binding\n";
    let mut buffer = vec![0; 64 << 10];
    while let Ok(length @ 1..) = stderr.read(&mut buffer) {
        let bytes = &buffer[..length];
        let _ = io::stderr().write_all(bytes.strip_prefix(REMARK).unwrap_or(bytes));
    }
}

impl Drop for Steps {
    fn drop(&mut self) {
        let (running, changed) = &*self.0;
        lock(running).closed = true;
        // On SIGTERM, srun has its tasks killed.
        for (patience, signal) in [(EXIT_TIMEOUT, Signal::TERM), (EXIT_TIMEOUT / 3, Signal::KILL)] {
            drop(changed.wait_timeout_while(lock(running), patience, |own| !own.pids.is_empty()));
            self.signal(signal);
        }
    }
}
