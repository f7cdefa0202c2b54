"""Does remuster recover from 100 kills in one job without growing?"""

import os
import signal

import harness

KILLS = 100


def main() -> None:
    times = []
    with harness.running(harness.remuster()) as run:
        for kill in range(1, KILLS + 1):
            times.append(run.fault(kill % harness.RANKS, signal.SIGKILL, steps_before=20))
            if kill in (10, KILLS // 2, KILLS):
                run.wait_for_steps(60)
                pids = harness.own_processes(run.process.pid)
                descriptors = sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)
                memory = harness.memory_mb(pids, "Anonymous")
                print(
                    f"after {kill:3} kills: {descriptors} descriptors, {memory:.2f} MB of own memory"
                )
    print(f"{len(times)} recoveries: {harness.spread(times)}")


if __name__ == "__main__":
    main()
