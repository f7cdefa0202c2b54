use super::*;
use crate::fixtures::{PEER_LOST, rank, secs};
use crate::health::Ledger;
use crate::model::node::{Generation, NodeStage, Profile, RankStatus};
use crate::model::record::Incident;
use crate::model::record::{Action, Checkpoint, Kind, Phase, Strategy};
use crate::model::snapshot::{Part, SnapshotId};
use crate::model::spec::{Nodes, Policy};
use crate::model::training::{Direction, Training, TrainingStage};
use crate::{Context, LaunchedJob};

/// A job of two ranks on one node, whose agent the test plays.
struct Rig {
    job: LaunchedJob,
    ledger: Ledger,
    now: Time,
    status: NodeStatus,
}

impl Rig {
    fn running(policy: Policy) -> Rig {
        let spec = JobSpec {
            uid: "u".into(),
            name: "j".into(),
            command: Vec::new(),
            run_id: String::new(),
            key: String::new(),
            nodes: Nodes::new(1, 1, Some(1)),
            ranks_per_node: 2,
            policy,
        };
        let profile = Profile { name: "n0".into(), ranks: 2, ..Profile::default() };
        let status = NodeStatus { profile, ..NodeStatus::default() };
        let mut rig = Rig {
            job: LaunchedJob::new(spec, Time(1_000_000)),
            ledger: Ledger::default(),
            now: Time(1_000_000),
            status,
        };
        assert_eq!(rig.connect(), ["launch 1"]);
        rig.report(1, NodeStage::Running, [rank(0), rank(1)]);
        rig
    }

    fn connect(&mut self) -> Vec<String> {
        let status = self.status.clone();
        self.feed(|gang, cx| gang.handle_connected(cx, status))
    }

    fn report(&mut self, generation: u32, stage: NodeStage, ranks: [RankStatus; 2]) -> Vec<String> {
        self.status = NodeStatus {
            generation: Generation(generation),
            stage,
            ranks: ranks.into(),
            ..self.status.clone()
        };
        self.status.sequence += 1;
        let status = self.status.clone();
        self.feed(|gang, cx| gang.handle_status(cx, status))
    }

    fn stopped(&mut self) -> Vec<String> {
        let ranks = self.status.ranks.clone().try_into().unwrap();
        self.report(self.status.generation.0, NodeStage::Idle, ranks)
    }

    fn time_out(&mut self) -> Vec<String> {
        self.now = self.job.gang().deadline.unwrap();
        self.feed(Gang::handle_timeout)
    }

