"""How long is a job down after a rank is killed or frozen, beside torchrun?"""

import signal
from statistics import median

import harness
from harness import RANKS, Launcher

JOBS = 3
FAULTS = 5
HANG_TIMEOUT_S = 1


def faults(launcher: Launcher, fault: int) -> list[float]:
    with harness.running(launcher) as run:
        return [run.fault(number % RANKS, fault) for number in range(FAULTS)]


def main() -> None:
    # The two take turns, so that a change in the machine's load falls on both.
    ours: list[list[float]] = []
    tuned: list[list[float]] = []
    for _ in range(JOBS):
        ours.append(faults(harness.remuster(), signal.SIGKILL))
        tuned.append(faults(harness.TORCHRUN_TUNED, signal.SIGKILL))
    cold = faults(harness.TORCHRUN_COLD, signal.SIGKILL)
    frozen = faults(harness.remuster("--hang-timeout", str(HANG_TIMEOUT_S)), signal.SIGSTOP)

    ours_all, tuned_all = ([time for job in jobs for time in job] for jobs in (ours, tuned))
    print(f"SIGKILL  remuster                     {harness.spread(ours_all)}")
    print(f"SIGKILL  remuster, first fault        {harness.spread([job[0] for job in ours])}")
    print(f"SIGKILL  torchrun tuned               {harness.spread(tuned_all)}")
    print(f"SIGKILL  torchrun tuned, first fault  {harness.spread([job[0] for job in tuned])}")
    print(f"SIGKILL  torchrun cold                {harness.spread(cold)}")
    print(
        f"SIGSTOP  remuster, past its timeout   {harness.spread([t - HANG_TIMEOUT_S for t in frozen])}"
    )
    print(f"remuster / torchrun tuned: {median(ours_all) / median(tuned_all):.2f}")
    print(f"remuster / torchrun cold:  1/{median(cold) / median(ours_all):.0f}")


if __name__ == "__main__":
    main()
