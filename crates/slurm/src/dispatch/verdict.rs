//! What the end of an allocation means for its job. There is no I/O here.

use std::time::Duration;

use remuster_core::work::gang::Stranded;
use serde::{Deserialize, Serialize};

use crate::files::Ending;

/// Further allocations for a job whose nodes fail, as in Arvados.
const RETRIES_MAX: u32 = 3;
/// A job that has never begun costs little, but something other than chance keeps it from that.
const UNBEGUN_MAX: u32 = 10;
const FRUITLESS_MAX: u32 = 3;
const PAUSE_FIRST: Duration = Duration::from_secs(1);
const PAUSE_MAX: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// The job's records have its result.
    Over,
    TimeLimit,
    Preempted,
    Cancelled,
    Unbegun,
    Stranded,
    HostLost,
    /// Its script gave up before it ran the job, or crashed.
    Broken,
}

/// `state` is Slurm's, if it still knows the allocation. One that is `lost` has fallen silent.
pub fn cause(ending: Option<&Ending>, state: Option<&str>, preempted: bool, lost: bool) -> Cause {
    let Ending { is_final, stranded, signal, warned } = ending.cloned().unwrap_or_default();
    match (state, stranded) {
        _ if is_final => Cause::Over,
        _ if preempted || state == Some("PREEMPTED") => Cause::Preempted,
        _ if warned || state == Some("TIMEOUT") => Cause::TimeLimit,
        _ if lost && ending.is_none() => Cause::HostLost,
        (Some("CANCELLED" | "DEADLINE" | "REVOKED"), _) => Cause::Cancelled,
        (_, Some(Stranded::Unbegun)) | (Some("BOOT_FAIL"), _) => Cause::Unbegun,
        (_, Some(Stranded::Midway)) => Cause::Stranded,
        (Some("NODE_FAIL"), _) if signal.is_some() => Cause::Stranded,
        _ if signal.is_some() => Cause::Cancelled,
        (Some("NODE_FAIL") | None, _) => Cause::HostLost,
        _ => Cause::Broken,
    }
}

/// This is stored: fields may be added, with a default, but never renamed or removed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Budget {
    /// Each counts allocations in a row.
    failed: u32,
    unbegun: u32,
    fruitless: u32,
}

impl Budget {
    /// Whether the last allocation has let the job down.
    pub fn is_owed(&self) -> bool {
        self.failed + self.unbegun > 0
    }

    /// How long to pause before the next allocation, or why there is none. `fruitless` says that
    /// the job is known to have got no further.
    pub fn spend(&mut self, cause: Cause, fruitless: bool) -> Result<Duration, String> {
        match cause {
            Cause::Unbegun => self.unbegun += 1,
            Cause::TimeLimit => {
                *self = Budget {
                    fruitless: (self.fruitless + 1) * u32::from(fruitless),
                    ..Budget::default()
                }
            }
            Cause::Preempted => self.unbegun = 0,
            _ => (self.failed, self.unbegun) = (self.failed + 1, 0),
        }
        if self.failed > RETRIES_MAX {
            Err(format!("{} allocations in a row have failed", self.failed))
        } else if self.unbegun >= UNBEGUN_MAX {
            Err(format!("it could not begin in any of {UNBEGUN_MAX} allocations"))
        } else if self.fruitless >= FRUITLESS_MAX {
            Err(format!(
                "no task has finished in {FRUITLESS_MAX} allocations, so it needs a longer --time"
            ))
        } else {
            Ok(PAUSE_MAX.min(PAUSE_FIRST * ((1 << self.unbegun) - 1)))
        }
    }
}

#[cfg(test)]
mod tests {
    use remuster_core::Signal;

    use super::Cause::*;
    use super::*;

    #[test]
    fn slurm_and_the_job_together_tell_why_an_allocation_has_ended() {
        let ended = |change: fn(&mut Ending)| {
            let mut ending = Ending::default();
            change(&mut ending);
            Some(ending)
        };
        let signalled = || ended(|own| own.signal = Some(Signal::TERM));
        let midway = || ended(|own| own.stranded = Some(super::Stranded::Midway));
        let cases = [
            (ended(|own| own.is_final = true), Some("TIMEOUT"), Over),
            (ended(|own| own.warned = true), None, TimeLimit),
            (None, Some("TIMEOUT"), TimeLimit),
            (midway(), Some("PREEMPTED"), Preempted),
            (midway(), Some("FAILED"), Stranded),
            (midway(), Some("CANCELLED"), Cancelled),
            (signalled(), Some("NODE_FAIL"), Stranded),
            (signalled(), None, Cancelled),
            (None, Some("BOOT_FAIL"), Unbegun),
            (None, Some("NODE_FAIL"), HostLost),
            (None, Some("COMPLETED"), Broken),
        ];
        for (ending, state, expected) in cases {
            assert_eq!(
                cause(ending.as_ref(), state, false, false),
                expected,
                "{ending:?} {state:?}"
            );
        }
        assert_eq!(cause(None, Some("CANCELLED"), false, true), HostLost);
        assert_eq!(cause(midway().as_ref(), Some("FAILED"), true, false), Preempted);
    }

    #[test]
    fn only_what_keeps_going_wrong_ends_a_job() {
        let cases: [(&[Cause], bool, Option<usize>); 6] = [
            (&[Stranded, HostLost], false, Some(4)),
            (&[Stranded, Preempted, Unbegun], false, Some(10)),
            (&[Unbegun], false, Some(10)),
            (&[Stranded, Stranded, Stranded, TimeLimit], false, None),
            (&[Preempted], true, None),
            (&[TimeLimit], true, Some(3)),
        ];
        for (causes, fruitless, last) in cases {
            let (mut budget, mut causes) = (Budget::default(), causes.iter().cycle().take(99));
            let refused = causes.position(|&cause| budget.spend(cause, fruitless).is_err());
            assert_eq!(refused.map(|position| position + 1), last);
        }
    }
}