    fn feed(&mut self, event: impl FnOnce(&mut Gang, &mut WorkContext<'_>)) -> Vec<String> {
        self.job.handle_gang(&mut Context { now: self.now, ledger: &mut self.ledger }, event);
        self.orders()
    }

    fn reload(&mut self) {
        self.job = serde_json::from_str(&serde_json::to_string(&self.job).unwrap()).unwrap();
    }

    fn orders(&mut self) -> Vec<String> {
        let effects: Vec<Effect> = std::iter::from_fn(|| self.job.poll_effect()).collect();
        let describe = |effect| match effect {
            Effect::Order { order: Order::Launch(launch), .. } => {
                self.status.directed = 0;
                Some(format!("launch {}", launch.generation.0))
            }
            Effect::Order { order: Order::Stop { generation, signal, .. }, .. } => {
                Some(format!("stop {} {signal}", generation.0))
            }
            Effect::Order { order: Order::Probe { id, stacks, .. }, .. } => {
                self.status.probe = id;
                Some(if stacks { "stacks" } else { "probe" }.into())
            }
            Effect::Order { order: Order::Direct { number, direction, .. }, .. } => {
                self.status.directed = number;
                Some(match direction {
                    Direction::Pause { at, .. } => format!("pause {at:?}"),
                    Direction::Halt { to_kill, .. } => format!("halt {to_kill:?}"),
                    Direction::Dump { writer, .. } => format!("dump {writer:?}"),
                    other => format!("{other:?}").to_lowercase(),
                })
            }
            Effect::Order { order: Order::Finish, .. } => Some("finish".into()),
            _ => None,
        };
        effects.into_iter().filter_map(describe).collect()
    }

    fn incident(&self) -> &Incident {
        self.job.recent_incidents().last().unwrap()
    }
}

const NOTHING: [&str; 0] = [];
const RUNNING: NodeStage = NodeStage::Running;

#[test]
fn one_fault_costs_one_restart_and_its_cost_is_recorded() {
    let mut rig = Rig::running(Policy::default());
    let before = |number| rank(number).stepped(57, 0);
    assert_eq!(rig.report(1, RUNNING, [before(0), before(1).killed(0)]), ["stop 1 SIGTERM"]);
    assert_eq!(
        rig.report(1, NodeStage::Stopping, [before(0).killed(0), before(1).killed(0)]),
        NOTHING
    );
    assert_eq!(rig.stopped(), ["launch 2"]);
    assert_eq!(rig.stopped(), NOTHING, "a repeated report");

    rig.now = rig.now + secs(3);
    rig.status.age = secs(3);
    let after = |number| rank(number).stepped(1, 0).with(|r| r.progress.resumed_from = 50);
    rig.report(2, RUNNING, [after(0), rank(1)]);
    assert_eq!(rig.incident().downtime_ms, None, "rank 1 has not stepped");
    rig.report(2, RUNNING, [after(0), after(1)]);
    assert_eq!((rig.incident().downtime_ms, rig.incident().steps_lost), (Some(2000), Some(7)));

    assert_eq!(rig.report(2, RUNNING, [after(0), after(1).exited(0, 0)]), NOTHING);
    assert_eq!(
        rig.report(2, RUNNING, [after(0).exited(0, 0), after(1).exited(0, 0)]),
        ["stop 2 SIGTERM"]
    );
    assert_eq!(rig.stopped(), ["finish"]);
    let summary = rig.job.summary();
    assert_eq!((summary.phase, summary.attempts, summary.retries_used), (Phase::Completed, 2, 1));
}

/// A job in its second attempt, whose first has written a checkpoint.
fn restarted_beside_a_checkpoint(policy: Policy) -> Rig {
    let mut rig = Rig::running(policy);
    let checkpoint = Checkpoint { path: "/out/last.pt".into(), ..Checkpoint::default() };
    let writer = rank(0).stepped(57, 0).with(|r| r.saves.newest = Some(checkpoint));
    rig.report(1, RUNNING, [writer, rank(1).stepped(57, 0).killed(0)]);
    assert_eq!(rig.stopped(), ["launch 2"]);
    rig.reload();
    rig
}

#[test]
fn a_restarted_script_is_stopped_once_it_trains_without_having_read_its_checkpoint() {
    let stepped = |number, steps| rank(number).stepped(steps, 0);
    let waits = |s| stepped(0, 1).with(|r| r.saves.waiting_for = Some(secs(s)));
    let slow = stepped(0, 3).with(|r| r.progress.first_beat_ago = Some(secs(30)));
    let trying = stepped(0, 100).with(|r| r.saves.saved_before_steps = true);
    let reader = || rank(1).with(|r| r.saves.resumed = true);
    let (stop, go_on): (&[&str], &[&str]) = (&["stop 2 SIGTERM"], &["proceed"]);
    let cases = [
        ("it warms up", None, [stepped(0, 15), stepped(1, 15)], &[][..]),
        ("it trains", None, [stepped(0, 16), stepped(1, 16)], stop),
        ("it trains slowly", None, [slow, stepped(1, 3)], stop),
        ("it has saved, to go back", None, [trying, stepped(1, 100)], &[]),
        ("it is about to write", None, [waits(0), stepped(1, 1)], stop),
        ("a peer may yet read", None, [waits(4), rank(1)], &[]),
        ("that peer never does", None, [waits(5), rank(1)], stop),
        ("a peer has read for all", None, [waits(4), reader()], go_on),
        ("restarts were asked for", Some(3), [waits(0), stepped(1, 1)], go_on),
    ];
    for (name, restarts_max, ranks, expected) in cases {
        let mut rig = restarted_beside_a_checkpoint(Policy { restarts_max, ..Policy::default() });
        assert_eq!(rig.report(2, RUNNING, ranks), expected, "{name}");
        if expected == stop {
            assert!(rig.incident().evidence.ends_with("/out/last.pt"), "{name}");
            assert_eq!(rig.stopped(), ["finish"], "{name}");
            assert_eq!(rig.job.summary().phase, Phase::Failed, "{name}");
        }
    }
}

#[test]
fn a_first_checkpoint_in_which_a_rank_died_need_not_be_read() {
    for (had_whole, died_writing, expected) in
        [(false, true, false), (false, false, true), (true, true, true)]
    {
        let mut rig = Rig::running(Policy::default());
        let wrote = |written_at_ns, whole| {
            let checkpoint = Checkpoint { written_at_ns, whole, ..Checkpoint::default() };
            rank(0).stepped(9, 0).with(|r| r.saves.newest = Some(checkpoint))
        };
        rig.report(1, RUNNING, [wrote(1, had_whole), rank(1)]);
        let dead = rank(1).killed(0).with(|r| r.saves.died_writing = died_writing);
        rig.report(1, RUNNING, [wrote(2, false), dead]);
        assert_eq!(rig.stopped(), ["launch 2"]);
        assert_eq!(
            rig.job.gang().group.formation.checkpoint.is_some(),
            expected,
            "{had_whole} {died_writing}"
        );
    }
}

#[test]
fn a_victim_gives_the_first_cause_time_to_show() {
    let mut rig = Rig::running(Policy::default());
    let victim = || rank(0).raised(PEER_LOST, 0).exited(1, 0);
    assert_eq!(rig.report(1, RUNNING, [victim(), rank(1)]), ["stacks"]);
    assert_eq!(rig.report(1, RUNNING, [victim(), rank(1).exited(3, 0)]), ["stop 1 SIGTERM"]);
    assert_eq!((rig.incident().rank, &rig.incident().victims[..]), (Some(1), &[0][..]));
}

#[test]
fn a_signal_that_reaches_a_rank_before_the_launcher_is_no_fault() {
    let mut rig = Rig::running(Policy::default());
    let ranks = || [rank(0).ended(crate::model::node::End::Signal(Signal::TERM), 0), rank(1)];
    assert_eq!(rig.report(1, RUNNING, ranks()), ["probe"]);
    (rig.status.interrupt, rig.status.aborts) = (Some(Signal::TERM), true);
    assert_eq!(rig.report(1, NodeStage::Idle, ranks()), ["stop 1 SIGTERM", "finish"]);
    assert_eq!((rig.job.gang().phase(), rig.job.summary().incident_count), (Phase::Aborted, 0));
}

#[test]
fn a_restart_that_is_called_off_is_not_charged() {
    for (interrupt, unreaped, phase, action) in [
        (Some(Signal::INT), vec![], Phase::Aborted, Action::None),
        (None, vec![101], Phase::Failed, Action::Fail),
    ] {
        let mut rig = Rig::running(Policy::default());
        rig.report(1, RUNNING, [rank(0).killed(0), rank(1)]);
        (rig.status.interrupt, rig.status.aborts, rig.status.unreaped) =
            (interrupt, true, unreaped);
        assert_eq!(rig.stopped().last().unwrap(), "finish");
        assert_eq!((rig.job.gang().phase(), rig.job.summary().retries_used), (phase, 0));
        assert_eq!((rig.incident().action, rig.incident().charged), (action, false));
    }
}

#[test]
fn a_hang_is_declared_only_on_fresh_answers() {
    let mut rig = Rig::running(Policy { hang_timeout: Some(secs(2)), ..Policy::default() });
    rig.status.age = secs(60);
    let quiet = |ago| [rank(0).stepped(9, ago), rank(1).stepped(9, ago)];
    assert_eq!(rig.report(1, RUNNING, quiet(9)), NOTHING);
    assert_eq!(rig.time_out(), ["probe"]);
    assert_eq!(rig.report(1, RUNNING, quiet(0)), NOTHING);
    assert_eq!(rig.time_out(), ["probe"]);
    assert_eq!(rig.report(1, RUNNING, quiet(2)), ["stacks"]);
    assert_eq!(rig.report(1, RUNNING, quiet(2)), ["stop 1 SIGTERM"]);
}

#[test]
fn a_job_gets_a_whole_deadline_after_its_debugger_lets_go() {
    let mut rig = Rig::running(Policy { hang_timeout: Some(secs(2)), ..Policy::default() });
    rig.status.age = secs(600);
    let ranks = |held| [rank(0).stepped(9, 500), rank(1).stepped(9, 500).with(|r| r.held = held)];
    // The plain probe tells the agent that it can stop sending stacks.
    for (held, orders) in [(true, vec![]), (false, vec!["probe"]), (false, vec!["stacks"])] {
        rig.time_out();
        assert_eq!(rig.report(1, RUNNING, ranks(held)), orders);
    }
}

#[test]
fn a_reloaded_job_repeats_its_standing_order() {
    let mut rig = Rig::running(Policy::default());
    rig.report(1, RUNNING, [rank(0).killed(0), rank(1)]);
    rig.reload();
    assert_eq!(rig.connect(), ["stop 1 SIGTERM"]);
    rig.stopped();
    rig.reload();
    assert_eq!(rig.connect(), ["launch 2"]);
    assert_eq!((rig.job.summary().retries_used, rig.job.summary().incident_count), (1, 1));
}

#[test]
fn a_job_reloaded_from_a_stale_store_catches_up_with_its_agent() {
    let mut rig = Rig::running(Policy::default());
    assert_eq!(rig.report(5, RUNNING, [rank(0), rank(1)]), ["stop 5 SIGTERM"]);
    assert_eq!(rig.stopped(), ["launch 6"]);
}

#[test]
fn a_lost_agent_is_a_node_fault_that_the_job_does_not_pay_for() {
    let mut rig = Rig::running(Policy::default());
    rig.status =
        NodeStatus { profile: rig.status.profile, incarnation: 1, ..NodeStatus::default() };
    assert_eq!(rig.connect().last().unwrap(), "launch 2");
    assert_eq!((rig.incident().kind, rig.incident().charged), (Kind::Node, false));
}

/// A rank that uses the training API, and has the state of step 7.
fn trainee(number: u32, stage: TrainingStage, change: impl FnOnce(&mut Training)) -> RankStatus {
    let mut training = Training {
        stage,
        offers: Some(Strategy::ALL.into()),
        holds: Some(7),
        milestones: vec![secs(0); 3],
        ..Training::default()
    };
    change(&mut training);
    rank(number).stepped(7, 0).with(|rank| rank.training = Some(training))
}

fn at(stage: TrainingStage) -> [RankStatus; 2] {
    [0, 1].map(|number| trainee(number, stage, |_| ()))
}

#[test]
fn a_copy_that_fails_falls_to_a_dump_and_that_to_a_restart() {
    use TrainingStage::*;
    let mut rig = Rig::running(Policy::default());
    let ([running, dying], [parked, _]) = (at(Training), at(Parked));
    let dead = dying.killed(0);
    assert_eq!(rig.report(1, RUNNING, [running, dead.clone()]), ["halt []"]);
    assert_eq!(rig.report(1, NodeStage::Halted, [parked.clone(), dead]), ["launch 2"]);
    let unable = |dumped| trainee(0, Parked, |t| (t.error, t.dumped) = (Some("no".into()), dumped));
    assert_eq!(rig.report(2, RUNNING, [unable(0), rank(1)]), ["halt []"]);
    assert_eq!(rig.report(2, NodeStage::Halted, [parked, rank(1).killed(0)]), ["dump Some(0)"]);
    assert_eq!(
        rig.report(2, NodeStage::Halted, [unable(2), rank(1).killed(0)]),
        ["stop 2 SIGTERM"]
    );
    assert_eq!(rig.stopped(), ["launch 3"]);
    let tried: Vec<Strategy> = rig.incident().tried.iter().map(|tried| tried.strategy).collect();
    assert_eq!(tried, [Strategy::RecoverInPlace, Strategy::Dump]);
    assert_eq!(
        (rig.incident().strategy, rig.job.summary().retries_used),
        (Some(Strategy::Exit), 1)
    );
}

#[test]
fn a_spare_that_leaves_is_announced_once_however_often_it_says_so() {
    let Rig { mut job, mut ledger, now, .. } = Rig::running(Policy::default());
    let cx = &mut Context { now, ledger: &mut ledger };
    let profile = Profile { name: "n1".into(), ranks: 2, ..Profile::default() };
    let mut status = NodeStatus { profile, ..NodeStatus::default() };
    job.handle_gang(cx, |gang, cx| gang.handle_connected(cx, status.clone()));
    (status.job, status.interrupt) = ("u".into(), Some(Signal::TERM));
    for stage in [NodeStage::Stopping, NodeStage::Idle, NodeStage::Idle] {
        (status.stage, status.sequence) = (stage, status.sequence + 1);
        job.handle_gang(cx, |gang, cx| gang.handle_status(cx, status.clone()));
    }
    let notices = std::iter::from_fn(|| job.poll_effect()).filter_map(|effect| match effect {
        Effect::Notice(text) => Some(text),
        _ => None,
    });
    assert_eq!(notices.collect::<Vec<_>>(), ["n1 left on SIGTERM"]);
}

#[test]
fn a_node_that_the_job_has_left_gets_no_ranks_while_its_pod_is_being_deleted() {
    let mut rig = Rig::running(Policy::default());
    rig.report(1, RUNNING, [rank(0).killed(0), rank(1).killed(0)]);
    let until = rig.now + secs(60);
    rig.job.handle_gang(&mut Context { now: rig.now, ledger: &mut rig.ledger }, |gang, cx| {
        gang.spec.nodes.local = None;
        gang.avoided.insert("n0".into(), until);
        gang.apply_avoidance(cx);
    });
    assert_eq!(rig.stopped(), NOTHING);
    rig.job.handle_gang(&mut Context { now: rig.now, ledger: &mut rig.ledger }, |gang, cx| {
        assert_eq!(gang.drop_unfit_launchers(cx, None).len(), 1);
    });
    assert_eq!((rig.stopped(), rig.job.gang().launchers().len()), (vec![], 0));
    // Another pod there is left alone too.
    rig.status.profile.launcher = "another".into();
    assert_eq!((rig.connect(), rig.job.gang().launchers().len()), (vec![], 1));
}

#[test]
fn ranks_pause_at_the_highest_step_that_any_has_promised() {
    use TrainingStage::*;
    let mut rig = Rig::running(Policy::default());
    (rig.status.interrupt, rig.status.aborts) = (Some(Signal::TERM), true);
    assert_eq!(rig.report(1, RUNNING, at(Training)), ["pause None"]);
    let promised =
        |number, step| trainee(number, Training, |t| (t.heard, t.promise) = (1, Some(step)));
    assert_eq!(rig.report(1, RUNNING, [promised(0, 8), promised(1, 9)]), ["pause Some(9)"]);
    let paused = |number, step| trainee(number, Paused, |t| t.holds = Some(step));
    assert_eq!(rig.report(1, RUNNING, [paused(0, 8), paused(1, 9)]), NOTHING);
    assert_eq!(rig.report(1, RUNNING, [paused(0, 9), paused(1, 9)]), ["dump None"]);
}

#[test]
fn a_reloaded_job_asks_what_its_ranks_can_do_before_it_stops_them() {
    type Event = fn(&mut Gang, &mut WorkContext<'_>);
    let cases: [(&str, Event, &str); 4] = [
        ("a notice", |gang, cx| gang.handle_interrupt(cx, Signal::TERM), "pause None"),
        (
            "a preemption",
            |gang, cx| gang.handle_stand_down(cx, StandDown::Preempted("taken".into())),
            "pause None",
        ),
        (
            "a suspension",
            |gang, cx| gang.handle_stand_down(cx, StandDown::Suspended("asked".into())),
            "pause None",
        ),
        ("a fault", |gang, cx| gang.handle_broken(cx, "n0", None, "it is hot"), "halt []"),
    ];
    for (name, event, order) in cases {
        let waiting = || {
            let mut rig = Rig::running(Policy::default());
            rig.reload();
            assert_eq!(rig.feed(event), NOTHING, "{name}");
            rig.reload();
            rig
        };
        assert_eq!(waiting().report(1, RUNNING, at(TrainingStage::Training)), [order], "{name}");
        assert_eq!(waiting().report(1, RUNNING, [rank(0), rank(1)]), ["stop 1 SIGTERM"], "{name}");
        let mut silent = waiting();
        silent.now = silent.job.gang().round.as_ref().unwrap().deadline;
        let orders = silent.feed(|gang, cx| {
            gang.group.members.values_mut().for_each(|member| member.heard_at = cx.now);
            gang.handle_timeout(cx)
        });
        assert_eq!(orders, ["stop 1 SIGTERM"], "{name}");
    }
}

#[test]
fn a_notice_to_a_reloaded_job_ends_it_as_if_its_nodes_had_been_heard_first() {
    let notified = || {
        let mut rig = Rig::running(Policy::default());
        rig.reload();
        rig.feed(|gang, cx| gang.handle_interrupt(cx, Signal::TERM));
        rig
    };
    let finished = [rank(0).exited(0, 0), rank(1).exited(0, 0)];
    for (ranks, phase) in [([rank(0), rank(1)], Phase::Aborted), (finished, Phase::Completed)] {
        let mut rig = notified();
        rig.report(1, RUNNING, ranks);
        rig.stopped();
        assert_eq!((rig.job.summary().phase, rig.job.summary().incident_count), (phase, 0));
    }
    let mut rig = notified();
    rig.report(1, RUNNING, at(TrainingStage::Training));
    assert_eq!(rig.incident().evidence, "the job was sent SIGTERM");

    // A launcher that leaves closes its pipe, which the controller takes for SIGKILL.
    let mut rig = notified();
    rig.feed(|gang, cx| gang.handle_interrupt(cx, Signal::KILL));
    rig.feed(Gang::handle_abandoned);
    assert_eq!(rig.job.summary().signal, Some(Signal::TERM));
}

#[test]
fn a_reloaded_job_asks_for_its_snapshot_before_it_ends_on_a_notice() {
    let mut rig = Rig::running(Policy::default());
    rig.report(1, RUNNING, [rank(0).killed(0), rank(1)]);
    rig.feed(|gang, _| gang.spec.nodes.min = 2);
    rig.feed(|gang, _| gang.spec.nodes.local = None);
    assert_eq!(rig.stopped(), NOTHING);
    rig.reload();
    assert_eq!(rig.feed(|gang, cx| gang.handle_interrupt(cx, Signal::TERM)), ["stop 1 SIGTERM"]);
    let id = SnapshotId { generation: Generation(1), step: 7, ..SnapshotId::default() };
    let part = Part { id, ranks: 0..2, world_size: 2, can_be_saved: true, ..Part::default() };
    rig.status.snapshots = vec![part];
    assert_eq!(rig.stopped(), ["launch 2"]);
    assert!(rig.job.gang().snapshots.only_saves());
}

#[test]
fn ranks_that_are_done_are_not_released_while_a_peer_may_be_dying() {
    use TrainingStage::*;
    let mut rig = Rig::running(Policy::default());
    assert_eq!(
        rig.report(1, RUNNING, [trainee(0, Done, |_| ()), trainee(1, Left, |_| ())]),
        NOTHING
    );
    assert_eq!(rig.report(1, RUNNING, at(Done)), ["release"]);
}
