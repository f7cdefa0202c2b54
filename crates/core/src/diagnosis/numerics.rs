//! Names the rank on which a loss or a gradient first stopped being finite.

use super::{Finding, stack};
use crate::model::node::RankStatus;
use crate::model::record::{Class, Kind};

/// Whether an error's text speaks of values that are not finite.
pub(super) fn is_mentioned(text: &str) -> bool {
    const WORDS: [&str; 7] = ["nan", "nans", "inf", "infs", "infinite", "finite", "nonfinite"];
    let mut words = text.split(|letter: char| !letter.is_ascii_alphanumeric());
    words.any(|word| WORDS.iter().any(|known| word.eq_ignore_ascii_case(known)))
}

/// Traces the error of the rank that `noticed` such values back to their origin. Once gradients have been
/// reduced all ranks have them, so the one that raises is rarely the one on which they began.
pub(super) fn trace(noticed: Finding, ranks: &[RankStatus]) -> Finding {
    let since = |rank: &RankStatus| rank.inspection.as_ref()?.non_finite_since;
    let sees_loss = |rank: &RankStatus| rank.inspection.as_ref().is_some_and(|own| own.sees_loss);
    let Some(step) = ranks.iter().filter_map(since).min() else { return noticed };
    let first: Vec<&RankStatus> = ranks.iter().filter(|rank| since(rank) == Some(step)).collect();
    let raiser = noticed.rank.map(|rank| format!("rank {rank}")).unwrap_or_default();
    let (rank, evidence) = match first[..] {
        [only] if ranks.iter().all(sees_loss) => (
            Some(only.rank),
            format!("its loss or gradients were the first to be non-finite, at step {step}"),
        ),
        _ => (
            None,
            format!(
                "the loss or gradients are non-finite since step {step}, and nothing shows on which rank that began"
            ),
        ),
    };
    let hint = "look at the data and the loss of that step; if it follows one node rather than the data, suspect its GPU";
    Finding {
        kind: Kind::Numerics,
        class: Class::User,
        rank,
        evidence: format!("{evidence}; then {raiser} failed with: {}", noticed.evidence),
        detail: noticed.detail.clone().or_else(|| stack::display(&first[0].stack)),
        hint: Some(hint.into()),
        ..noticed
    }
}
