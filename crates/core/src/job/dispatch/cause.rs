//! Works out why an allocation has ended, from what Slurm and the job's batch script report.

use crate::model::allocation::{AllocationEnding, Cause, SlurmState, Stranded};

/// `state` is the allocation's state, if Slurm still knows it. `lost` means that its script has fallen
/// silent.
pub(super) fn cause(
    ending: Option<&AllocationEnding>,
    state: Option<SlurmState>,
    preempted: bool,
    lost: bool,
) -> Cause {
    let AllocationEnding { is_final, stranded, signal, warned } =
        ending.cloned().unwrap_or_default();
    match (state, stranded) {
        _ if is_final => Cause::Over,
        _ if preempted || state == Some(SlurmState::Preempted) => Cause::Preempted,
        _ if warned || state == Some(SlurmState::Timeout) => Cause::TimeLimit,
        _ if lost && ending.is_none() => Cause::HostLost,
        (Some(SlurmState::Cancelled), _) => Cause::Cancelled,
        (_, Some(Stranded::Unbegun)) | (Some(SlurmState::BootFail), _) => Cause::Unbegun,
        (_, Some(Stranded::Midway)) => Cause::Stranded,
        (Some(SlurmState::NodeFail), _) if signal.is_some() => Cause::Stranded,
        _ if signal.is_some() => Cause::Cancelled,
        (Some(SlurmState::NodeFail) | None, _) => Cause::HostLost,
        _ => Cause::Broken,
    }
}

#[cfg(test)]
mod tests {
    use super::Cause::*;
    use super::{AllocationEnding, SlurmState, cause};
    use crate::Signal;
    use crate::model::allocation;

    #[test]
    fn slurm_and_the_job_together_tell_why_an_allocation_has_ended() {
        let ended = |change: fn(&mut AllocationEnding)| {
            let mut ending = AllocationEnding::default();
            change(&mut ending);
            Some(ending)
        };
        let signalled = || ended(|ending| ending.signal = Some(Signal::TERM));
        let midway = || ended(|ending| ending.stranded = Some(allocation::Stranded::Midway));
        let cases = [
            (ended(|ending| ending.is_final = true), Some(SlurmState::Timeout), Over),
            (ended(|ending| ending.warned = true), None, TimeLimit),
            (None, Some(SlurmState::Timeout), TimeLimit),
            (midway(), Some(SlurmState::Preempted), Preempted),
            (midway(), Some(SlurmState::Exited), Stranded),
            (midway(), Some(SlurmState::Cancelled), Cancelled),
            (signalled(), Some(SlurmState::NodeFail), Stranded),
            (signalled(), None, Cancelled),
            (None, Some(SlurmState::BootFail), Unbegun),
            (None, Some(SlurmState::NodeFail), HostLost),
            (None, Some(SlurmState::Exited), Broken),
        ];
        for (ending, state, expected) in cases {
            assert_eq!(
                cause(ending.as_ref(), state, false, false),
                expected,
                "{ending:?} {state:?}"
            );
        }
        assert_eq!(cause(None, Some(SlurmState::Cancelled), false, true), HostLost);
        assert_eq!(cause(midway().as_ref(), Some(SlurmState::Exited), true, false), Preempted);
    }
}
