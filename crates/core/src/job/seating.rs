//! Chooses the nodes of an epoch, and their ranks.

use super::Context;
use super::gang::{Formation, Gang, Member, Seat};
use crate::health::{State, Subject};
use crate::node::{NodeId, NodeStage};
use crate::spec::{CLAIMS_PER_ROLE, Nodes};

/// How gladly a node is used, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    /// It has a seat, and no reason to give it up.
    Incumbent,
    Fresh,
    Doubted,
    /// Only to reach the minimum.
    LastResort,
}

fn bad_devices(member: &Member, cx: &Context<'_>) -> Vec<String> {
    let bad = |device: &&String| {
        member.bad_devices.contains(*device)
            || cx.ledger.bad_devices(member.name()).any(|bad| bad == *device)
    };
    member.status.profile.devices.iter().filter(bad).cloned().collect()
}

pub(super) fn devices_changed(member: &Member, cx: &Context<'_>) -> bool {
    member.seat.as_ref().is_some_and(|seat| seat.bad_devices != bad_devices(member, cx))
}

/// Why a node cannot be used, if it cannot.
pub(super) fn objection(member: &Member, cx: &Context<'_>) -> Option<String> {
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

fn tier(member: &Member, cx: &Context<'_>) -> Tier {
    let health = cx.ledger.get(&Subject::node(member.name()));
    // Before the first epoch, the user's choice of node rank counts as a seat.
    let incumbent = member.seat.is_some()
        || (member.status.profile.claim.is_some()
            && member.status.incarnation <= 1
            && member.status.job.is_empty());
    match health.map(|health| (health.state(cx.now), health.sick)) {
        Some((State::Held, _)) => Tier::LastResort,
        Some((_, true)) => Tier::Doubted,
        _ if incumbent => Tier::Incumbent,
        Some((State::Suspect, _)) => Tier::Doubted,
        _ => Tier::Fresh,
    }
}

/// The usable nodes that `judge` gives a tier, best first. Seated nodes count even while they run.
fn ranked<'a>(
    gang: &'a Gang,
    cx: &Context<'_>,
    judge: impl Fn(&Member, Tier) -> Option<Tier>,
) -> Vec<(Tier, &'a NodeId)> {
    let usable = gang.members.iter().filter(|(_, member)| {
        let busy = member.seat.is_none() && member.status.stage == NodeStage::Checking;
        member.whole && !busy && objection(member, cx).is_none()
    });
    let mut ranked: Vec<_> = usable
        .filter_map(|(id, m)| {
            let claim = m.status.profile.claim.unwrap_or(u32::MAX);
            Some((judge(m, tier(m, cx))?, m.seat.is_none(), claim, m.joined_at, id))
        })
        .collect();
    ranked.sort_unstable();
    ranked.into_iter().map(|(tier, .., id)| (tier, id)).collect()
}

fn best(ranked: Vec<(Tier, &NodeId)>, min: u32, max: u32) -> Vec<NodeId> {
    let willing = ranked.iter().filter(|(tier, _)| *tier < Tier::LastResort).count();
    let count = willing.clamp(min as usize, max as usize);
    ranked.into_iter().take(count).map(|(_, id)| id.clone()).collect()
}

/// No nodes at all, unless these fill every role.
fn if_complete(gang: &Gang, nodes: &Nodes, mut cast: Vec<NodeId>) -> Vec<NodeId> {
    let mut lacking = nodes.roles.clone();
    for claim in cast.iter().filter_map(|id| gang.members[id].status.profile.claim) {
        if let Some(count) = lacking.get_mut((claim / CLAIMS_PER_ROLE) as usize) {
            *count = count.saturating_sub(1);
        }
    }
    cast.truncate(if lacking.iter().any(|&count| count > 0) { 0 } else { cast.len() });
    cast
}

