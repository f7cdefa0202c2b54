//! Seeded histories, checked against a driver's own records.

use fastrand::Rng;
use remuster_core::model::manifest::Topology;

use super::*;
use crate::config::{Limit, NodePolicy, SortPolicy};

const LEAVES: [&str; 4] = ["p.a", "p.b", "c", "d"];

fn random_config(random: &mut Rng) -> Config {
    let mut queue = |name| {
        let mut queue = Queue { guaranteed: gpus(random.u64(0..5)), ..Queue::named(name) };
        if random.bool() {
            queue.max = gpus(random.u64(6..12));
        }
        if random.u8(..4) == 0 {
            let (users, resources_max) = (vec!["*".into()], gpus(random.u64(2..6)));
            queue.limits = vec![Limit { users, resources_max, ..Limit::default() }];
        }
        queue.applications_max = Some(random.u64(0..8) / 2 * 2);
        queue.properties.sort_policy = random.bool().then_some(SortPolicy::Fair);
        queue.properties.quota_preemption_delay = Some(seconds(20));
        queue
    };
    let parent = Queue { queues: vec![queue("a"), queue("b")], max: gpus(12), ..Queue::named("p") };
    let mut queues = vec![parent, queue("c"), queue("d")];
    queues.truncate(random.usize(2..4));
    with(config(queues), |config| {
        let partition = &mut config.partitions[0];
        partition.preemption.quota_enabled = random.bool();
        partition.node_sort.policy = [NodePolicy::Fair, NodePolicy::BinPacking][random.usize(..2)];
    })
}

fn random_job(random: &mut Rng, serial: usize) -> Application {
    let topology = |random: &mut Rng| {
        (random.u8(..5) == 0).then(|| Topology { label: "rack".into(), hard: random.bool() })
    };
    let mut job = job(&format!("{}{serial}", LEAVES[random.usize(..4)]), 0, 0);
    let shapes = (0..random.usize(1..3)).map(|_| Shape {
        unit: random.u32(0..3),
        spares_from: random.u32(1..8),
        topology: topology(random),
        ..shape(random.u32(0..4), random.u64(0..4))
    });
    job.shapes = shapes.collect();
    job.user = ["ann", "bob"][random.usize(..2)].into();
    job.scheduling.topology = topology(random);
    job.scheduling.priority = random.i32(0..5) / 4;
    job.scheduling.hard = random.u8(..4) == 0;
    job.scheduling.reservation_timeout = seconds(random.u64(0..200));
    job.scheduling.running_estimate = random.bool().then(|| seconds(random.u64(..100)));
    job
}

#[derive(Default)]
struct World {
    nodes: BTreeMap<String, Node>,
    /// The applications, with `placed` and `accepted_into` kept up to date.
    jobs: BTreeMap<ApplicationId, Application>,
    asks: BTreeMap<ApplicationId, Vec<ReplicaId>>,
    unconfirmed: Vec<(ApplicationId, Vec<ReplicaId>, Cause)>,
}

impl World {
    fn ask(&mut self, id: &ApplicationId) -> Update {
        let job = &self.jobs[id];
        let mut wanted = replica_ids(job.shapes.iter().map(|shape| shape.essential + shape.unit));
        wanted.retain(|replica_id| job.placed.iter().all(|(own, _)| own != replica_id));
        self.asks.insert(id.clone(), wanted.clone());
        Update::Ask(id.clone(), wanted)
    }

    fn release(&mut self, id: ApplicationId, replica_ids: Vec<ReplicaId>) -> Vec<Update> {
        let Some(job) = self.jobs.get_mut(&id) else {
            return vec![Update::Released(id, replica_ids)];
        };
        job.placed.retain(|(replica_id, _)| !replica_ids.contains(replica_id));
        let released = Update::Released(id.clone(), replica_ids);
        vec![released.clone(), released, self.ask(&id)]
    }

    fn used(&self, name: &str, counts: impl Fn(&Application, &Placement) -> bool) -> u64 {
        let assignments =
            self.jobs.values().flat_map(|job| job.placed.iter().map(move |p| (job, p)));
        let assignments = assignments.filter(|(job, (_, placement))| counts(job, placement));
        assignments
            .map(|(job, (replica_id, _))| job.shapes[replica_id.task as usize].resources.get(name))
            .sum()
    }

