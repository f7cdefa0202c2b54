"""How much longer is a job down after losing a node than after losing a rank on one machine?"""

import os
import signal
import time
from pathlib import Path
from statistics import median

import harness
from harness import RANKS, Launcher

JOBS = 3
FAULTS = 5
NODES = Launcher(
    "nodes", harness.remuster("--local-nodes", "2", "--spares", "1").command, ranks_per_node=2
)


def lose_node(run: harness.Run, rank: int) -> float:
    # The spare is parked and warm when every node has its standbys.
    attempt = run.wait_for_steps(60)
    while standbys(run) < 3 * NODES.ranks_per_node:
        time.sleep(0.2)
    struck_at = kill_node(run, rank)
    return run.back_at(attempt) - struck_at


def kill_node(run: harness.Run, rank: int) -> float:
    """Kills the agent of a rank and all its ranks, and returns when."""
    agent = parent(run.pids[rank])
    doomed = [agent, *(pid for pid in run.pids.values() if parent(pid) == agent)]
    struck_at = time.monotonic()
    for pid in doomed:
        os.kill(pid, signal.SIGKILL)
    return struck_at


def parent(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def standbys(run: harness.Run) -> int:
    """Those that have lived for a second, and so hold all that the ranks import."""

    def waiting() -> set[int]:
        agents = harness.own_processes(run.process.pid)[1:]
        pids = [pid for agent in agents for pid in harness.own_processes(agent)]
        return {pid for pid in pids if harness.command_line(pid).startswith(b"remuster standby")}

    before = waiting()
    time.sleep(1)
    return len(before & waiting())


def main() -> None:
    nodes: list[float] = []
    single: list[float] = []
    for _ in range(JOBS):
        with harness.running(NODES) as run:
            nodes += [lose_node(run, number % RANKS) for number in range(FAULTS)]
        with harness.running(harness.remuster()) as run:
            single += [run.fault(number % RANKS, signal.SIGKILL) for number in range(FAULTS)]
    print(f"agent and its ranks killed, spare parked  {harness.spread(nodes)}")
    print(f"rank killed on one machine                {harness.spread(single)}")
    print(f"node / rank: {median(nodes) / median(single):.2f}")


if __name__ == "__main__":
    main()
