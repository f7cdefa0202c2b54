//! Chooses the nodes of a generation, and their ranks.

use super::{Assignment, Formation, Member, WorkerGroup};
use crate::WorkContext;
use crate::health::{State, Subject};
use crate::model::node::{NodeId, NodeStage};
use crate::model::spec::{CLAIMS_PER_ROLE, Nodes};

/// How much a node is preferred for the next generation, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Preference {
    /// The node has an assignment, and no reason to give it up.
    Incumbent,
    Fresh,
    Doubted,
    /// The node is used only to reach the minimum.
    LastResort,
}

pub fn bad_devices(member: &Member, cx: &WorkContext<'_>) -> Vec<String> {
    let bad = |device: &&String| {
        member.bad_devices.contains(*device)
            || cx.ledger.bad_devices(member.name()).any(|bad| bad == *device)
    };
    member.status.profile.devices.iter().filter(bad).cloned().collect()
}

pub fn devices_changed(member: &Member, cx: &WorkContext<'_>) -> bool {
    member
        .assignment
        .as_ref()
        .is_some_and(|assignment| assignment.bad_devices != bad_devices(member, cx))
}

/// Why a node cannot be used, if it cannot.
pub fn objection(member: &Member, cx: &WorkContext<'_>) -> Option<String> {
    let (status, name) = (&member.status, member.name());
    let health = cx
        .ledger
        .get(&Subject::node(name))
        .filter(|health| health.state(cx.now) == State::Quarantined);
    let bad = bad_devices(member, cx);
    if status.interrupt.is_some() {
        Some(format!("{name} is leaving"))
    } else if !status.unreaped.is_empty() {
        // What cannot be killed still holds its devices, so nothing may start beside it.
        let pids: Vec<String> = status.unreaped.iter().map(u32::to_string).collect();
        Some(format!("on {name}, pid {} outlived SIGKILL", pids.join(", ")))
    } else if let Some(fault) = &member.unfit {
        Some(format!("{name} is unfit: {}", fault.evidence))
    } else if member.is_avoided {
        Some(format!("{name} has had a fault of its hardware; see `remuster nodes`"))
    } else if let Some(health) = health {
        Some(format!(
            "{name} is quarantined ({}); see `remuster nodes`",
            health.reason.as_deref().unwrap_or_default()
        ))
    } else if !bad.is_empty()
        && status.profile.devices.len() - bad.len() < status.profile.ranks as usize
    {
        Some(format!("{name} has too few GPUs without {}; see `remuster nodes`", bad.join(", ")))
    } else {
        None
    }
}

fn preference(member: &Member, cx: &WorkContext<'_>) -> Preference {
    let health = cx.ledger.get(&Subject::node(member.name()));
    // Before the first generation, the user's choice of node rank counts as an assignment.
    let incumbent = member.assignment.is_some()
        || (member.status.profile.claim.is_some()
            && member.status.incarnation <= 1
            && member.status.job.is_empty());
    match health.map(|health| (health.state(cx.now), health.sick)) {
        Some((State::Held, _)) => Preference::LastResort,
        Some((_, true)) => Preference::Doubted,
        _ if incumbent => Preference::Incumbent,
        Some((State::Suspect, _)) => Preference::Doubted,
        _ => Preference::Fresh,
    }
}

/// The usable nodes that `judge` gives a tier, best first. Assigned nodes count even while they run.
fn ranked<'a>(
    group: &'a WorkerGroup,
    cx: &WorkContext<'_>,
    judge: impl Fn(&Member, Preference) -> Option<Preference>,
) -> Vec<(Preference, &'a NodeId)> {
    let wrappers = group.wrappers(cx.now);
    let usable = group.members.iter().filter(|(_, member)| {
        let is_checking = member.status.stage == NodeStage::Checking;
        let busy =
            (member.assignment.is_none() && is_checking) || wrappers.pending(member).is_some();
        member.has_reported && !busy && objection(member, cx).is_none()
    });
    let mut ranked: Vec<_> = usable
        .filter_map(|(id, m)| {
            let claim = m.status.profile.claim.unwrap_or(u32::MAX);
            Some((judge(m, preference(m, cx))?, m.assignment.is_none(), claim, m.joined_at, id))
        })
        .collect();
    ranked.sort_unstable();
    ranked.into_iter().map(|(preference, .., id)| (preference, id)).collect()
}

fn best(ranked: Vec<(Preference, &NodeId)>, min: u32, max: u32) -> Vec<NodeId> {
    let willing =
        ranked.iter().filter(|(preference, _)| *preference < Preference::LastResort).count();
    let count = willing.clamp(min as usize, max as usize);
    ranked.into_iter().take(count).map(|(_, id)| id.clone()).collect()
}

/// Returns `chosen` if it fills every role, and no nodes otherwise.
fn if_complete(group: &WorkerGroup, nodes: &Nodes, mut chosen: Vec<NodeId>) -> Vec<NodeId> {
    let mut lacking = nodes.roles.clone();
    for claim in chosen.iter().filter_map(|id| group.members[id].status.profile.claim) {
        if let Some(count) = lacking.get_mut((claim / CLAIMS_PER_ROLE) as usize) {
            *count = count.saturating_sub(1);
        }
    }
    chosen.truncate(if lacking.iter().any(|&count| count > 0) { 0 } else { chosen.len() });
    chosen
}

