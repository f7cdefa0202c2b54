//! Model services on nodes of one device each, behind a router that reports every running instance as ready.

use super::*;
use crate::health::{Evidence, Subject};
use crate::model::id::PodSerial;
use crate::model::pod::{Cause, Departure, Removal};
use crate::model::record::{self, Class, Kind};
use crate::model::service::{RouterStatus, Service, Sighting, Stage, State, UpdateState};

const SECOND: Duration = Duration::from_secs(1);

fn service(replicas: &[u32], degrade: bool) -> Manifest {
    let names = ["a", "b", "c"].into_iter().take(replicas.len());
    let stages = names.clone().map(|name| Stage { name: name.into(), ..Stage::default() });
    let service = Service { stages: stages.collect(), degrade, ..Service::default() };
    let tasks = names.zip(replicas).map(|(name, &count)| task(name, count));
    let mut tasks: Vec<Task> = tasks.chain([task("router", 1)]).collect();
    tasks.iter_mut().for_each(|task| task.pod.grace = 30 * SECOND);
    Manifest { service: Some(service), ..manifest(tasks, []) }
}

impl World {
    fn serving(replicas: &[u32], degrade: bool, free_capacity: usize) -> World {
        let mut world = World::new(service(replicas, degrade), free_capacity);
        world.recover();
        world
    }

    fn state(&self) -> State {
        self.job.service_state().unwrap().0
    }

    fn routed(&self) -> Vec<PodSerial> {
        let stages = self.job.routes().unwrap().stages.iter();
        stages.flat_map(|stage| &stage.instances).map(|target| target.serial).collect()
    }

    /// Has the router report each routed instance as ready, except for those in `others`.
    fn sight(&mut self, others: &[(PodSerial, Sighting)]) {
        let is_router = |pod: &Pod| self.job.manifest().pod_name(pod.replica_id) == "job-router-0";
        let running = |pod: &Pod| pod.status.phase == PodPhase::Running;
        let Some((&serial, _)) = self.pods.iter().find(|(_, pod)| is_router(pod) && running(pod))
        else {
            return;
        };
        let ready = self.routed().into_iter().filter(|own| others.iter().all(|o| o.0 != *own));
        let instances = ready.map(|own| (own, Sighting::Ready)).chain(others.iter().copied());
        let status = RouterStatus { serial, instances: instances.collect(), ..<_>::default() };
        assert!(self.feed(|job, cx| job.handle_router(cx, status)));
    }

    fn condemn(&mut self, node: &str, device: Option<&str>) {
        let subject = Subject { node: node.into(), device: device.map(Into::into) };
        self.ledger.record_fault(self.now, subject, Evidence::Proof, "broken", false);
        self.feed(|job, cx| job.handle_health(cx, |_| false));
    }

    fn node_of(&self, name: &str) -> String {
        self.nodes[&self.pods[&self.serial(name)].replica_id].clone()
    }

    fn recover(&mut self) {
        for _ in 0..12 {
            self.settle();
            self.sight(&[]);
            self.pass(SECOND);
        }
    }

    fn faults(&self) -> Vec<(Kind, record::Action)> {
        self.incidents.values().map(|incident| (incident.kind, incident.action)).collect()
    }
}

#[test]
fn routes_go_first_and_a_pod_is_stopped_only_when_the_router_has_let_go() {
    let mut world = World::serving(&[2], true, 9);
    let (serial, node) = (world.serial("a-0"), world.node_of("a-0"));
    world.condemn(&node, Some("0"));
    assert!(!world.routed().contains(&serial) && !world.pods[&serial].doomed);
    world.sight(&[(serial, Sighting::Draining)]);
    assert!(!world.pods[&serial].doomed);
    world.sight(&[]);
    assert!(world.pods[&serial].doomed);
    assert_eq!((world.job.removal(serial), world.state()), (Removal::Hurry, State::Degraded));
    world.recover();
    assert_ne!(world.node_of("a-0"), node);
    assert_eq!(world.faults(), [(Kind::Device, record::Action::Redeploy)]);
}

