//! `run` and `batch` on Slurm: where a launcher is running, which decides its role.

pub mod dispatch;
pub mod host;
pub mod node;
pub mod relay;
mod request;
pub mod server;

use remuster_core::model::id::Uid;
use remuster_core::model::launch::{Backend, LaunchSpec, NodeRange, SlurmSpec};
use remuster_slurm::dispatch::State;
use remuster_slurm::files::Files;
use remuster_slurm::mailbox::Mailbox;
use remuster_slurm::{Allocation, Queue, Step, Steps};
use remuster_store::Home;

use crate::error::{Error, Result};

pub const BACKEND_VARIABLE: &str = "REMUSTER_BACKEND";

pub enum Place {
    /// Outside Slurm.
    Here,
    /// In an allocation that has no other node, where nothing needs to be spread.
    OnlyNode,
    /// The launcher is the job's dispatcher, which obtains allocations for it.
    Dispatcher,
    /// In the shell of `salloc`, which runs on none of the allocation's nodes.
    SallocShell(Allocation),
    /// In a batch script, in a shell on a node, or in the first task of the user's own `srun`.
    Host(Allocation, host::Caller),
    /// In a task of the user's own `srun` other than the first.
    Task(Step, Mailbox),
    /// In a task of `srun` on each of the job's nodes, whose flags say where they meet, as torchrun's do.
    NamedStep(Step),
    /// In the place of a pod of the job with this UID.
    Pod(Uid),
}

impl Place {
    /// Finds where this launcher is running. It must be called before any thread is started.
    pub fn find(spec: &LaunchSpec, home: &Home) -> Result<Place> {
        let unusable = |error| Error::home(home, error);
        let is_wanted = spec.backend == Some(Backend::Slurm);
        let has_options =
            SlurmSpec { step_options: Vec::new(), ..spec.slurm.clone() } != SlurmSpec::default();
        let allocation = Allocation::find();
        if let Some(pod) = &spec.pod {
            let is_ours = allocation.is_some()
                && matches!(Files::of(home, &pod.job).rendezvous(), Ok(Some(_)));
            return Ok(if is_ours { Place::Pod(pod.job.clone()) } else { Place::Here });
        } else if has_options && !is_wanted {
            return Err(Error::input(
                "a flag is given that only --backend slurm has",
                "add that, or leave the flag out",
            ));
        } else if is_wanted && spec.names_its_nodes() {
            let hint =
                "leave out --local-nodes, --standalone, --node-rank and the flags with addresses";
            return Err(Error::input("with --backend slurm, Slurm says where the nodes are", hint));
        }
        let step =
            allocation.as_ref().and_then(|own| own.step.clone()).filter(|_| spec.backend.is_none());
        if let Some(step) = step.filter(|step| spec.names_its_nodes() && is_whole_job(step, spec)) {
            return Ok(Place::NamedStep(step));
        }
        let is_local = spec.backend == Some(Backend::Local) || spec.names_its_nodes();
        let Some(allocation) = allocation.filter(|_| !is_local && !has_options) else {
            return Ok(if is_wanted { Place::Dispatcher } else { Place::Here });
        };
        if let Some(key) = relay::key() {
            let mailbox = Mailbox::named(home, &key).map_err(unusable)?;
            // SAFETY: no thread has been started yet.
            unsafe { Steps::restore_variables(0) };
            return Ok(Place::Host(
                Allocation { step: None, ..allocation },
                host::Caller::Relay(mailbox),
            ));
        }
        let wants_one =
            spec.nodes.spares == 0 && spec.nodes.range.is_none_or(|range| range.max == 1);
        Ok(match allocation.step.clone() {
            _ if allocation.is_only_here() && wants_one && spec.slurm.step_options.is_empty() => {
                Place::OnlyNode
            }
            Some(step) => {
                let mailbox = Mailbox::of_step(home, &step).map_err(unusable)?;
                step.take_all_cpus();
                match (step.node, step.local_task) {
                    (0, 0) => Place::Host(allocation, host::Caller::Step(mailbox)),
                    _ => Place::Task(step, mailbox),
                }
            }
            None if Allocation::node_name().is_none() => Place::SallocShell(allocation),
            None => Place::Host(allocation, host::Caller::User),
        })
    }
}

/// Whether the step has one task on each node, and all the nodes that the job can have.
fn is_whole_job(step: &Step, spec: &LaunchSpec) -> bool {
    let fits = |range: NodeRange| (2..=step.nodes).contains(&range.max);
    step.tasks == step.nodes && spec.nodes.local.is_none() && spec.nodes.range.is_some_and(fits)
}

/// Whether a job that seems to be alive has lost its allocation. With `force`, a job whose machine cannot be
/// asked counts as ended too.
pub(crate) fn has_ended(home: &Home, uid: &Uid, force: bool) -> Result<bool> {
    let unusable = |error| Error::home(home, error);
    if State::read(home, uid).map_err(unusable)?.is_some_and(|state| !state.dispatch.is_concluded())
    {
        let hint = "follow it by adding --backend slurm, or end it with `remuster cancel`";
        return Err(Error::input("a job of this name has not ended on Slurm", hint));
    }
    let Some(rendezvous) = Files::of(home, uid).rendezvous().map_err(unusable)? else {
        return Ok(force);
    };
    let is_requeued = |current: Allocation| {
        current.id == rendezvous.allocation && current.restarts > rendezvous.restarts
    };
    Ok(force
        || Allocation::find().is_some_and(is_requeued)
        || Queue::read().is_ok_and(|queue| !queue.is_live(rendezvous.allocation)))
}
