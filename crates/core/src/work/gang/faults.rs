//! Turns a gang's faults into incidents and remedies.

use std::time::Duration;

use super::attempt::AttemptTracker;
use super::round::{Aim, Round};
use super::watcher::Depth;
use super::{Ending, Gang, Next, Stage, resuming};
use crate::Signal;
use crate::WorkContext;
use crate::budget::{Payer, Remedy, may_come_of_warm_start};
use crate::diagnosis::{ENDED_ON_PURPOSE, ErrorKind, Finding, diagnose_exits};
use crate::health::{Evidence, Subject};
use crate::model::node::{End, RankStatus};
use crate::model::record::{Action, Class, Incident, Kind, Strategy};
use crate::model::time::Span;
use crate::work::group::Member;
use crate::work::group::selection;

/// How long a first cause has to show itself after its victims. Python needs most of a second to
/// shut down once PyTorch is loaded.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(2);
/// An interrupt that reached a rank first reaches the launcher within milliseconds.
const INTERRUPT_TIMEOUT: Duration = Duration::from_millis(100);
/// The driver may need most of a minute to free the GPU memory of a rank that was killed. The default budget's
/// retries span that.
const GPU_MEMORY_PAUSE: Duration = Duration::from_secs(20);
const PAST_TORCHRUN: &str =
    "its script failed after its torchrun had finished, so that is not run again";
const FINISHED: &str = "its script had finished, so it is not run again";

impl Gang {
    pub(super) fn diagnose(&mut self, cx: &mut WorkContext<'_>) {
        let ranks = self.group.ranks(cx.now);
        let Some(diagnosis) = diagnose_exits(&ranks, &self.spec.policy.signatures) else { return };
        let signalled = diagnosis.maybe_interrupted;
        let nothing_to_learn = !signalled
            && ranks.iter().all(|r| {
                r.exit.is_some() || (r.failure().is_some() && !diagnosis.needs_inspection)
            })
            && self.group.all_started();
        // A node that does not answer may be the cause, which only its lease will show.
        let waited = self.stage == Stage::Settling
            && (self.deadline.is_none() || diagnosis.needs_inspection)
            && (signalled || self.group.all_answered(self.watcher.last_probe()));
        // A job that cannot use any node's GPUs fails at its start on all of them, one after another.
        let may_be_everywhere = diagnosis.finding.class == Class::Node
            && self.group.formation.nodes > 1
            && self.group.beating() == 0;
        if (diagnosis.certain && !may_be_everywhere) || nothing_to_learn || waited {
            let mut finding = diagnosis.finding;
            if self.is_killed_by_hand(&ranks) {
                finding.no_restart = Some(ENDED_ON_PURPOSE.into());
                finding.hint =
                    Some("to have it restarted after this too, set --max-restarts".into());
            } else if self.is_past_torchrun() && finding.class == Class::User {
                finding.no_restart = Some(PAST_TORCHRUN.into());
                finding.hint =
                    Some("to have the whole script run again, set --max-restarts".into());
            }
            self.rank_fault(cx, finding);
        } else if self.stage == Stage::Running {
            self.stage = Stage::Settling;
            self.deadline =
                Some(cx.now + if signalled { INTERRUPT_TIMEOUT } else { SETTLE_TIMEOUT });
            cx.save();
            let id = self.watcher.next_probe();
            self.send_probe(cx, id, if signalled { Depth::Status } else { Depth::Stacks });
        }
    }

    /// Whether SIGTERM has killed every rank and spared the launchers, as `pkill python` does.
    /// In an allocation it may be Slurm's, which reaches a launcher late.
    fn is_killed_by_hand(&self, ranks: &[RankStatus]) -> bool {
        let terminated = |rank: &RankStatus| {
            let code = rank.failure().map(|exit| exit.end.code());
            code == Some(End::Signal(Signal::TERM).code()) && !rank.was_preempted()
        };
        self.spec.policy.restarts_max.is_none()
            && self.spec.nodes.allocated.is_none()
            && self.group.all_started()
            && ranks.iter().all(terminated)
    }

