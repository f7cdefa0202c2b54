//! Starts a launcher on each node of an allocation.
//!
//! Only its agent's lease shows whether a node is alive, since srun can exit 0 when its node has died.

use std::collections::BTreeSet;
use std::env;
use std::io::{self, Read, Write};
use std::process::{ChildStderr, Command, Stdio};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use remuster_agent::process;
use remuster_core::Signal;

use crate::{Attendance, Share, commands};

/// If a step on all nodes cannot be launched, they are split over about this many, so that one bad node holds up
/// few others. Each srun takes some megabytes.
const STEPS_MAX: usize = 32;
/// Variables that are hidden from srun. They describe the tasks that the user had in mind, and here each node
/// has one.
const OF_TASKS: [&str; 11] = [
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_NTASKS_PER_GPU",
    "SRUN_CPUS_PER_TASK",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_GPU_BIND",
    "SLURM_TRES_BIND",
    "SLURM_GRES",
    "SLURM_DISTRIBUTION",
    "SLURM_TRES_PER_TASK",
];
/// srun must not see these variables either, but users' scripts read them. So they are passed under other
/// names.
const OF_JOB: [&str; 7] = [
    "SLURM_JOB_NUM_NODES",
    "SLURM_NNODES",
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPUS_PER_GPU",
    "SLURM_GPUS",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_TASK",
];
/// srun's exit code when slurmctld has not let it create its step.
const UNCREATED: i32 = 1;
const RETRY_AFTER: Duration = Duration::from_secs(2);
const RETRY_FOR: Duration = Duration::from_secs(120);
/// How long sruns get after the job's end, for the last output. The srun of a dead node would wait for
/// minutes.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

/// The running steps, which are ended when this is dropped.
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
    pub(crate) const NAME: &str = "remuster";

    /// An srun that runs a program once on each of `nodes`, with all that the allocation has there. The
    /// caller appends the program. `options` are the user's.
    pub fn srun(nodes: &[String], share: &Share, options: &[String]) -> Command {
        let (mut srun, count) = (commands::command("srun"), nodes.len());
        srun.args([format!("--nodes={count}"), format!("--ntasks={count}")]);
        srun.args(["--ntasks-per-node=1", &format!("--nodelist={}", nodes.join(","))]);
        srun.args(["--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--overlap", "--whole"]);
        srun.args(["--mpi=none", "--export=ALL", &format!("--job-name={}", Steps::NAME)]);
        srun.args(["--quiet", "--disable-status"]);
        srun.args(share.options(count)).args(options);
        OF_TASKS.iter().chain(&OF_JOB).for_each(|name| _ = srun.env_remove(name));
        let carried = |name: &str| Some((format!("REMUSTER_{name}"), env::var_os(name)?));
        srun.envs(OF_JOB.into_iter().filter_map(carried));
        srun
    }

    /// Gives a process that [`Steps::srun`] has started the variables of a step on all nodes, among
    /// which this one is at `position`.
    ///
    /// # Safety
    ///
    /// The process must have no other thread.
    pub unsafe fn restore_variables(position: usize) {
        let carried = |name| Some((name, env::var_os(format!("REMUSTER_{name}"))?));
        let place =
            ["SLURM_NODEID", "SLURM_PROCID"].map(|name| (name, position.to_string().into()));
        for (name, value) in OF_JOB.into_iter().filter_map(carried).chain(place) {
            // SAFETY: no other thread reads the environment.
            unsafe { env::set_var(name, value) };
        }
    }

    /// Starts `program` once on each node of `shares`. Nodes that it fails to reach are recorded as absent on the
    /// `roll`.
    ///
    /// A share gets one step, since on a fabric such as Slingshot only the tasks of one step can reach each other.
    pub fn on_nodes(
        shares: &[Share],
        options: &[String],
        program: &Command,
        roll: &Attendance,
    ) -> io::Result<Steps> {
        let size = shares.iter().map(|share| share.nodes.len()).sum::<usize>().div_ceil(STEPS_MAX);
        let steps = Steps(Arc::default());
        for share in shares {
            let plan = |nodes: &[String]| {
                let mut command = Steps::srun(nodes, share, options);
                // A site's default could bind the one task, and so all its ranks, to one core.
                command.args(["--cpu-bind=none", "--input=none"]).stderr(Stdio::piped());
                command.arg(program.get_program()).args(program.get_args());
                command.envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))));
                Planned { command, nodes: nodes.to_vec(), fallback: Vec::new() }
            };
            let fallback =
                share.nodes.chunks(size).filter(|_| share.nodes.len() > 1).map(plan).collect();
            Planned { fallback, ..plan(&share.nodes) }.start(&steps.0, roll)?;
        }
        Ok(steps)
    }

    /// Starts `program` on this node alone, as part of a step that the user has started.
    pub fn here(program: Command, roll: &Attendance) -> io::Result<Steps> {
        let steps = Steps(Arc::default());
        Planned { command: program, nodes: Vec::new(), fallback: Vec::new() }
            .start(&steps.0, roll)?;
        Ok(steps)
    }

    pub fn signal(&self, signal: Signal) {
        lock(&self.0.0).pids.iter().for_each(|&pid| process::signal(pid, signal));
    }
}