#[test]
fn neither_a_silent_router_nor_a_dead_node_is_waited_for() {
    let mut world = World::serving(&[2], true, 9);
    let (serial, replica_id) = (world.serial("a-0"), ReplicaId { task: 0, index: 0 });
    world.feed(|job, cx| job.handle_evicted(cx, &[replica_id], &Eviction::NodeGone));
    world.pass(SECOND);
    assert!(world.pods[&serial].doomed);
    assert_eq!(world.job.removal(serial), Removal::Fence);
}

#[test]
fn a_fault_is_one_incident_by_whichever_routes_and_in_whichever_order() {
    type Route = fn(&mut World, PodSerial, &str);
    let routes: [(Route, Kind); 6] = [
        (|world, serial, _| world.sight(&[(serial, Sighting::Closed)]), Kind::Exit),
        (|world, serial, _| world.sight(&[(serial, Sighting::Frozen)]), Kind::Hang),
        (
            |world, serial, _| {
                _ = world.pods.contains_key(&serial).then(|| world.end(serial, &[1]))
            },
            Kind::Exit,
        ),
        (|world, _, node| world.condemn(node, Some("0")), Kind::Device),
        (|world, _, node| world.condemn(node, None), Kind::Node),
        (|world, serial, _| world.sight(&[(serial, Sighting::Unreachable)]), Kind::Node),
    ];
    for (one, (first, first_kind)) in routes.iter().enumerate() {
        for (other, (second, second_kind)) in routes.iter().enumerate() {
            let mut world = World::serving(&[2], true, 9);
            let (serial, node) = (world.serial("a-0"), world.node_of("a-0"));
            first(&mut world, serial, &node);
            second(&mut world, serial, &node);
            world.recover();
            let [(kind, _)] = world.faults()[..] else {
                panic!("{one}, {other}: {:?}", world.faults())
            };
            // A router's report on a pod that has ended is out of date.
            let kinds =
                if (one, other) == (2, 5) { [*first_kind; 2] } else { [*first_kind, *second_kind] };
            let heaviest = [Kind::Node, Kind::Device].into_iter().find(|own| kinds.contains(own));
            assert!(
                heaviest.map_or(kinds.contains(&kind), |own| own == kind),
                "{one}, {other}: {kind}"
            );
            assert_eq!(world.state(), State::Healthy, "{one}, {other}");
        }
    }
}

#[test]
fn an_end_that_is_reported_after_the_order_to_stop_still_explains_a_closed_port() {
    for (code, evidence) in [(Some(7), "exited with code 7"), (None, "closed its port")] {
        let mut world = World::serving(&[2], true, 9);
        let serial = world.serial("a-0");
        world.sight(&[(serial, Sighting::Closed)]);
        world.pass(10 * SECOND);
        assert!(world.pods[&serial].doomed);
        code.into_iter().for_each(|code| world.end(serial, &[code]));
        world.recover();
        let found: Vec<_> = world.incidents.values().map(|own| &own.evidence).collect();
        assert_eq!(found, [evidence]);
    }
}

#[test]
fn processes_that_end_before_their_node_is_found_faulty_are_one_incident() {
    let mut world = World::serving(&[2, 2], true, 9);
    let node = world.node_of("a-0");
    let moved = Some(node.clone());
    world.report(world.serial("b-0"), |status| status.node = moved);
    ["a-0", "b-0"].into_iter().for_each(|pod| world.exit(pod, 1));
    assert_eq!(world.faults().len(), 2);
    world.condemn(&node, None);
    world.recover();
    assert_eq!(world.faults(), [(Kind::Node, record::Action::Redeploy)]);
    let summary = world.job.summary();
    assert_eq!((summary.incident_count, summary.retries_used), (1, 0));
}

#[test]
fn capacity_that_comes_after_the_deadline_gives_a_new_one() {
    let mut world = World::serving(&[1], true, 1);
    world.free_capacity = 0;
    world.condemn(&world.node_of("a-0"), None);
    world.recover();
    world.pass(3600 * SECOND);
    world.free_capacity = 1;
    world.allocate();
    assert_eq!(world.state(), State::Redeploying);
}

