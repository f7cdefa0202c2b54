//! What a dispatcher does when an allocation has ended: it asks for another, or ends the job.

use std::time::Duration;

use remuster_controller::wall_clock;
use remuster_core::model::record::Phase;
use remuster_store::{Database, Listed};

use super::state::index_of;
use super::verdict::{self, Cause};
use super::watch::Watch;
use super::{Dispatcher, Poller, Request, Result, State, Stop, records};
use crate::Roll;
use crate::commands::{self, Entry};
use crate::files::Invocation;

impl Dispatcher {
    pub(super) fn judge(
        &mut self,
        database: &mut Database,
        entry: Option<&Entry>,
        stop: Option<Stop>,
        poller: &mut Poller,
    ) -> Result<()> {
        // It may have been written just before the allocation ended.
        let ending = self.files.ending(self.state.number)?;
        let is_unsaid = entry.is_some_and(Entry::is_live);
        let state =
            entry.map(|own| &*own.state).filter(|_| !(is_unsaid || self.watch.has_released()));
        // Slurm cancels a job that it has failed to launch, as when a prolog fails, and drains the node.
        let is_unlaunched = state == Some("CANCELLED")
            && self.files.last_beat(self.state.number).is_none()
            && entry.is_some_and(|entry| commands::has_unfit_node(&entry.nodes));
        let state = if is_unlaunched { Some("BOOT_FAIL") } else { state };
        let preempted = entry.is_some_and(|entry| entry.preempted);
        let cause = verdict::cause(ending.as_ref(), state, preempted, self.state.lost);
        // A signal may have had any cause, and a job must not end on a guess.
        if is_unsaid && cause == Cause::Cancelled && stop.is_none() {
            return Ok(());
        }
        let Some(report) = database.report(&self.uid)?.filter(|own| !own.job.phase.has_ended())
        else {
            return self.conclude(database, None);
        };
        let id = self.state.id.map_or(format!("number {}", self.state.number), |id| id.to_string());
        let evidence =
            records::evidence(&id, cause, &report.job, &self.files.output(self.state.number));
        if stop.is_some() || cause == Cause::Cancelled {
            let signal = ending.and_then(|ending| ending.signal);
            let by_slurm = Stop { phase: Phase::Aborted, reason: evidence, signal };
            return self.conclude(database, stop.or(Some(by_slurm)));
        } else if matches!(cause, Cause::Broken | Cause::Over) {
            return self.fail(database, evidence);
        }
        let host = entry.map(|entry| entry.batch_host.clone()).filter(|_| cause == Cause::HostLost);
        let meeting = self.files.meeting()?.filter(|own| Some(own.allocation) == self.state.id);
        let doubted = records::doubted(database)?;
        let absent = meeting
            .iter()
            .filter(|_| matches!(cause, Cause::Unbegun | Cause::Stranded))
            .flat_map(|meeting| {
                let (roll, doubted) = (Roll::of(&self.files, meeting), &doubted);
                let has_failed =
                    move |node: &&String| doubted.contains(*node) || !roll.has_joined(node);
                meeting.nodes.iter().filter(has_failed).cloned()
            });
        for node in
            absent.chain(records::culprits(&report, self.state.incidents)).chain(host.clone())
        {
            self.state.excluded.retain(|other| *other != node);
            self.state.excluded.push(node);
        }
        let succeeded = report.job.tasks.map(|tasks| tasks.succeeded);
        let verdict = match self.state.budget.spend(cause, succeeded == Some(self.state.succeeded))
        {
            Ok(_)
                if self.state.number - self.state.before >= self.state.request.allocations_max =>
            {
                Err(format!("it has had its {} allocations", self.state.request.allocations_max))
            }
            verdict => verdict,
        };
        let ago = if cause == Cause::HostLost { self.watch.since_beat() } else { Duration::ZERO };
        let incidents = self.records.note(
            database,
            report,
            self.state.number,
            (cause, &evidence, host, ago),
            verdict.is_ok(),
        )?;
        let pause = match verdict {
            Ok(pause) => pause,
            Err(why) => return self.fail(database, format!("{why}; {evidence}")),
        };
        self.records.say(&format!("{evidence}; asking for another"));
        self.state = State {
            number: self.state.number + 1,
            asked: false,
            id: None,
            lost: false,
            yields: false,
            not_before: wall_clock() + pause,
            incidents,
            succeeded: succeeded.unwrap_or(0),
            ..std::mem::take(&mut self.state)
        };
        self.watch = Watch::new();
        poller.hurry();
        self.save()
    }

    pub(super) fn fail(&mut self, database: &mut Database, reason: String) -> Result<()> {
        self.conclude(database, Some(Stop { phase: Phase::Failed, reason, signal: None }))
    }

    /// Without `how`, the job has recorded its own end.
    pub(super) fn conclude(&mut self, database: &mut Database, how: Option<Stop>) -> Result<()> {
        self.files.revoke_credential();
        let Request { invocation, served, .. } = &self.state.request;
        let ttl =
            invocation.manifest.as_ref().and_then(|manifest| manifest.ttl).filter(|_| *served);
        self.records.conclude(database, how, ttl)?;
        let is_suspended = |job: Listed| job.summary.phase == Phase::Aborted;
        // A server's job is resumed from what is stored here.
        if !(*served && database.find(&self.uid)?.is_some_and(is_suspended)) {
            // Only the environment can tell of some secrets in the arguments, so none is kept.
            let Invocation { directory, manifest, .. } =
                self.state.request.invocation.without_secrets();
            self.state.request.invocation =
                Invocation { arguments: Vec::new(), directory, manifest };
        }
        (self.state.concluded, self.waiting) = (true, None);
        self.save().inspect_err(|_| self.state.concluded = false)?;
        let _ = std::fs::remove_file(index_of(&self.home).join(&self.uid));
        Ok(())
    }
}