    fn take(&mut self, id: ApplicationId, placed: Vec<(ReplicaId, Placement)>, config: &Config) {
        let preempted = |(victim, _, cause): &(_, _, _)| *victim == id && *cause != Cause::NodeGone;
        assert!(!self.unconfirmed.iter().any(preempted), "a victim is placed too soon");
        let (job, asks) = (self.jobs.get_mut(&id).unwrap(), self.asks.get_mut(&id).unwrap());
        assert!(placed.iter().all(|(replica_id, _)| asks.contains(replica_id)), "not asked for");
        asks.retain(|ask| placed.iter().all(|(replica_id, _)| replica_id != ask));
        assert!(asks.iter().all(|s| s.index >= job.shapes[s.task as usize].essential), "in part");
        let starts = job.placed.is_empty();
        job.placed.extend(placed.clone());
        let job = &self.jobs[&id];
        for (replica_id, Placement { node, devices }) in &placed {
            let (host, shape) = (&self.nodes[node], &job.shapes[replica_id.task as usize]);
            assert_ne!(host.standing, Standing::Draining);
            assert!(self.used(CPU, |_, p| p.node == *node) <= host.capacity.get(CPU));
            assert_eq!(devices.len() as u64, shape.resources.get(GPU));
            for device in devices {
                let assignments = self.jobs.values().flat_map(|job| &job.placed);
                let on = assignments.filter(|(_, p)| p.node == *node && p.devices.contains(device));
                assert_eq!((on.count(), host.devices.contains(device)), (1, true));
            }
            if job.scheduling.topology.as_ref().is_some_and(|topology| topology.hard) {
                assert_eq!(host.labels, self.nodes[&placed[0].1.node].labels);
            }
        }
        let grows = placed.iter().any(|(_, placement)| !placement.devices.is_empty());
        let (mut queue, mut path) = (&config.partitions[0].queues[0], String::from("root"));
        for name in job.accepted_into.iter().flat_map(|path| path.split('.').skip(1)) {
            let Some(child) = queue.queues.iter().find(|child| child.name == name) else { break };
            (queue, path) = (child, format!("{path}.{name}"));
            let inside = |j: &Application| {
                format!("{}.", j.accepted_into.as_ref().unwrap()).starts_with(&format!("{path}."))
            };
            let within = |used, max: &Resources| !grows || max.is_empty() || used <= max.get(GPU);
            assert!(within(self.used(GPU, |j, _| inside(j)), &queue.max), "{path}");
            let own = self.used(GPU, |j, _| inside(j) && j.user == job.user);
            assert!(queue.limits.iter().all(|limit| within(own, &limit.resources_max)), "{path}");
            let running = self.jobs.values().filter(|j| inside(j) && !j.placed.is_empty()).count();
            let max = queue.applications_max.filter(|max| starts && *max > 0);
            assert!(max.is_none_or(|max| running as u64 <= max), "{path}");
        }
    }
}

fn live(seed: u64) {
    let random = &mut Rng::with_seed(seed);
    let (mut world, mut config, mut now) = (World::default(), random_config(random), Time(0));
    let mut scheduler = Scheduler::new(config.clone());
    for step in 0..200 {
        now = now + seconds(random.u64(..12));
        let some = world.jobs.keys().nth(random.usize(..=world.jobs.len())).cloned();
        let name = format!("n{}", random.u8(..5));
        let updates = match (if step < 5 { 0 } else { random.u8(..40) }, some) {
            (0..3, _) => {
                let standing = [Standing::Draining, Standing::Doubted].get(random.usize(..8));
                let mut node = node(&name, random.u64(2..9), ["r0", "r1"][random.usize(..2)]);
                node.standing = standing.copied().unwrap_or(Standing::Healthy);
                node.capacity = [(CPU, random.u64(3..9) * 1000)].into();
                world.nodes.insert(name, node.clone());
                vec![Update::Node(node)]
            }
            (3, _) => {
                world.nodes.remove(&name);
                vec![Update::NodeGone(name)]
            }
            (4, _) => {
                config = random_config(random);
                scheduler.handle_config(now, config.clone());
                Vec::new()
            }
            (5, _) => {
                scheduler = Scheduler::new(config.clone());
                world.unconfirmed.clear();
                for job in world.jobs.values_mut() {
                    job.accepted_into = Some(scheduler.admit(now, job.clone()).unwrap());
                }
                let ids: Vec<_> = world.jobs.keys().cloned().collect();
                let asks: Vec<_> = ids.iter().map(|id| world.ask(id)).collect();
                world.nodes.values().cloned().map(Update::Node).chain(asks).collect()
            }
            (6..9, Some(id)) if world.unconfirmed.iter().all(|(victim, ..)| *victim != id) => {
                let failed = world.jobs[&id].placed.iter().filter(|_| random.bool());
                world.release(id.clone(), failed.map(|(replica_id, _)| *replica_id).collect())
            }
            (9..17, Some(id)) => {
                world.jobs.remove(&id);
                vec![Update::Remove(id)]
            }
            (17..28, _) => match world.unconfirmed.pop() {
                Some((id, replica_ids, _)) => world.release(id, replica_ids),
                None => Vec::new(),
            },
            _ => {
                let mut job = random_job(random, step);
                let Ok(path) = scheduler.admit(now, job.clone()) else { continue };
                let id = job.id.clone();
                job.accepted_into = Some(path);
                world.jobs.insert(id.clone(), job);
                vec![world.ask(&id)]
            }
        };
        scheduler.handle_updates(now, updates);
        scheduler.schedule(now);
        while let Some(decision) = scheduler.poll_decision() {
            match decision {
                Decision::Allocate(id, placed) => world.take(id, placed, &config),
                Decision::Release(id, replica_ids, cause) => {
                    world.unconfirmed.push((id, replica_ids, cause))
                }
                Decision::TimedOut(id, _) => assert!(world.jobs[&id].scheduling.hard),
                Decision::Rejected(update, why) => panic!("{update:?}: {why}"),
            }
        }
        assert_eq!(scheduler.resume_at, None, "the passes do not settle");
        assert_eq!(scheduler.queues()[0].used.get(GPU), world.used(GPU, |_, _| true));
        for id in world.jobs.keys() {
            let reason = scheduler.explain(now, id).map(|wait| wait.reason);
            assert_ne!(reason, Some(Reason::Ready), "{id} was overlooked at step {step}");
        }
    }
    scheduler.handle_updates(now, world.jobs.into_keys().map(Update::Remove));
    scheduler.schedule(now + seconds(20));
    assert_nothing_is_left(&scheduler);
}