#[test]
fn a_device_that_hosts_nothing_and_a_repeated_report_start_nothing() {
    let mut world = World::serving(&[2, 1], true, 9);
    let node = world.node_of("a-0");
    world.condemn(&node, Some("7"));
    assert_eq!((world.faults().len(), world.state()), (0, State::Healthy));
    world.condemn(&node, Some("0"));
    world.recover();
    world.fresh();
    world.condemn(&node, None);
    world.recover();
    assert_eq!((world.faults().len(), world.fresh()), (1, String::new()));
}

#[test]
fn a_service_degrades_while_each_stage_has_an_instance_unless_it_may_not() {
    let cases = [
        (true, &["a-0"][..], State::Degraded),
        (true, &["a-0", "b-1"], State::Degraded),
        (true, &["a-0", "a-1"], State::Failed),
        (false, &["b-1"], State::Failed),
    ];
    for (degrade, lost, state) in cases {
        let mut world = World::serving(&[2, 2], degrade, 4);
        world.free_capacity = 0;
        lost.iter().for_each(|pod| world.condemn(&world.node_of(pod), Some("0")));
        world.recover();
        assert_eq!((world.state(), world.phase()), (state, Phase::Running), "{lost:?}");
        assert_eq!(world.job.routes().unwrap().failure.is_some(), state == State::Failed);
        world.free_capacity = 4;
        world.allocate();
        world.recover();
        assert_eq!(world.state(), State::Healthy, "{lost:?}");
        assert_eq!(world.job.summary().downtime_ms > 0, state == State::Failed, "{lost:?}");
    }
}

#[test]
fn a_pod_that_the_cluster_evicts_loses_its_routes_at_once_and_keeps_its_requests() {
    let mut world = World::serving(&[2], true, 9);
    let serial = world.serial("a-1");
    let departure = Departure { cause: Cause::Evicted, evidence: "was evicted".into() };
    world.report(serial, |status| status.departure = Some(departure));
    assert!(!world.routed().contains(&serial) && world.job.routes().unwrap().failed.is_empty());
    world.recover();
    assert_eq!(world.incidents[&1].class, Class::Planned);
    assert_eq!(world.job.summary().retries_used, 0);
}

impl World {
    fn update(&mut self, replicas: &[u32], version: &str) {
        let mut wanted = service(replicas, true);
        wanted.tasks[0].pod.hostname = Some(version.into());
        self.feed(|job, cx| job.handle_command(cx, &Command::Update(wanted.into()), "")).unwrap();
    }

    fn update_state(&self) -> UpdateState {
        self.job.service_summary().unwrap().update.unwrap().state
    }
}

#[test]
fn an_update_replaces_every_instance_and_is_one_short_only_on_a_full_cluster() {
    for (replicas, capacity, fewest) in [(1, 2, 1), (2, 9, 2), (6, 9, 6), (3, 3, 2)] {
        let mut world = World::serving(&[replicas], true, capacity);
        let before = world.routed();
        world.update(&[replicas], "new");
        let mut counts = Vec::new();
        while world.update_state() == UpdateState::Rolling {
            world.settle();
            world.sight(&[]);
            counts.push(world.job.serving_pods().count() as u32 - 1);
            world.pass(SECOND);
            assert!(counts.len() < 100, "{replicas} replicas in {capacity}");
        }
        world.recover();
        assert_eq!((counts.iter().min(), world.update_state()), (Some(&fewest), UpdateState::Done));
        assert_eq!((world.routed().len() as u32, world.faults()), (replicas, Vec::new()));
        assert!(world.routed().iter().all(|serial| !before.contains(serial)));
    }
}

#[test]
fn an_update_of_one_replica_with_no_capacity_for_another_is_rolled_back_in_the_end() {
    let mut world = World::serving(&[1], true, 1);
    let before = world.routed();
    world.update(&[1], "new");
    world.recover();
    assert_eq!(world.update_state(), UpdateState::Rolling);
    world.pass(Service::default().startup_timeout);
    world.recover();
    assert_eq!((world.update_state(), world.routed()), (UpdateState::RolledBack, before));
    assert_eq!(world.job.manifest().tasks[0].pod.hostname, None);
}
