//! How many allocations a job on Slurm may lose.

use std::time::Duration;

use crate::model::allocation::Cause;

/// How many more allocations a job gets after node failures in a row, as in Arvados.
const RETRIES_MAX: u32 = 3;
/// An allocation in which the job never starts costs little, but this many in a row are not chance.
const UNBEGUN_MAX: u32 = 10;
const FRUITLESS_MAX: u32 = 3;
const PAUSE_FIRST: Duration = Duration::from_secs(1);
const PAUSE_MAX: Duration = Duration::from_secs(300);

/// Each field counts allocations in a row.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AllocationBudget {
    failed: u32,
    unbegun: u32,
    fruitless: u32,
}

impl AllocationBudget {
    /// Whether the job's latest allocation failed, or ended before the job could start.
    pub fn has_lost_last(&self) -> bool {
        self.failed + self.unbegun > 0
    }

    /// Returns the pause before the next allocation, or the reason why the job gets no more. `fruitless`
    /// means that the job is known to have made no progress in this one.
    pub fn spend(&mut self, cause: Cause, fruitless: bool) -> Result<Duration, String> {
        match cause {
            Cause::Unbegun => self.unbegun += 1,
            Cause::TimeLimit => {
                *self = AllocationBudget {
                    fruitless: (self.fruitless + 1) * u32::from(fruitless),
                    ..AllocationBudget::default()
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

stored! {
    struct AllocationBudget {
        "failed" => failed: u32,
        "unbegun" => unbegun: u32,
        "fruitless" => fruitless: u32,
    }
}

#[cfg(test)]
mod tests {
    use super::Cause::*;
    use super::*;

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
            let (mut budget, mut causes) =
                (AllocationBudget::default(), causes.iter().cycle().take(99));
            let refused = causes.position(|&cause| budget.spend(cause, fruitless).is_err());
            assert_eq!(refused.map(|position| position + 1), last);
        }
    }
}