struct Planned {
    command: Command,
    nodes: Vec<String>,
    /// Smaller steps on the same nodes. Slurm kills a whole step if it cannot launch it on one node.
    fallback: Vec<Planned>,
}

impl Planned {
    fn start(
        mut self,
        shared: &Arc<(Mutex<Running>, Condvar)>,
        roll: &Attendance,
    ) -> io::Result<()> {
        let (shared, roll) = (shared.clone(), roll.clone());
        let (report, started) = std::sync::mpsc::channel();
        // Each srun has a thread that waits for it, since the launcher reaps only what its own thread has started.
        std::thread::Builder::new().name("srun".into()).spawn(move || {
            process::detached(&mut self.command, &[], false);
            let error = keep(&shared, self.command, |result| _ = report.send(result))?;
            let absent: Vec<&String> =
                self.nodes.iter().filter(|node| !roll.has_arrived(node)).collect();
            if absent.is_empty() || self.fallback.is_empty() {
                absent.into_iter().for_each(|node| roll.excuse(node, &error));
                return None;
            }
            self.nodes.iter().for_each(|node| roll.forget(node));
            self.fallback.into_iter().try_for_each(|step| step.start(&shared, &roll)).ok()
        })?;
        // A step that is started after the job's end reports nothing.
        started.recv().unwrap_or(Ok(()))
    }
}

/// Runs an srun, and retries after transient errors. That is safe, since a second launcher on a node exits.
/// Returns the errors of the last try.
fn keep(
    shared: &(Mutex<Running>, Condvar),
    mut command: Command,
    report: impl Fn(io::Result<()>),
) -> Option<String> {
    let ((running, changed), began) = (shared, Instant::now());
    let mut guard = lock(running);
    while !guard.closed {
        let mut child = match command.spawn() {
            Ok(child) => child,
            Err(error) => {
                let program = command.get_program().display();
                report(Err(io::Error::other(format!("cannot run {program}: {error}"))));
                break;
            }
        };
        guard.pids.insert(child.id());
        drop(guard);
        report(Ok(()));
        let error = child.stderr.take().and_then(pass_on);
        let code = child.wait().ok().and_then(|status| status.code());
        guard = lock(running);
        guard.pids.remove(&child.id());
        changed.notify_all();
        let is_transient =
            code == Some(UNCREATED) && error.as_deref().is_none_or(commands::is_transient);
        if !is_transient || began.elapsed() > RETRY_FOR {
            return error;
        }
        let paused = changed.wait_timeout_while(guard, RETRY_AFTER, |running| !running.closed);
        guard = paused.unwrap_or_else(PoisonError::into_inner).0;
    }
    None
}

/// Copies srun's standard error, except for a remark that no option turns off. Returns its first error lines.
fn pass_on(mut stderr: ChildStderr) -> Option<String> {
    const REMARK: &[u8] = b"srun: cluster configuration lacks support for cpu binding\n";
    const START_BYTES: usize = 4096;
    let (mut buffer, mut start) = (vec![0; 64 << 10], Vec::new());
    while let Ok(length @ 1..) = stderr.read(&mut buffer) {
        let bytes = &buffer[..length];
        let _ = io::stderr().write_all(bytes.strip_prefix(REMARK).unwrap_or(bytes));
        start.extend(bytes.iter().take(START_BYTES - start.len()));
    }
    let start = String::from_utf8_lossy(&start);
    let errors: Vec<&str> = start.lines().filter(|line| line.contains("error: ")).take(2).collect();
    (!errors.is_empty()).then(|| errors.join("; "))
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
