"""Does remuster recover from 100 kills in one job without growing?"""

import os
import signal

import harness

KILLS = 100


def endure(launcher: harness.Launcher) -> None:
    times = []
    with harness.running(launcher) as run:
        for kill in range(1, KILLS + 1):
            times.append(run.fault(1 + kill % (harness.RANKS - 1), signal.SIGKILL, steps_before=20))
            if kill in (10, KILLS // 2, KILLS):
                run.wait_for_steps(60)
                pids = harness.own_processes(run.process.pid)
                print(f"{launcher.name}, after {kill:3} kills: {usage(pids)}")
                if launcher is harness.REMUSTER_API:
                    print(f"  rank 0, which has lived through them all: {usage([run.pids[0]])}")
    print(f"{len(times)} recoveries: {harness.spread(times)}")


def usage(pids: list[int]) -> str:
    descriptors = sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)
    return f"{descriptors} descriptors, {harness.memory_mb(pids, 'Anonymous'):.2f} MB of own memory"


if __name__ == "__main__":
    endure(harness.remuster())
    endure(harness.REMUSTER_API)
