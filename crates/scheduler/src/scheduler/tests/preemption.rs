use super::*;
use crate::config::PreemptionPolicy;

/// Queue `a` is guaranteed 4 of the 8 GPUs, and `b` 2.
fn queues() -> Config {
    let queue = |name, count| Queue { guaranteed: gpus(count), ..Queue::named(name) };
    config(vec![queue("a", 4), queue("b", 2)])
}

#[test]
fn victims_are_chosen_by_the_rules() {
    type Change = fn(&mut Partition, &mut [Application; 4]);
    fn policy(partition: &mut Partition, queue: usize, policy: PreemptionPolicy) {
        partition.queues[0].queues[queue].properties.preemption_policy = policy;
    }
    let cases: [(&str, Change, &str); 11] = [
        ("the newest gang, whole", |_, _| (), "-b3[0, 1]"),
        ("opted out", |_, jobs| jobs[2].scheduling.preemptable = false, "-b2[0, 1]"),
        ("higher priority", |_, jobs| jobs[2].scheduling.priority = 1, "-b2[0, 1]"),
        ("no more than needed", |_, jobs| jobs[3].shapes[0].essential = 4, "-b2[0, 1] -b3[0, 1]"),
        ("not below the guarantee", |_, jobs| jobs[3].shapes[0].essential = 7, ""),
        ("may not preempt", |_, jobs| jobs[3].scheduling.may_preempt = false, ""),
        ("no guarantee", |_, jobs| jobs[3].scheduling.queue = Some("c".into()), ""),
        ("switched off", |partition, _| partition.preemption.enabled = false, ""),
        ("fenced in", |partition, _| policy(partition, 0, PreemptionPolicy::Fence), ""),
        ("reaching in", |partition, _| policy(partition, 1, PreemptionPolicy::Fence), "-b3[0, 1]"),
        ("disabled", |partition, _| policy(partition, 1, PreemptionPolicy::Disabled), ""),
    ];
    for (name, change, expected) in cases {
        let mut config = queues();
        let mut jobs = [job("b1", 4, 1), job("b2", 2, 1), job("b3", 2, 1), job("a1", 1, 1)];
        change(&mut config.partitions[0], &mut jobs);
        let mut rig = Rig::new(config, &[8]);
        jobs.into_iter().for_each(|job| _ = rig.submit([job]));
        assert_eq!([rig.sleep(29), rig.sleep(1), rig.sleep(100)], ["", expected, ""], "{name}");
    }
}

#[test]
fn an_elastic_job_shrinks_by_whole_runs_before_a_gang_is_taken() {
    let mut rig = Rig::new(queues(), &[8]);
    rig.admit(with(job("b1", 2, 1), |job| job.shapes[0].unit = 2));
    rig.send([Update::Ask("b1".into(), replica_ids([6]))]);
    rig.submit([job("b2", 2, 1)]);
    rig.submit([job("a1", 1, 1)]);
    assert_eq!(rig.sleep(30), "-b1[4, 5]");
}

#[test]
fn victims_are_taken_from_one_node_when_a_pod_needs_it_whole() {
    let config = with(queues(), |c| c.partitions[0].queues[0].queues[1].guaranteed = gpus(4));
    let mut rig = Rig::new(config, &[4, 4]);
    rig.submit((0..8).map(|at| job(&format!("b{at}"), 1, 1)));
    rig.submit([job("a1", 1, 4)]);
    assert_eq!(rig.sleep(30), "-b1[0] -b3[0] -b5[0] -b7[0]");
}

#[test]
fn freed_capacity_is_held_for_the_asker_and_not_taken_back() {
    let mut rig = Rig::new(queues(), &[8]);
    rig.submit([job("b1", 4, 1), job("b2", 4, 1)]);
    rig.submit([job("a1", 4, 1)]);
    assert_eq!(rig.sleep(30), "-b2[0, 1, 2, 3]");
    assert_eq!(rig.send([Update::Ask("b2".into(), replica_ids([4]))]), "");
    assert_eq!(
        [rig.why("a1").reason, rig.why("b2").reason],
        [Reason::Preempting, Reason::Releasing]
    );
    assert_eq!(rig.send([Update::Released("b2".into(), replica_ids([3]))]), "");
    assert_eq!(rig.submit([with(job("c1", 1, 1), |job| job.scheduling.priority = 9)]), "");
    assert_eq!(rig.send([Update::Released("b2".into(), replica_ids([4]))]), "+a1");
    assert_eq!(rig.sleep(3600), "");
}

#[test]
fn a_lowered_max_preempts_only_if_enabled() {
    for (enabled, expected) in [(true, "-b3[0, 1]"), (false, "")] {
        let mut rig = Rig::new(queues(), &[8]);
        rig.submit(["b1", "b2", "b3"].map(|name| job(name, 2, 1)));
        let mut lowered = queues();
        lowered.partitions[0].preemption.quota_enabled = enabled;
        let queue = &mut lowered.partitions[0].queues[0].queues[1];
        (queue.max, queue.properties.quota_preemption_delay) = (gpus(5), Some(seconds(60)));
        rig.scheduler.handle_config(rig.now, lowered);
        assert_eq!([rig.sleep(59), rig.sleep(1)], ["", expected]);
    }
}
