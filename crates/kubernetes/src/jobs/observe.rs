//! Reads a pod's state as the engine knows pods: by phase, failure and cause of departure.

use std::time::Duration;

use remuster_core::model::node::End;
use remuster_core::model::pod::{Cause, Departure, Failure, PodPhase, PodStatus};
use remuster_core::{Signal, Time};

use crate::objects::{ContainerStatus, KubernetesPhase, Stopped, condition};
use crate::pod_builder::KUBE_SCHEDULER;
use crate::world::Pod;

/// Why a container waits when nothing is wrong.
const ON_ITS_WAY: [&str; 2] = ["ContainerCreating", "PodInitializing"];
/// A kubelet's times have whole seconds and another clock, so they are used only if older than this.
const RECENT: Duration = Duration::from_secs(3);

fn containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.state.init_container_statuses.iter().chain(&pod.state.container_statuses)
}

fn ends(pod: &Pod) -> impl Iterator<Item = &Stopped> {
    containers(pod).filter_map(|container| container.state.terminated.as_ref())
}

/// The pod's status as the engine sees it. The caller sets `sequence`.
pub fn status(now: Time, pod: &Pod, node_is_ready: bool) -> PodStatus {
    let departure = departure(pod, node_is_ready);
    let phase = match pod.state.phase {
        _ if departure.is_some() && pod.is_over() => PodPhase::Gone,
        KubernetesPhase::Succeeded => PodPhase::Succeeded,
        KubernetesPhase::Failed => PodPhase::Failed,
        KubernetesPhase::Running => PodPhase::Running,
        KubernetesPhase::Pending => PodPhase::Pending,
    };
    let ended_at = ends(pod).filter_map(|end| end.finished_at).max();
    let is_ready =
        condition(&pod.state.conditions, "Ready").is_some_and(|ready| ready.status == "True");
    PodStatus {
        at: ended_at.filter(|&at| pod.has_ended() && now - at > RECENT).unwrap_or(now),
        phase,
        ready: is_ready && phase == PodPhase::Running,
        restarts: containers(pod).map(|container| container.restart_count).sum(),
        failures: failures(pod),
        node: pod.is_bound().then(|| pod.node.clone()),
        waiting: waiting(pod).filter(|_| !phase.is_over()),
        departure,
        devices: pod.devices(),
        ..PodStatus::default()
    }
}

/// Whether a container runs and none is stuck. An init container that runs may take as long as it likes.
pub fn is_working(pod: &Pod) -> bool {
    let mut waits = containers(pod).filter_map(|container| container.state.waiting.as_ref());
    containers(pod).any(|container| container.state.running.is_some())
        && waits.all(|wait| ON_ITS_WAY.contains(&&*wait.reason))
}

fn waiting(pod: &Pod) -> Option<String> {
    if !pod.is_bound() {
        let verdict = condition(&pod.state.conditions, "PodScheduled")
            .filter(|_| pod.scheduler == KUBE_SCHEDULER);
        return verdict.map(|verdict| format!("kube-scheduler says: {}", verdict.message));
    }
    let mut waits = containers(pod).filter_map(|container| container.state.waiting.as_ref());
    waits
        .find(|wait| !ON_ITS_WAY.contains(&&*wait.reason))
        .map(|wait| format!("{}: {}", wait.reason, wait.message))
}

fn departure(pod: &Pod, node_is_ready: bool) -> Option<Departure> {
    let (state, node) = (&pod.state, &pod.node);
    let grace = Duration::from_secs(pod.meta.deletion_grace_period_seconds.unwrap_or(0));
    let ended_first = |deadline: Time| {
        pod.has_ended()
            && ends(pod)
                .filter_map(|end| end.finished_at)
                .max()
                .is_some_and(|at| at < deadline - grace)
    };
    let deleted = pod.meta.deletion_timestamp.is_some_and(|deadline| !ended_first(deadline));
    let failed = state.phase == KubernetesPhase::Failed;
    let disruption =
        condition(&state.conditions, "DisruptionTarget").filter(|own| own.status == "True");
    let (cause, evidence) = match disruption.map(|own| (&*own.reason, &own.message)) {
        // When a node shuts down, a pod that exits 0 on SIGTERM counts as succeeded.
        Some(("TerminationByKubelet", why)) => {
            (Cause::Lost, format!("was stopped by {node}: {why}"))
        }
        _ if !(deleted || failed) => return None,
        _ if state.message.starts_with("Pod was rejected") => {
            (Cause::Refused, format!("on {node}: {}", state.message))
        }
        _ if deleted && pod.is_bound() && !node_is_ready => {
            (Cause::Lost, format!("was lost with {node}"))
        }
        Some((_, why)) if deleted => (Cause::Evicted, format!("was evicted: {why}")),
        _ if deleted => (Cause::Evicted, "was deleted".into()),
        _ if state.reason.is_empty() && ends(pod).any(|end| end.reason.ends_with("Unknown")) => {
            (Cause::Lost, format!("was lost when {node} started again"))
        }
        _ => return None,
    };
    Some(Departure { cause, evidence })
}