    pub(super) fn node_of_culprit(&self, finding: &Finding) -> Option<String> {
        Some(self.group.holder_of(finding.rank?)?.name().to_owned())
    }

    /// Fails the job because an agent ran out of file descriptors. Every node would run out alike, so none is
    /// blamed and no restart is tried.
    pub(super) fn fail_for_descriptors(
        &mut self,
        cx: &mut WorkContext<'_>,
        node: String,
        how: String,
    ) {
        if matches!(self.next(), Some(Next::End(_))) {
            return;
        }
        let hint = "raise the hard limit, which `ulimit -Hn` shows, or run fewer ranks";
        let finding = Finding {
            hint: Some(hint.into()),
            no_restart: Some("remuster ran out of file descriptors".into()),
            ..Finding::new(
                Kind::Exit,
                Class::User,
                format!("the agent of {node} {how}"),
                Duration::ZERO,
            )
        };
        self.recover(cx, finding, None, Payer::Job);
    }

    pub(super) fn rank_fault(&mut self, cx: &mut WorkContext<'_>, finding: Finding) {
        // A job that the user has ended gets no remedy. The other ranks may still be able to save.
        if let Some(round) = self.round.as_mut().filter(|round| round.aborts()) {
            let hung = finding.rank.filter(|_| finding.kind == Kind::Hang);
            round.hung.extend(hung);
            round.to_kill.extend(hung);
            return self.halt(cx);
        }
        let finding = self.with_missing_device(finding);
        let node = self.node_of_culprit(&finding);
        let may_blame = self.spec.nodes.several()
            && finding.no_restart.is_none()
            && finding.error != Some(ErrorKind::Service)
            && !self.is_on_every_node(&finding);
        if finding.rank.is_none()
            && finding.class == Class::Transient
            && self.group.formation.nodes > 1
        {
            self.node_tests.note_unexplained_fault();
        }
        let blamed = node.as_ref().is_some_and(|node| {
            may_blame && self.blame.assign(cx, &self.group, &self.spec.name, &finding, node)
        });
        let is_hardware = matches!(finding.class, Class::Device | Class::Node) && may_blame;
        let is_marked = |node: &&String| self.blame.stays_on(&finding, node);
        let is_left = node
            .as_ref()
            .filter(|_| is_hardware)
            .filter(is_marked)
            .cloned()
            .is_some_and(|node| self.avoid(cx, &node));
        // What a rank prints must not buy restarts that the user has ruled out.
        let planned = finding.class == Class::Planned && self.spec.policy.restarts_max != Some(0);
        let movable = |node: &String| {
            selection::choose(&self.group, &self.spec.nodes, cx)
                .iter()
                .all(|id| self.group.members[id].name() != node)
        };
        let payer = if planned || (blamed && (is_left || node.as_ref().is_some_and(movable))) {
            Payer::Nodes
        } else {
            Payer::Job
        };
        self.recover(cx, finding, node, payer);
    }

    /// Whether ranks on all of several nodes have failed with the same error.
    fn is_on_every_node(&self, finding: &Finding) -> bool {
        let has_it = |rank: &RankStatus| {
            rank.failure().is_some() && finding.victims.binary_search(&rank.rank).is_err()
        };
        self.group.formation.nodes > 1
            && self.group.current().all(|member| member.status.ranks.iter().any(has_it))
    }

