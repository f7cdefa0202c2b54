//! Names the rank that a stalled gang is waiting for.

use std::collections::BTreeMap;
use std::time::Duration;

use super::collectives::{self, Blockage};
use super::{Finding, blockage, exit, left_early, raised_first, signatures, stack, traceback};
use crate::diagnosis::watchdog::Stall;
use crate::model::node::RankStatus;
use crate::model::record::{Class, Kind};
use crate::model::signature::Signature;
use crate::model::time::Span;

const LOCK_HINT: &str =
    "it waits for a lock file, which a process that was killed may have left; remove that file";

pub fn diagnose_hang(ranks: &[RankStatus], stall: &Stall, signatures: &[Signature]) -> Finding {
    let quiet = Span(stall.quiet);
    let evidence = if stall.starting {
        format!("no first progress {quiet} after it started")
    } else {
        format!("no progress for {quiet}")
    };
    let live: Vec<&RankStatus> = ranks.iter().filter(|r| r.exit.is_none()).collect();
    let is_late = |rank: &&RankStatus| stall.ranks.binary_search(&rank.rank).is_ok();
    let suspects: Vec<&RankStatus> = live.iter().copied().filter(is_late).collect();
    let waiting =
        suspects.iter().all(|r| stack::waits_for_peers(&r.stack) || collectives::is_blocked(r));
    let blockage = collectives::analyse(ranks, &[]);
    let unnamed = |evidence| Finding {
        detail: suspects.iter().find_map(|r| stack::display(&r.stack)),
        hint: suspects.iter().any(|r| stack::waits_for_lock(&r.stack)).then(|| LOCK_HINT.into()),
        ..Finding::new(Kind::Hang, Class::Transient, evidence, stall.quiet)
    };

    let finding = if let Some(frozen) = live.iter().find(|r| r.frozen_for.is_some()) {
        stuck(frozen, format!("frozen by a stop signal; {evidence}"))
    } else if let Some(raised) = raised_first(ranks, signatures)
        .filter(|f| f.ago <= stall.quiet && is_suspect(f, ranks, &blockage))
    {
        Finding {
            kind: Kind::Hang,
            evidence: format!("did not exit after {}", raised.evidence),
            ..raised
        }
    } else if let Some(unwinding) = unwinding(ranks, signatures, &blockage) {
        unwinding
    } else if let Some(left) = left_early(ranks).filter(|_| waiting) {
        Finding { kind: Kind::Hang, ..left }
    } else if let Some(Blockage::Conflict(conflict)) = &blockage {
        blockage::conflict(conflict, Kind::Hang, stall.quiet)
    } else if let Some(rank) = only_laggard(ranks, &blockage) {
        stuck(rank, evidence)
    } else if let Some(blockage) = &blockage {
        unnamed(format!("{evidence}: {}", blockage::describe(blockage, ranks)))
    } else if let [only] = suspects[..] {
        stuck(only, evidence)
    } else if let Some(rank) = odd_one_out(&suspects) {
        stuck(rank, evidence)
    } else {
        unnamed(format!("{evidence} on any rank"))
    };
    Finding { ago: stall.quiet, ..finding }.with_victims(ranks, &[])
}

pub(super) fn only_laggard<'a>(
    all: &'a [RankStatus],
    blockage: &Option<Blockage<'_>>,
) -> Option<&'a RankStatus> {
    let Some(Blockage::Laggards { ranks, .. }) = blockage else { return None };
    all.iter().find(|rank| ranks[..] == [rank.rank])
}

/// Whether the collectives leave room for a rank's error to be the cause. One that only waits has handled it.
pub(super) fn is_suspect(
    error: &Finding,
    all: &[RankStatus],
    blockage: &Option<Blockage<'_>>,
) -> bool {
    let own = all.binary_search_by_key(&error.rank, |rank| Some(rank.rank));
    let has_ended = own.is_ok_and(|at| stack::is_uncaught(&all[at].stack));
    let has_it = |ranks: &[u32]| error.rank.is_some_and(|rank| ranks.binary_search(&rank).is_ok());
    has_ended
        || match blockage {
            Some(Blockage::Laggards { ranks, .. }) => has_it(ranks),
            Some(Blockage::Conflict(own)) if own.has_culprit => has_it(&own.sides[0].ranks),
            Some(Blockage::Transfer(_)) => false,
            _ => true,
        }
}

/// Explains a rank whose exception is stuck on its way out, as in a `finally` that calls a barrier.
pub(super) fn unwinding(
    ranks: &[RankStatus],
    signatures: &[Signature],
    blockage: &Option<Blockage<'_>>,
) -> Option<Finding> {
    let is_conflict = matches!(blockage, Some(Blockage::Conflict(_)));
    let explain = |rank: &RankStatus| {
        let ago = rank.progress.beat_ago.unwrap_or_default();
        let error =
            exit::from_traceback(rank, &rank.inspection.as_ref()?.handling, ago, signatures)?;
        let detail = [error.detail.clone(), stack::display(&rank.stack)];
        (error.class != Class::Victim && (is_conflict || is_suspect(&error, ranks, blockage))).then(
            || Finding {
                kind: Kind::Hang,
                evidence: format!("is stuck while it handles {}", error.evidence),
                detail: Some(detail.into_iter().flatten().collect::<Vec<_>>().join("\n")),
                ..error
            },
        )
    };
    // If every rank handles an error, that is how the script is written.
    let found: Vec<Finding> =
        ranks.iter().filter(|r| r.exit.is_none()).filter_map(explain).collect();
    (found.len() < ranks.len().max(2)).then(|| found.into_iter().next())?
}

pub(super) fn stuck(rank: &RankStatus, evidence: String) -> Finding {
    let ago = rank.progress.beat_ago.unwrap_or_default();
    // A loader whose worker cannot hand a batch over waits for ever, and only the worker's output says why.
    let said = signatures::find(&[], &exit::recent(&rank.stderr)).and_then(|found| found.hint);
    // A worker fetches ahead, so its traceback may be older than the rank's last step.
    let said = said.filter(|_| rank.stderr.contains(traceback::HEADER));
    let (class, evidence) = match rank.inspection.as_ref().is_some_and(|own| own.is_leaving) {
        true => (Class::User, format!("exited with an error, but its process stayed; {evidence}")),
        false => (Class::Transient, evidence),
    };
    Finding {
        rank: Some(rank.rank),
        detail: stack::display(&rank.stack),
        hint: stack::waits_for_lock(&rank.stack).then(|| LOCK_HINT.into()).or(said),
        ..Finding::new(Kind::Hang, class, evidence, ago)
    }
}

/// A rank that went quiet this much earlier than every other did not stop along with them.
const EARLIER_BY: Duration = Duration::from_millis(250);

/// Returns the most suspicious of `ranks` by their stacks and steps, unless another looks the same. This is for
/// ranks whose collectives are not recorded.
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
    let alike = ranks.iter().filter(|r| suspicion(r) == suspicion(likeliest)).count();
    (alike == 1 && ranks.len() > 1).then_some(likeliest)
}