fn failures(pod: &Pod) -> Vec<Failure> {
    let failed = |all: &[ContainerStatus]| -> Vec<(String, Stopped)> {
        let last = |own: &ContainerStatus| {
            own.state.terminated.clone().or(own.last_state.terminated.clone())
        };
        let ends = all.iter().filter_map(|own| Some((own.name.clone(), last(own)?)));
        ends.filter(|(_, end)| end.exit_code != 0).collect()
    };
    // Sidecars are killed when the main containers end, so init containers count only until those have started.
    let mut mains = pod.state.container_statuses.iter();
    let begun = mains.any(|own| own.state.waiting.is_none() || own.restart_count > 0);
    let mut ends = failed(if begun {
        &pod.state.container_statuses
    } else {
        &pod.state.init_container_statuses
    });
    ends.sort_by_key(|(_, end)| end.finished_at);
    let whole = Some(format!("{}: {}", pod.state.reason, pod.state.message))
        .filter(|_| !pod.state.reason.is_empty());
    if ends.is_empty() && pod.state.phase == KubernetesPhase::Failed {
        ends.push((String::new(), Stopped { exit_code: 1, ..Stopped::default() }));
    }
    let failure = |(name, end): (String, Stopped)| Failure {
        end: match end.exit_code {
            code @ 129..=192 => End::Signal(Signal(code - 128)),
            code => End::Code(code),
        },
        reason: whole.clone().or_else(|| unstarted(&name, &end, begun)),
        oom: (end.reason == "OOMKilled")
            .then(|| format!("the kubelet reports {name} as OOMKilled")),
        stderr: end.message,
        stdout: String::new(),
    };
    ends.into_iter().map(failure).collect()
}

fn unstarted(name: &str, end: &Stopped, begun: bool) -> Option<String> {
    let last = end.message.lines().next_back().unwrap_or_default();
    let is_agent = last.contains("/.remuster/remuster");
    if is_agent && (last.contains("GLIBC_") || last.contains("no such file")) {
        Some(format!(
            "its image lacks a glibc that the agent can use ({last}); use another, or set `recovery: false`"
        ))
    } else if end.reason == "StartError" {
        Some(format!("could not start: {last}"))
    } else {
        (!begun).then(|| {
            format!("its init container {name} exited with code {}: {last}", end.exit_code)
        })
    }
}

#[test]
fn a_pod_is_told_from_its_state() {
    use serde_json::json;
    let ended = |code: i32, reason: &str| {
        let end = json!({"exitCode": code, "reason": reason, "finishedAt": "2026-01-01T00:00:10Z"});
        let phase = if code == 0 { "Succeeded" } else { "Failed" };
        json!({"phase": phase, "containerStatuses": [{"name": "main", "state": {"terminated": end}}]})
    };
    let deleted_at = |second: u32| json!({"deletionTimestamp": format!("2026-01-01T00:00:{}Z", second + 30), "deletionGracePeriodSeconds": 30});
    let pressure =
        json!([{"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}]);
    let (none, running) = (|| json!({}), || json!({"phase": "Running"}));
    use {Cause::*, PodPhase::*};
    let cases = [
        ("it failed", none(), ended(3, "Error"), true, Failed, None),
        ("it is being deleted", deleted_at(5), running(), true, Running, Some(Evicted)),
        ("it exits 0 on SIGTERM", deleted_at(5), ended(0, "Completed"), true, Gone, Some(Evicted)),
        ("it had succeeded before", deleted_at(20), ended(0, "Completed"), true, Succeeded, None),
        ("its node is dead", deleted_at(5), running(), false, Running, Some(Lost)),
        ("its node has rebooted", none(), ended(255, "Unknown"), true, Gone, Some(Lost)),
        (
            "pressure",
            none(),
            json!({"phase": "Failed", "conditions": pressure}),
            true,
            Gone,
            Some(Lost),
        ),
        (
            "it exits 0 at a shutdown",
            none(),
            json!({"phase": "Succeeded", "conditions": pressure}),
            true,
            Gone,
            Some(Lost),
        ),
        (
            "its own disk limit",
            none(),
            json!({"phase": "Failed", "reason": "Evicted"}),
            true,
            Failed,
            None,
        ),
        (
            "no capacity",
            none(),
            json!({"phase": "Failed", "message": "Pod was rejected: cpu"}),
            true,
            Gone,
            Some(Refused),
        ),
    ];
    for (name, metadata, state, node_is_ready, phase, cause) in cases {
        let object = json!({"metadata": metadata, "spec": {"nodeName": "n"}, "status": state});
        let pod = Pod::from(serde_json::from_value::<crate::objects::PodObject>(object).unwrap());
        let status = status(Time(0), &pod, node_is_ready);
        assert_eq!((status.phase, status.departure.map(|own| own.cause)), (phase, cause), "{name}");
        assert!(phase != Failed || !status.failures.is_empty(), "{name}");
    }
}