fn assert_nothing_is_left(scheduler: &Scheduler) {
    let Scheduler { tree, cluster, lines, .. } = scheduler;
    assert!(scheduler.apps.keys().is_empty() && scheduler.by_id.is_empty());
    assert!(lines.lines.keys().is_empty() && scheduler.reservations.is_empty());
    assert!(scheduler.evicting.is_empty() && scheduler.claimants.is_empty());
    assert_eq!(scheduler.poll_timeout(), None);
    assert!(cluster.hosts.iter().all(|(_, host)| host.present && host.free == host.capacity));
    assert_eq!((&cluster.free, &cluster.idle), (&cluster.capacity, &cluster.capacity));
    assert!(tree.queues.iter().all(|(_, queue)| !queue.created && !queue.draining));
    assert_eq!(tree.accounts.keys().len(), tree.queues.keys().len());
    for (_, account) in tree.accounts.iter() {
        assert_eq!([&account.used, &account.leaving, &account.pending], [&<_>::default(); 3]);
        assert_eq!(account.running.len() + account.waiting + account.holders.len(), 0);
    }
}

/// Names the seed that fails.
fn for_seeds(seeds: impl Iterator<Item = u64>, run: fn(u64)) {
    for seed in seeds {
        assert!(std::panic::catch_unwind(|| run(seed)).is_ok(), "seed {seed}");
    }
}

#[test]
fn nothing_is_exceeded_split_overlooked_or_leaked() {
    // The last three seeds cover preemption for one of several tasks, and a reserved start that moves.
    for_seeds((0..40).chain([89, 197, 243]), live);
}

#[test]
fn every_gang_that_can_fit_starts_under_a_stream_of_small_jobs() {
    for_seeds(0..40, |seed| {
        let random = &mut Rng::with_seed(seed);
        let mut config = random_config(random);
        config.partitions[0].preemption.enabled = false;
        let mut rig = Rig::new(config, &[4, 4, 8]);
        let (mut gangs, mut ends) = (Vec::new(), BTreeMap::new());
        for tick in 0..400 {
            let small = (0..2).map(|at| format!("{}{tick}-{at}", LEAVES[random.usize(..4)]));
            let mut jobs: Vec<_> = small.map(|name| job(&name, 1, 1)).collect();
            if (20..24).contains(&tick) {
                let scheduling = |job: &Application| Scheduling {
                    queue: job.scheduling.queue.clone(),
                    ..Scheduling::default()
                };
                jobs.push(with(random_job(random, tick), |job| job.scheduling = scheduling(job)));
                gangs.push(jobs[2].name.clone());
            }
            let mut updates: Vec<_> = jobs.into_iter().map(|job| rig.admit(job)).collect();
            updates.extend(
                ends.extract_if(.., |_, end| *end == tick).map(|(id, _)| Update::Remove(id)),
            );
            rig.now = rig.now + seconds(1);
            for name in rig.send(updates).split_whitespace() {
                ends.insert(name[1..].into(), tick + random.usize(5..15));
            }
            gangs.retain(|name| rig.scheduler.explain(rig.now, name).is_some_and(|w| !w.never));
            if tick > 24 && gangs.is_empty() {
                return;
            }
        }
        panic!("{gangs:?} starved: {:?}", rig.why(&gangs[0]));
    });
}
