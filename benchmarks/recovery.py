"""How long is a job down after a rank is killed or frozen, beside torchrun and torchft?"""

import signal
from dataclasses import replace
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
    rivals = [harness.remuster(), harness.REMUSTER_API, harness.TORCHRUN_TUNED, harness.TORCHFT]
    jobs: dict[str, list[list[float]]] = {launcher.name: [] for launcher in rivals}
    # They take turns, so that a change in the machine's load falls on all.
    for launcher in rivals * JOBS:
        jobs[launcher.name].append(faults(launcher, signal.SIGKILL))
    jobs[harness.TORCHRUN_COLD.name] = [faults(harness.TORCHRUN_COLD, signal.SIGKILL)]

    times = {name: [time for job in each for time in job] for name, each in jobs.items()}
    for name, each in jobs.items():
        first = median(job[0] for job in each)
        print(f"SIGKILL  {name:22} {harness.spread(times[name])}; first fault {first:.3f} s")
    for ours in rivals[:2]:
        watchful = replace(ours, command=[*ours.command, "--hang-timeout", str(HANG_TIMEOUT_S)])
        late = [time - HANG_TIMEOUT_S for time in faults(watchful, signal.SIGSTOP)]
        print(f"SIGSTOP  {ours.name:22} {harness.spread(late)} past its timeout")
        for peer in list(times)[2:]:
            print(f"{ours.name} / {peer}: {median(times[ours.name]) / median(times[peer]):.3f}")


if __name__ == "__main__":
    main()
