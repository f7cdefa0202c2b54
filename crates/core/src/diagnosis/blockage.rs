//! Puts into words what the collectives show.

use std::time::Duration;

use super::collectives::{Blockage, Conflict, Side};
use super::{ErrorKind, Finding, stack};
use crate::model::inspection::Call;
use crate::model::node::RankStatus;
use crate::model::record::{Class, Kind};
use crate::text::clipped;
use crate::wording::ranks;

/// The most calls that are shown of a conflict.
const SIDES_MAX: usize = 8;
pub(super) const CONFLICT_HINT: &str = "have all ranks of a group make the same collectives, in the same order and with the same sizes";

const PEERS_HINT: &str =
    "have one rank of each pair send while the other receives, or use batch_isend_irecv";

/// Such as `all_reduce of 8 float at train.py:12`.
fn call(call: &Call) -> String {
    let size = if call.size.is_empty() { String::new() } else { format!(" of {}", call.size) };
    let direction = if call.operation == "send" { "to" } else { "from" };
    let peer = call.peer.map(|peer| format!(" {direction} rank {peer}")).unwrap_or_default();
    let file = call.line.rsplit('/').next().filter(|file| !file.is_empty());
    let line = file.map(|file| format!(" at {file}")).unwrap_or_default();
    clipped(&format!("{}{size}{peer}{line}", call.operation), 200)
}

/// The call, with its group if that matters.
fn side(side: &Side<'_>, shows_group: bool) -> String {
    if !shows_group || side.call.peer.is_some() {
        return call(side.call);
    }
    let members: Vec<u32> = side.group.ranks(1 << 20).collect();
    let name = side.group.name.rsplit(':').next().unwrap_or_default();
    format!("{} in group {} ({})", call(side.call), clipped(name, 12), ranks(&members))
}

pub(super) fn conflict(conflict: &Conflict<'_>, kind: Kind, ago: Duration) -> Finding {
    let Conflict { sides, has_culprit, is_cycle } = conflict;
    let whole = |own: &Side<'_>| format!("{} called {}", ranks(&own.ranks), side(own, *is_cycle));
    let second = sides.get(1).map(whole).unwrap_or_default();
    let evidence = match has_culprit {
        true => format!("called {}, where {second}", side(&sides[0], *is_cycle)),
        false if *is_cycle => {
            format!("the ranks wait for each other: {}, and {second}", whole(&sides[0]))
        }
        false => format!("the ranks' collectives differ: {}, and {second}", whole(&sides[0])),
    };
    let line =
        |own: &Side<'_>| format!("{}\n  {}", whole(own), own.call.line).trim_end().to_owned();
    Finding {
        rank: sides[0].ranks.first().copied().filter(|_| *has_culprit),
        detail: Some(sides.iter().take(SIDES_MAX).map(line).collect::<Vec<_>>().join("\n")),
        hint: Some(
            if sides.iter().all(|own| own.call.peer.is_some()) {
                PEERS_HINT
            } else {
                CONFLICT_HINT
            }
            .into(),
        ),
        specific: true,
        error: Some(ErrorKind::Mismatch),
        ..Finding::new(kind, Class::User, evidence, ago)
    }
}

/// Explains a rank that gloo has aborted for a call that differed from that of the `others`.
pub(super) fn odd_crash(crash: Finding, all: &[RankStatus], others: &Side<'_>) -> Finding {
    let own = all.iter().find(|rank| Some(rank.rank) == crash.rank);
    let line = own.and_then(|rank| stack::own_line(&rank.stack));
    let line = line.map(|line| format!(" at {line}")).unwrap_or_default();
    let theirs = format!("{} called {}", ranks(&others.ranks), call(others.call));
    Finding {
        kind: Kind::Exit,
        evidence: format!("called a smaller collective{line}, where {theirs}"),
        ..crash
    }
}

/// Explains the only rank whose call is on record, when gloo has aborted the others for getting too much.
pub(super) fn odd_survivor(crash: Finding, own: &Side<'_>, aborted: &[u32]) -> Finding {
    let is_alone = own.group.ranks(1 << 20).all(|r| own.ranks == [r] || aborted.contains(&r));
    let rank = own.ranks.first().copied().filter(|rank| is_alone && !aborted.contains(rank));
    let Some(rank) = rank else { return Finding { rank: None, ..crash } };
    let evidence =
        format!("called {}, which is more than {} expected", call(own.call), ranks(aborted));
    Finding { kind: Kind::Exit, rank: Some(rank), evidence, exit_code: None, ..crash }
}

/// Says who waits for whom, as in `ranks 0-2 wait for rank 3, which is idle at data.py:4`.
pub fn describe(blockage: &Blockage<'_>, all: &[RankStatus]) -> String {
    let wait = |waiters: &[u32]| {
        format!("{} wait{}", ranks(waiters), if waiters.len() == 1 { "s" } else { "" })
    };
    match blockage {
        Blockage::Conflict(found) => {
            let found = Conflict { has_culprit: false, sides: found.sides.clone(), ..*found };
            conflict(&found, Kind::Hang, Duration::ZERO).evidence
        }
        Blockage::Laggards { ranks: laggards, waiters, call: held_up } => {
            let only = all.iter().find(|rank| laggards[..] == [rank.rank]);
            let state = only.map(|rank| format!(", which {}", activity(rank))).unwrap_or_default();
            format!(
                "{} for {}{state} ({} is held up)",
                wait(waiters),
                ranks(laggards),
                call(held_up)
            )
        }
        Blockage::Transfer(own) => format!(
            "{} in {}, which every rank has joined, so nothing tells them apart",
            wait(&own.ranks),
            call(own.call)
        ),
    }
}

fn activity(rank: &RankStatus) -> String {
    let place = stack::own_line(&rank.stack).map(|line| format!(" at {line}")).unwrap_or_default();
    match rank {
        _ if rank.exit.is_some() => "has exited".into(),
        _ if rank.frozen_for.is_some() => "is frozen by a stop signal".into(),
        _ if is_working(rank) => format!("is working{place}"),
        _ => format!("is idle{place}"),
    }
}

/// Whether a rank has just used the CPU, moved data or printed, and is not merely spinning in a wait for its GPU.
pub fn is_working(rank: &RankStatus) -> bool {
    /// Work is sampled once a second.
    const RECENT: Duration = Duration::from_millis(1500);
    let spins = rank.inspection.as_ref().is_some_and(|own| own.is_still && own.is_synchronizing);
    let has_printed = rank.progress.output_ago.is_some_and(|ago| ago < RECENT);
    rank.frozen_for.is_none() && (has_printed || (rank.progress.work_ago < RECENT && !spins))
}