    /// Makes it the node's fault that a rank has found no GPU, if the node has fewer than another.
    fn with_missing_device(&self, finding: Finding) -> Finding {
        let count = |member: &Member| member.status.profile.devices.len();
        let most = self.group.members.values().map(count).max().unwrap_or(0);
        let holder = finding.rank.and_then(|rank| self.group.holder_of(rank));
        let is_short =
            |member: &&Member| count(member) < most.min(member.status.profile.ranks as usize);
        match holder.filter(is_short).filter(|_| finding.error == Some(ErrorKind::MissingDevice)) {
            Some(member) => Finding {
                kind: Kind::Node,
                class: Class::Node,
                hint: Some(format!(
                    "{} has {} GPUs where another node has {most}; look at `nvidia-smi` there",
                    member.name(),
                    count(member)
                )),
                ..finding
            },
            None => finding,
        }
    }

    /// Whether a restart has run out of GPU memory where an earlier attempt trained.
    fn may_be_short_of_freed_memory(&self, finding: &Finding) -> bool {
        finding.error == Some(ErrorKind::GpuMemory)
            && self.watcher.pace().beats
            && self.group.beating() == 0
    }

    /// The first incident of the chain that a fault now would continue: the job has made no progress since.
    fn chain_start(&self, cx: &WorkContext<'_>) -> Option<u32> {
        /// A job whose steps cannot be seen is taken to have made progress after this long.
        const START_MAX: Duration = Duration::from_secs(60);
        let achieved = self.group.achievement(self.watcher.pace());
        let previous = cx
            .journal
            .recent()
            .rfind(|own| own.class != Class::Watch && Some(own.number) != self.outage.pending())?;
        (!achieved.beat && achieved.span < START_MAX)
            .then_some(previous.follows.unwrap_or(previous.number))
    }

    /// Handles a fault after which `member` can no longer run its ranks.
    pub(super) fn node_fault(
        &mut self,
        cx: &mut WorkContext<'_>,
        member: &Member,
        finding: Finding,
    ) {
        let failing = match self.next() {
            _ if self.held || self.phase().has_ended() || self.snapshots.only_saves() => return,
            Some(Next::End(Ending::Failed { .. })) => true,
            Some(Next::End(_)) => return,
            _ => false,
        };
        if self.batch.is_some() {
            // The node's tasks are handed out again, and no other task is held up.
            return match member.assignment.is_some() && self.stage == Stage::Working {
                true => {
                    cx.record_incident(finding, member.name().to_owned(), Action::Restart, false)
                }
                false => cx.notice(finding.evidence),
            };
        }
        let recovering = !matches!(self.stage, Stage::Running | Stage::Settling)
            || self.outage.pending().is_some();
        if member.assignment.is_none() || (!recovering && self.group.has_finished(member)) {
            return cx.notice(finding.evidence);
        }
        let name = member.name().to_owned();
        let open = self.outage.pending_incident(cx).filter(|open| open.class != Class::Watch);
        match open {
            // Nodes that fail together are one incident.
            Some(open) if open.rank.is_none() && !open.nodes.is_empty() => {
                self.outage.add_node(cx, name);
                return cx.save();
            }
            // A fault of the hardware is a better explanation than the errors of the ranks.
            Some(open)
                if open.nodes.contains(&name)
                    || open.rank.is_none()
                    || (member.heard_at <= open.at_ms && open.kind != Kind::Signal) =>
            {
                self.outage.retract(cx);
            }
            _ if failing => return,
            _ => {}
        }
        let payer = if finding.class == Class::Planned { Payer::Nobody } else { Payer::Nodes };
        let finding = finding.with_victims(&self.group.ranks(cx.now), &[]);
        self.recover(cx, finding, Some(name), payer);
    }

