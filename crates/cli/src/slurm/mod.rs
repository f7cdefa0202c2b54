//! `run` and `batch` on Slurm: where this process is, and so what its part is.

pub mod dispatch;
pub mod host;
pub mod node;
mod relay;
pub mod request;

use std::process::ExitCode;
use std::time::Duration;

use remuster_formats::job::Target;
use remuster_formats::quantity::positive_duration;
use remuster_slurm::dispatch::{State, option};
use remuster_slurm::files::{Files, Invocation};
use remuster_slurm::rendezvous::Rendezvous;
use remuster_slurm::{Allocation, Queue, Steps};
use remuster_store::Home;

use crate::error::{Error, Result};
use crate::onlookers;
use crate::run::{Flags, file};

pub const BACKEND_VARIABLE: &str = "REMUSTER_BACKEND";
const HEADING: &str = "With --backend slurm";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Backend {
    Local,
    Slurm,
}

#[derive(clap::Args, Clone, Default, PartialEq)]
#[group(id = "Slurm")]
pub struct Args {
    /// For sbatch
    #[arg(long, value_name = "NAME", help_heading = HEADING)]
    partition: Option<String>,
    /// For sbatch
    #[arg(long, value_name = "NAME", help_heading = HEADING)]
    account: Option<String>,
    /// For sbatch
    #[arg(long, value_name = "NAME", help_heading = HEADING)]
    qos: Option<String>,
    /// The limit of each allocation, as sbatch takes it: 90 is minutes, 1-12 a day and a half
    #[arg(long, value_name = "TIME", help_heading = HEADING)]
    time: Option<String>,
    /// For sbatch
    #[arg(long, value_name = "[TYPE:]N", help_heading = HEADING)]
    gpus_per_node: Option<String>,
    /// Any other option of sbatch, as in --sbatch=--mem=8G; repeatable
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true, value_parser = option, help_heading = HEADING)]
    sbatch: Vec<String>,
    /// How long before the time limit the job saves and stops [default: 30s more than its grace, and at most a quarter of --time]
    #[arg(long, value_name = "DURATION", value_parser = positive_duration, help_heading = HEADING)]
    warn_before: Option<Duration>,
    /// The most allocations that a job may have, for whatever reason [default: 100]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), help_heading = HEADING)]
    allocations: Option<u32>,
}

impl Args {
    pub fn are_given(&self) -> bool {
        *self != Args::default()
    }

    /// Whether one of them has this name in the code.
    pub fn has(name: &str) -> bool {
        <Args as clap::Args>::augment_args(clap::Command::new(""))
            .get_arguments()
            .any(|arg| arg.get_id() == name)
    }
}

pub enum Place {
    Here,
    /// In an allocation that has no other node, where nothing needs to be spread.
    OnlyNode,
    Slurm(Post),
}

pub enum Post {
    /// It is to obtain allocations.
    Dispatcher,
    /// In the shell of `salloc`, which is on none of its nodes.
    Beside(Allocation),
    /// In a batch script, or in a shell on a node.
    Script(Allocation),
    /// One of the tasks of the user's own `srun`.
    Task(Allocation),
    /// In the place of a pod of this job.
    Pod(String),
}

impl Place {
    pub fn find(flags: &Flags, home: &Home) -> Result<Place> {
        let (wanted, allocation) = (flags.backend == Some(Backend::Slurm), Allocation::find());
        if let Some((uid, _)) = &flags.pod {
            let is_ours =
                allocation.is_some() && matches!(Files::of(home, uid).meeting(), Ok(Some(_)));
            return Ok(if is_ours { Place::Slurm(Post::Pod(uid.clone())) } else { Place::Here });
        } else if flags.slurm.are_given() && !wanted {
            return Err(Error::input(
                "a flag is given that only --backend slurm has",
                "add that, or leave the flag out",
            ));
        } else if wanted && flags.names_its_nodes() {
            let hint =
                "leave out --local-nodes, --standalone, --node-rank and the flags with addresses";
            return Err(Error::input("with --backend slurm, Slurm says where the nodes are", hint));
        }
        let is_local = flags.backend == Some(Backend::Local) || flags.names_its_nodes();
        let wants_one = flags.spares == 0 && flags.nnodes.is_none_or(|range| range.max == 1);
        Ok(match allocation.filter(|_| !is_local && !flags.slurm.are_given()) {
            None if wanted => Place::Slurm(Post::Dispatcher),
            None => Place::Here,
            Some(allocation) if relay::key().is_some() => {
                Place::Slurm(Post::Script(Allocation { step: None, ..allocation }))
            }
            Some(allocation) if allocation.is_only_here() && wants_one => Place::OnlyNode,
            Some(allocation) if allocation.step.is_some() => Place::Slurm(Post::Task(allocation)),
            Some(allocation) if Allocation::node_name().is_none() => {
                Place::Slurm(Post::Beside(allocation))
            }
            Some(allocation) => Place::Slurm(Post::Script(allocation)),
        })
    }
}

