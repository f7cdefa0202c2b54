use super::*;
use crate::config::{Limit, Properties, SortPolicy};

fn ranked(name: &str, priority: i32) -> Application {
    with(job(name, 1, 1), |job| job.scheduling.priority = priority)
}

#[test]
fn priorities_pass_through_offsets_and_fences() {
    let plain = Properties::default();
    let cases = [
        (plain, "+a2 +b1 +a1"),
        (Properties { priority_offset: 10, ..plain }, "+a2 +a1 +b1"),
        (Properties { priority_fence: true, ..plain }, "+b1 +a2 +a1"),
        (Properties { sort_by_priority: Some(false), ..plain }, "+b1 +a1 +a2"),
    ];
    for (properties, order) in cases {
        let mut rig = Rig::new(config(vec![Queue { properties, ..Queue::named("a") }]), &[8]);
        assert_eq!(rig.submit([ranked("a1", 1), ranked("a2", 9), ranked("b1", 5)]), order);
    }
}

#[test]
fn queues_share_in_proportion_to_their_guarantees() {
    let queue = |name, count| Queue { guaranteed: gpus(count), ..Queue::named(name) };
    let mut rig = Rig::new(config(vec![queue("a", 6), queue("b", 2)]), &[8]);
    let jobs = ["a", "b"].into_iter().flat_map(|q| (0..9).map(move |at| format!("{q}{at}")));
    let started = rig.submit(jobs.map(|name| job(&name, 1, 1)));
    assert_eq!((started.matches('a').count(), started.matches('b').count()), (6, 2));
}

#[test]
fn freed_capacity_goes_to_the_queue_that_uses_least() {
    let mut rig = Rig::new(Config::default(), &[2]);
    rig.submit(["a1", "a2", "a3"].map(|name| job(name, 1, 1)));
    rig.submit([job("b1", 1, 1)]);
    assert_eq!(rig.end("a1"), "+b1");
}

#[test]
fn elastic_jobs_grow_by_age_or_evenly() {
    for (policy, sizes) in [(SortPolicy::Fifo, [6, 0]), (SortPolicy::Fair, [3, 3])] {
        let queue = with(Queue::named("a"), |queue| queue.properties.sort_policy = Some(policy));
        let mut rig = Rig::new(config(vec![queue]), &[6]);
        let asks = ["a1", "a2"].map(|name| {
            rig.admit(job(name, 1, 1));
            Update::Ask(name.into(), replica_ids([8]))
        });
        rig.send(asks);
        assert_eq!(["a1", "a2"].map(|name| rig.placed.get(name).map_or(0, Vec::len)), sizes);
    }
}

#[test]
fn a_recovering_job_goes_ahead_of_a_reservation() {
    let mut rig = Rig::new(Config::default(), &[1, 1]);
    rig.submit([job("a1", 2, 1)]);
    rig.submit([with(job("b1", 2, 1), |job| job.scheduling.priority = 9)]);
    assert_eq!(rig.send([Update::Released("a1".into(), replica_ids([1]))]), "");
    let restart = [
        Update::Released("a1".into(), replica_ids([2])),
        Update::Ask("a1".into(), replica_ids([2])),
    ];
    assert_eq!(rig.send(restart), "+a1");
}

#[test]
fn caps_hold_jobs_back_and_say_so() {
    let (plain, one) = (Queue::named("a"), Limit { resources_max: gpus(1), ..Limit::default() });
    let limited = |limit| Queue { limits: vec![limit], ..plain.clone() };
    let cases = [
        (Queue { max: gpus(1), ..plain.clone() }, "+a1", Reason::QueueMax),
        (Queue { applications_max: Some(1), ..plain.clone() }, "+a1", Reason::MaxApplications),
        (limited(Limit { users: vec!["*".into()], ..one.clone() }), "+a1 +a3", Reason::Limit),
        (limited(Limit { groups: vec!["dev".into()], ..one }), "+a1", Reason::Limit),
    ];
    for (queue, started, reason) in cases {
        let mut rig = Rig::new(config(vec![queue]), &[8]);
        let other = Application { user: "bob".into(), ..job("a3", 1, 1) };
        assert_eq!(rig.submit([job("a1", 1, 1), job("a2", 1, 1), other]), started);
        assert_eq!((rig.why("a2").reason, rig.why("a2").never), (reason, false));
        assert_eq!(rig.end("a1"), "+a2");
    }
}