/// The nodes that would get ranks now, which may be fewer than the minimum.
pub fn choose(group: &WorkerGroup, nodes: &Nodes, cx: &WorkContext<'_>) -> Vec<NodeId> {
    // No node of one role can stand in for another.
    let min = if nodes.roles.is_empty() { nodes.min } else { nodes.max };
    if_complete(
        group,
        nodes,
        best(ranked(group, cx, |_, preference| Some(preference)), min, nodes.max),
    )
}

/// Chooses the nodes for a gang whose ranks live on, without the assigned nodes that are `out`. The gang does
/// not grow, and sick nodes stay, since both can be dealt with later.
pub fn choose_again(
    group: &WorkerGroup,
    nodes: &Nodes,
    cx: &WorkContext<'_>,
    out: impl Fn(&Member) -> bool,
) -> Vec<NodeId> {
    let judge = |member: &Member, preference| match (&member.assignment, preference) {
        (Some(_), _) if out(member) => None,
        (Some(_), Preference::Doubted) => Some(Preference::Incumbent),
        _ => Some(preference),
    };
    let size = group.formation.nodes;
    if_complete(group, nodes, best(ranked(group, cx, judge), nodes.min.min(size), size))
}

/// The nodes that could start standbys. One that has tried in this generation is left out.
fn standbys(group: &WorkerGroup, cx: &WorkContext<'_>, worst: Preference) -> Vec<NodeId> {
    let judge = |member: &Member, preference| {
        let idle =
            member.status.stage == NodeStage::Idle && member.status.generation < group.generation;
        Some(preference).filter(|_| member.assignment.is_none() && idle && preference <= worst)
    };
    best(ranked(group, cx, judge), 0, u32::MAX)
}

pub fn spares(group: &WorkerGroup, cx: &WorkContext<'_>) -> Vec<NodeId> {
    standbys(group, cx, Preference::Doubted)
}

pub fn fresh_spares(group: &WorkerGroup, cx: &WorkContext<'_>) -> Vec<NodeId> {
    standbys(group, cx, Preference::Fresh)
}

/// Begins the next generation. Survivors keep their node ranks, unless the gang has shrunk below them.
pub fn assign(group: &mut WorkerGroup, nodes: &Nodes, chosen: &[NodeId], cx: &WorkContext<'_>) {
    let mut order: Vec<Option<&NodeId>> = vec![None; chosen.len()];
    let mut waiting: Vec<&NodeId> = chosen.iter().collect();
    let wishes: [fn(&Member) -> Option<u32>; 2] = [
        |m| m.assignment.as_ref().map(|assignment| assignment.node_rank),
        |m| m.status.profile.claim,
    ];
    if !nodes.roles.is_empty() {
        waiting.sort_by_key(|&id| group.members[id].status.profile.claim);
    }
    for wish in wishes.into_iter().filter(|_| nodes.roles.is_empty()) {
        waiting.retain(|&id| {
            let free = wish(&group.members[id])
                .and_then(|rank| order.get_mut(rank as usize))
                .filter(|place| place.is_none());
            free.map(|place| *place = Some(id)).is_none()
        });
    }
    order
        .iter_mut()
        .filter(|place| place.is_none())
        .zip(waiting)
        .for_each(|(place, id)| *place = Some(id));

    group.begin_generation();
    let mut seen_from_afar = group
        .members
        .values()
        .map(|m| &m.status.profile.controller_address)
        .filter(|address| !address.is_empty());
    let home_address = seen_from_afar.next().cloned().unwrap_or_default();
    let mut formation =
        Formation { attempt: group.formation.attempt, home_address, ..Formation::default() };
    for id in order.into_iter().flatten() {
        let Some(member) = group.members.get_mut(id) else { continue };
        if formation.nodes == 0 {
            (formation.store_host, formation.store_port) =
                (address(member, &formation), member.status.store_port);
        }
        member.assignment = Some(Assignment {
            node_rank: formation.nodes,
            first_rank: formation.world_size,
            bad_devices: bad_devices(member, cx),
        });
        formation.nodes += 1;
        formation.world_size += member.status.profile.ranks;
    }
    group.formation = formation;
}

/// An assigned node that stays, if some other is about to leave. Ranks send their records there.
pub fn fallback_keeper(group: &WorkerGroup, cx: &WorkContext<'_>) -> Option<NodeId> {
    let stays = |(_, member): &(&NodeId, &Member)| objection(member, cx).is_none();
    let is_any_leaving = !group.assigned().all(|assigned| stays(&assigned));
    group.assigned().find(stays).filter(|_| is_any_leaving).map(|(id, _)| id.clone())
}

pub fn address(member: &Member, formation: &Formation) -> String {
    Some(&member.status.profile.address)
        .filter(|own| !own.is_empty())
        .unwrap_or(&formation.home_address)
        .clone()
}