    pub(super) fn recover(
        &mut self,
        cx: &mut WorkContext<'_>,
        mut finding: Finding,
        node: Option<String>,
        payer: Payer,
    ) {
        if self.batch.is_none() && self.group.all_past_script() {
            finding.no_restart.get_or_insert_with(|| FINISHED.into());
        }
        resuming::hint_at_restart_args(cx, &self.spec.policy, &self.group, &mut finding);
        let awaits_memory = self.may_be_short_of_freed_memory(&finding);
        if awaits_memory {
            let hint = "the driver may not yet have freed the last attempt's memory; if this repeats, load the checkpoint with map_location=\"cpu\"";
            (finding.hint, finding.specific) = (Some(hint.into()), false);
        }
        let remedy = self.choose_remedy(cx, &finding, payer);
        let (then, action, charged) = match remedy {
            Remedy::Restart { after, charged } => {
                let after = if awaits_memory { after.max(GPU_MEMORY_PAUSE) } else { after };
                (Next::Restart { after }, Action::Restart, charged)
            }
            Remedy::Fail { reason } => (Next::End(Ending::failed(reason)), Action::Fail, false),
        };
        let mut round = self.round_for(cx, &finding, then.clone());
        // The tests need the ranks gone, which is not worth the loss of their state.
        let can_stop =
            self.options().allow(Strategy::Dump) || !self.snapshots.whole(&self.group).is_empty();
        if self.wants_cold_start || (self.node_tests.is_wanted() && can_stop) {
            round.aim = Aim::Save;
        }
        let incident = Incident {
            action,
            charged,
            follows: self.chain_start(cx),
            ..cx.journal.draft(cx.now, finding, node)
        };
        let headline = self.outage.open(cx, &self.group, incident);
        self.begin_round(cx, round);
        let left = format!("(retries left: {})", cx.budget.retries_left(&self.spec.policy));
        let plan = match then {
            Next::End(_) => "stopping".into(),
            _ if self.wants_cold_start => {
                "trying once more, cold, in case the warm start is the cause".into()
            }
            _ if self.round.is_some() => format!("recovering {left}"),
            Next::Restart { after } if !after.is_zero() => {
                format!("restarting in {} {left}", Span(after))
            }
            _ => format!("restarting {left}"),
        };
        cx.notice(format!("{headline}; {plan}"));
    }

    fn choose_remedy(
        &mut self,
        cx: &mut WorkContext<'_>,
        finding: &Finding,
        payer: Payer,
    ) -> Remedy {
        let (policy, achieved) = (&self.spec.policy, self.group.achievement(self.watcher.pace()));
        let was_training =
            self.group.trainings().any(|t| t.milestones.len() > 1 && !t.has_returned);
        let has_checkpoint = self.attempt.saved_step().is_some();
        let goes_back = finding.is_crash()
            && finding.no_restart.is_none()
            && was_training
            && cx.budget.retries_left(policy) > 0
            && self.snapshots.go_back(
                &self.group,
                achieved.resumed_from + achieved.steps,
                has_checkpoint,
            );
        if goes_back {
            cx.notice(
                "the restored snapshot may be the cause, so the next attempt goes back further"
                    .into(),
            );
        }
        // An error that comes again proves nothing while an earlier state has yet to be tried.
        let finding = &Finding { specific: finding.specific && !goes_back, ..finding.clone() };
        let remedy = cx.budget.plan(policy, finding, &achieved, payer);
        match (AttemptTracker::was_forked(cx, &self.group), &remedy) {
            (Some(false), _) => cx.budget.note_cold(finding),
            // A job that resumes at the step that failed meets the same error before any step.
            (Some(true), _) if !may_come_of_warm_start(finding, &achieved) => {
                cx.budget.note_cold(finding);
            }
            (Some(true), Remedy::Fail { .. })
                if cx.budget.grants_cold_start(policy, finding, &achieved) =>
            {
                self.wants_cold_start = true;
                return Remedy::Restart { after: Duration::ZERO, charged: false };
            }
            _ => {}
        }
        remedy
    }

