//! Names the rank that a stalled gang is waiting for.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Finding, left_early, raised_first, stack};
use crate::diagnosis::watchdog::Stall;
use crate::model::node::RankStatus;
use crate::model::record::{Class, Kind};
use crate::model::signature::Signature;
use crate::model::time::Span;

pub fn diagnose_hang(ranks: &[RankStatus], stall: &Stall, signatures: &[Signature]) -> Finding {
    let quiet = Span(stall.quiet);
    let evidence = if stall.starting {
        format!("no first progress {quiet} after it started")
    } else {
        format!("no progress for {quiet}")
    };
    let live: Vec<&RankStatus> = ranks.iter().filter(|r| r.exit.is_none()).collect();
    let suspects: Vec<&RankStatus> =
        live.iter().copied().filter(|r| stall.ranks.contains(&r.rank)).collect();
    let waiting = suspects.iter().all(|r| stack::waits_for_peers(&r.stack));

    let finding = if let Some(frozen) = live.iter().find(|r| r.frozen_for.is_some()) {
        stuck(frozen, format!("frozen by a stop signal; {evidence}"))
    } else if let Some(raised) = raised_first(ranks, signatures).filter(|f| f.ago <= stall.quiet) {
        Finding {
            kind: Kind::Hang,
            evidence: format!("did not exit after {}", raised.evidence),
            ..raised
        }
    } else if let Some(left) = left_early(ranks).filter(|_| waiting) {
        Finding { kind: Kind::Hang, ..left }
    } else if let [only] = suspects[..] {
        stuck(only, evidence)
    } else if let Some(rank) = odd_one_out(&suspects) {
        stuck(rank, evidence)
    } else {
        Finding {
            detail: suspects.iter().find_map(|r| stack::display(&r.stack)),
            ..Finding::new(
                Kind::Hang,
                Class::Transient,
                format!("{evidence} on any rank"),
                stall.quiet,
            )
        }
    };
    Finding { ago: stall.quiet, ..finding }.with_victims(ranks, &[])
}

pub(super) fn stuck(rank: &RankStatus, evidence: String) -> Finding {
    let ago = rank.progress.beat_ago.unwrap_or_default();
    Finding {
        rank: Some(rank.rank),
        detail: stack::display(&rank.stack),
        ..Finding::new(Kind::Hang, Class::Transient, evidence, ago)
    }
}

/// A rank that went quiet this much earlier than every other did not stop along with them.
const EARLIER_BY: Duration = Duration::from_millis(250);

/// Returns the most suspicious of `ranks`, by one test after another, or `None` if all look alike.
pub(super) fn odd_one_out<'a>(ranks: &[&'a RankStatus]) -> Option<&'a RankStatus> {
    let mut crowd: BTreeMap<Option<&str>, u64> = BTreeMap::new();
    for rank in ranks {
        *crowd.entry(stack::place(&rank.stack)).or_default() += 1;
    }
    let quiet = |r: &RankStatus| r.progress.beat_ago.or(r.progress.output_ago);
    let quiet_max = ranks.iter().filter_map(|r| quiet(r)).max().unwrap_or_default();
    // Where only some ranks report, the silence of the others means nothing.
    let all_report = ranks.iter().all(|r| quiet(r).is_some());
    let suspicion = |r: &RankStatus| {
        (
            r.frozen_for.is_none(),
            stack::waits_for_peers(&r.stack),
            r.progress.steps,
            crowd[&stack::place(&r.stack)],
            all_report && quiet(r).is_some_and(|own| own + EARLIER_BY <= quiet_max),
        )
    };
    let likeliest = ranks.iter().copied().min_by_key(|r| suspicion(r))?;
    ranks.iter().any(|r| suspicion(r) != suspicion(likeliest)).then_some(likeliest)
}
