//! One launcher's part of a job, from its checks to its end.

use remuster_agent::signals::Signals;
use remuster_controller::Outcome;
use remuster_core::Signal;
use remuster_core::model::allocation::Stranded;
use remuster_core::model::id::Uid;
use remuster_core::model::launch::LaunchSpec;
use remuster_core::model::record::{Incident, Kind, Phase, Summary};
use remuster_slurm::files::Files;
use remuster_slurm::{Allocation, EXIT_STRANDED, EXIT_UNBEGUN, Starter, Step};
use remuster_store::{Database, Home, StoreError};
use tokio::runtime::Runtime;

use crate::error::Result;
use crate::identity::Identity;
use crate::plan::{Part, Plan};
use crate::supervisor::{self, Ending};
use crate::{process, rendezvous};

/// A job that is ready to start. If this launcher hosts it, it has been recorded, so a caller can begin
/// to show it before [`Launch::supervise`].
pub struct Launch {
    plan: Plan,
    signals: Signals,
    runtime: Runtime,
    /// Whether the job's nodes are those of a Slurm allocation.
    is_allocated: bool,
    is_in_pod: bool,
    /// Holds the lock that keeps other commands from resuming a batch.
    _identity: Identity,
}

/// How a launcher's part of a job has ended.
pub enum Ended {
    /// The job is over. In an allocation, `code` also tells a dispatcher whether other nodes would help.
    Job { outcome: Box<Outcome>, code: u8 },
    /// The job goes on without this node.
    Left { reason: String, code: u8 },
}

impl Launch {
    /// Prepares a job whose controller is this launcher's, or one that the spec names. With `is_allocated`,
    /// this machine is the only node of a Slurm allocation.
    pub fn local(
        spec: &LaunchSpec,
        home: &Home,
        identity: Identity,
        is_allocated: bool,
    ) -> Result<Launch> {
        let part = if is_allocated { Part::Sole } else { Part::Stated };
        Launch::prepare(spec, home, identity, is_allocated, |identity| {
            Plan::prepare(spec, home, identity, part)
        })
    }

    /// Prepares a job whose flags name its nodes, as torchrun's do, and whose nodes are the tasks of this step.
    pub fn in_step(
        spec: &LaunchSpec,
        home: &Home,
        identity: Identity,
        step: &Step,
    ) -> Result<Launch> {
        let part = Part::InStep { count: step.nodes, position: step.node };
        Launch::prepare(spec, home, identity, true, |identity| {
            Plan::prepare(spec, home, identity, part)
        })
    }

    pub(crate) fn prepare(
        spec: &LaunchSpec,
        home: &Home,
        identity: Identity,
        is_allocated: bool,
        plan: impl FnOnce(&Identity) -> Result<Plan>,
    ) -> Result<Launch> {
        let (runtime, signals) = catch_signals(spec)?;
        let is_in_pod = spec.pod.is_some();
        let plan = runtime.block_on(async { plan(&identity) });
        let plan =
            plan.inspect_err(|_| _ = (!is_in_pod).then(|| identity.discard_unless_recorded(home)))?;
        Ok(Launch { plan, signals, runtime, is_allocated, is_in_pod, _identity: identity })
    }

    /// The job's UID, if this launcher runs its controller.
    pub fn hosted_job(&self) -> Option<&Uid> {
        self.plan.host.as_ref().map(|host| &host.hosting.uid)
    }

    /// Runs the job's processes until this launcher's part is over.
    pub fn supervise(self) -> Result<Ended> {
        let Launch { plan, signals, runtime, is_allocated, is_in_pod, _identity } = self;
        let ending = runtime.block_on(supervisor::supervise(&plan, signals));
        // Revoking the credential also tells late nodes to leave, before their steps are waited for.
        if let Some(host) = plan.host.as_ref().filter(|_| plan.steps.is_some()) {
            let files = Files::of(&plan.home, &host.hosting.uid);
            files.revoke_credential();
            files.blank_spec();
        }
        match ending? {
            Ending::Job { outcome, took_over, .. } => {
                // In the user's own step, the controller may have been on any node from the start.
                let is_in_step = || Allocation::find().is_some_and(|own| own.step.is_some());
                if is_allocated && (took_over || (plan.host.is_some() && is_in_step())) {
                    let is_loss = |incident: &Incident| incident.kind == Kind::Node;
                    Allocation::end_if_script_is_lost(
                        Starter::User,
                        took_over || outcome.recent_incidents.iter().any(is_loss),
                    );
                }
                // The job's result stands even if its logs here cannot be listed.
                let _ = (!is_in_pod).then(|| list_own_logs(&plan, &outcome.summary));
                Ok(Ended::Job { code: exit_code(&outcome, is_allocated), outcome })
            }
            // Under `srun` the worst exit code counts, and a job that goes on without this node has not failed.
            Ending::Left { reason, signal: None, is_orphaned } if is_allocated => {
                Ok(Ended::Left { reason, code: if is_orphaned { EXIT_STRANDED } else { 0 } })
            }
            Ending::Left { reason, signal, .. } => {
                Ok(Ended::Left { reason, code: by_signal(signal) })
            }
            Ending::SecretRefused => Err(rendezvous::secret_refused(&plan.home)),
        }
    }
}

/// Catches the signals that a launcher must handle. From here on they are queued instead of killing it.
pub(crate) fn catch_signals(spec: &LaunchSpec) -> Result<(Runtime, Signals)> {
    let runtime = process::runtime(c"remuster")?;
    let signals =
        runtime.block_on(async { supervisor::catch_signals(&spec.recovery.ending_signals) })?;
    Ok((runtime, signals))
}

/// The exit code for an outcome. In an allocation, it also tells a dispatcher whether other nodes would help.
pub fn exit_code(outcome: &Outcome, is_allocated: bool) -> u8 {
    match outcome.stranded.filter(|_| is_allocated) {
        Some(Stranded::Unbegun) => EXIT_UNBEGUN,
        Some(Stranded::Midway) => EXIT_STRANDED,
        None if outcome.summary.phase == Phase::Completed => outcome.output_error.is_some().into(),
        None => by_signal(outcome.summary.signal),
    }
}

pub fn by_signal(signal: Option<Signal>) -> u8 {
    signal.map_or(1, |signal| 128 + signal.0 as u8)
}

/// Lets `remuster logs` find this node's part of a job whose controller has another home.
fn list_own_logs(plan: &Plan, job: &Summary) -> std::result::Result<(), StoreError> {
    if plan.home.hosts(&job.uid) {
        return Ok(());
    }
    let mut database = Database::open(&plan.home)?;
    database.adopt(job)?;
    database.retire(&[(&job.uid, None)])?;
    database.prune_logs(&job.uid, plan.home_log_bytes_max)
}