/// The nodes that would be seated now, which may be fewer than the minimum.
pub(super) fn choose(gang: &Gang, nodes: &Nodes, cx: &Context<'_>) -> Vec<NodeId> {
    // No node of one role can stand in for another.
    let min = if nodes.roles.is_empty() { nodes.min } else { nodes.max };
    if_complete(gang, nodes, best(ranked(gang, cx, |_, tier| Some(tier)), min, nodes.max))
}

/// The same for a gang whose ranks live on, without the seated nodes that are `out`. It does not
/// grow, and sick nodes stay, since both can be seen to later with no hurry.
pub(super) fn recast(
    gang: &Gang,
    nodes: &Nodes,
    cx: &Context<'_>,
    out: impl Fn(&Member) -> bool,
) -> Vec<NodeId> {
    let judge = |member: &Member, tier| match (&member.seat, tier) {
        (Some(_), _) if out(member) => None,
        (Some(_), Tier::Doubted) => Some(Tier::Incumbent),
        _ => Some(tier),
    };
    let size = gang.formation.nodes;
    if_complete(gang, nodes, best(ranked(gang, cx, judge), nodes.min.min(size), size))
}

/// The nodes that could start understudies. One that has tried in this epoch is left out.
fn understudies(gang: &Gang, cx: &Context<'_>, worst: Tier) -> Vec<NodeId> {
    let judge = |member: &Member, tier| {
        let idle = member.status.stage == NodeStage::Idle && member.status.epoch < gang.epoch;
        Some(tier).filter(|_| member.seat.is_none() && idle && tier <= worst)
    };
    best(ranked(gang, cx, judge), 0, u32::MAX)
}

pub(super) fn spares(gang: &Gang, cx: &Context<'_>) -> Vec<NodeId> {
    understudies(gang, cx, Tier::Doubted)
}

pub(super) fn fresh_spares(gang: &Gang, cx: &Context<'_>) -> Vec<NodeId> {
    understudies(gang, cx, Tier::Fresh)
}

/// Begins the next epoch. Survivors keep their node ranks, unless the gang has shrunk below them.
pub(super) fn seat(gang: &mut Gang, nodes: &Nodes, chosen: &[NodeId], cx: &Context<'_>) {
    let mut order: Vec<Option<&NodeId>> = vec![None; chosen.len()];
    let mut waiting: Vec<&NodeId> = chosen.iter().collect();
    let wishes: [fn(&Member) -> Option<u32>; 2] =
        [|m| m.seat.as_ref().map(|seat| seat.node_rank), |m| m.status.profile.claim];
    if !nodes.roles.is_empty() {
        waiting.sort_by_key(|&id| gang.members[id].status.profile.claim);
    }
    for wish in wishes.into_iter().filter(|_| nodes.roles.is_empty()) {
        waiting.retain(|&id| {
            let free = wish(&gang.members[id])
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

    (gang.epoch.0, gang.launches) = (gang.epoch.0 + 1, gang.launches + 1);
    (gang.directions, gang.released) = (0, false);
    gang.departed.clear();
    gang.members.values_mut().for_each(|member| member.seat = None);
    let mut seen_from_afar = gang
        .members
        .values()
        .map(|m| &m.status.profile.controller_address)
        .filter(|address| !address.is_empty());
    let home_address = seen_from_afar.next().cloned().unwrap_or_default();
    let mut formation = Formation { home_address, ..Formation::default() };
    for id in order.into_iter().flatten() {
        let Some(member) = gang.members.get_mut(id) else { continue };
        if formation.nodes == 0 {
            (formation.store_host, formation.store_port) =
                (address(member, &formation), member.status.store_port);
        }
        member.seat = Some(Seat {
            node_rank: formation.nodes,
            first_rank: formation.world_size,
            bad_devices: bad_devices(member, cx),
        });
        formation.nodes += 1;
        formation.world_size += member.status.profile.ranks;
    }
    gang.formation = formation;
}

pub(super) fn address(member: &Member, formation: &Formation) -> String {
    Some(&member.status.profile.address)
        .filter(|own| !own.is_empty())
        .unwrap_or(&formation.home_address)
        .clone()
}