pub fn main(post: Post, flags: Flags, home: &Home) -> Result<ExitCode> {
    let unusable = |error| Error::home(home, error);
    match post {
        Post::Dispatcher => {
            crate::thaw::as_command();
            dispatch::main(read_file(flags)?, home)
        }
        Post::Beside(allocation) => relay::main(&allocation, &flags, home),
        Post::Script(allocation) => {
            let caller = relay::key()
                .map(|key| Rendezvous::named(home, &key))
                .transpose()
                .map_err(unusable)?;
            let is_relayed = caller.is_some();
            if is_relayed {
                // SAFETY: no thread has been started yet.
                unsafe { Steps::restore_variables(0) };
            }
            let code = host::main(&allocation, flags, home, caller).unwrap_or_else(Error::report);
            // The relay has the code, and srun would call it an error.
            Ok(if is_relayed { ExitCode::SUCCESS } else { code })
        }
        Post::Task(allocation) => {
            let Some(step) = &allocation.step else { return Ok(ExitCode::FAILURE) };
            let rendezvous = Rendezvous::of_step(home, step).map_err(unusable)?;
            match (step.node, step.local_task) {
                (0, 0) => host::main(&allocation, flags, home, Some(rendezvous)),
                _ => node::task(step, &rendezvous, flags, home),
            }
        }
        Post::Pod(uid) => node::pod(&uid, &flags, home),
    }
}

fn read_file(mut flags: Flags) -> Result<Flags> {
    if file::is_job_file(&flags) {
        let jobs = file::read(&flags, Target::Slurm)?;
        file::adopt(&mut flags, jobs)?;
    }
    Ok(flags)
}

/// This process's own.
fn invocation(flags: &Flags) -> Result<Invocation> {
    let script = if flags.batch.is_some() { 0 } else { flags.command.len() };
    let arguments = onlookers::without_flags(std::env::args_os().skip(1).collect(), script);
    let directory = std::env::current_dir()?.into();
    Ok(Invocation { arguments, directory, manifest: flags.manifest.clone() })
}

pub fn flags_of(invocation: &Invocation) -> Result<Flags> {
    let mut flags = crate::flags_of(&invocation.arguments)?;
    invocation.manifest.iter().for_each(|manifest| file::apply(&mut flags, manifest.clone()));
    Ok(flags)
}

/// Whether a job that seems to be alive has lost the allocation that it was in. With `force`, so
/// has one whose machine cannot be asked.
pub fn has_ended(home: &Home, uid: &str, force: bool) -> Result<bool> {
    let unusable = |error| Error::home(home, error);
    if State::read(home, uid).map_err(unusable)?.is_some_and(|state| !state.concluded) {
        let hint = "follow it by adding --backend slurm, or end it with `remuster cancel`";
        return Err(Error::input("a job of this name has not ended on Slurm", hint));
    }
    let Some(meeting) = Files::of(home, uid).meeting().map_err(unusable)? else { return Ok(force) };
    let is_requeued =
        |own: Allocation| own.id == meeting.allocation && own.restarts > meeting.restarts;
    Ok(force
        || Allocation::find().is_some_and(is_requeued)
        || Queue::read().is_ok_and(|queue| !queue.is_live(meeting.allocation)))
}