    fn round_for(&self, cx: &WorkContext<'_>, finding: &Finding, then: Next) -> Round {
        let on_notice = finding.kind == Kind::Preempted;
        let aim = if on_notice
            && self.notified_rank().is_some_and(|rank| finding.rank == Some(rank))
            && self.options().allow(Strategy::Dump)
        {
            Aim::Save
        } else {
            Aim::Recover { retry: cx.budget.may_retry(finding) }
        };
        let mut round = Round { on_notice, check: !on_notice, ..Round::new(aim, then) };
        if let Some(culprit) = finding.rank {
            let ranks = self.group.statuses().map(|status| status.rank);
            round
                .culprits
                .extend(ranks.filter(|rank| finding.victims.binary_search(rank).is_err()));
            round.hung.extend((finding.kind == Kind::Hang).then_some(culprit));
            round.to_kill.clone_from(&round.hung);
        }
        // Ranks that have started over have nothing to save, and must not try.
        if finding.kind == Kind::Checkpoint {
            round.hung.extend(self.group.statuses().map(|status| status.rank));
        }
        round
    }

    fn notified_rank(&self) -> Option<u32> {
        self.group
            .survivors()
            .find(|(.., training)| training.notified)
            .map(|(_, rank, _)| rank.rank)
    }

    /// Treats SIGTERM to a rank that can save as a notice of preemption, whether or not its launcher got one.
    pub(super) fn heed_notices(&mut self, cx: &mut WorkContext<'_>) {
        let heeded = self.round.as_ref().is_some_and(|round| round.on_notice);
        if let Some(rank) = self.notified_rank().filter(|_| !heeded && !self.group.released) {
            let evidence = format!("was sent {}", Signal::TERM);
            let finding = Finding::new(Kind::Preempted, Class::Planned, evidence, Duration::ZERO);
            let finding = Finding { rank: Some(rank), ..finding };
            self.rank_fault(cx, finding.with_victims(&self.group.ranks(cx.now), &[]));
        }
    }

    /// Has the ranks write a checkpoint before `signal` ends the job. Returns false if they cannot.
    pub(super) fn save_before(&mut self, cx: &mut WorkContext<'_>, signal: Signal) -> bool {
        if self.round.as_ref().is_some_and(Round::aborts) {
            return true;
        }
        if !self.options().may_dump() {
            return false;
        }
        if !self.options().are_unknown() {
            self.record_notice(cx, signal);
        }
        let round = Round::new(Aim::Save, Next::End(Ending::Aborted { signal }));
        self.begin_round(cx, Round { on_notice: true, ..round });
        true
    }

    /// Opens the incident of a notice on which the ranks save, unless a user or another incident accounts for it.
    pub(super) fn record_notice(&mut self, cx: &mut WorkContext<'_>, signal: Signal) {
        let is_suspension =
            cx.journal.attempt().is_some_and(|attempt| attempt.suspension.is_some());
        if self.outage.pending().is_none() && !is_suspension && self.cancelled_by.is_none() {
            let evidence = format!("the job was sent {signal}");
            let finding = Finding::new(Kind::Preempted, Class::Planned, evidence, Duration::ZERO);
            let incident = cx.journal.draft(cx.now, finding, None);
            let headline = self.outage.open(cx, &self.group, incident);
            cx.notice(format!("{headline}; saving"));
        }
    }

    pub(super) fn find_stragglers(&mut self, cx: &mut WorkContext<'_>) {
        let ranks: Vec<_> = self.group.statuses().filter(|rank| rank.exit.is_none()).collect();
        for slow in self.stragglers.observe(&ranks) {
            let mut members = self.group.members.values_mut();
            let Some(member) = members.find(|member| member.holds_rank(slow.rank)) else {
                continue;
            };
            member.sick = true;
            let node = member.name().to_owned();
            let evidence = format!(
                "slow: its own work takes {} of each step, and its peers' {}",
                Span(slow.own),
                Span(slow.typical)
            );
            self.blame.record_fault(
                cx,
                &self.group,
                Subject::node(&node),
                Evidence::Sick,
                &format!("rank {} was {evidence}", slow.rank),
            );
            let finding = Finding::new(Kind::Slow, Class::Watch, evidence, Duration::ZERO);
            cx.record_incident(
                Finding { rank: Some(slow.rank), ..finding },
                node,
                Action::None,
                false,
            );
        }
    }
}
