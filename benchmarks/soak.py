"""Does one server carry all kinds of work through random faults, lose nothing, and stay its size?

It runs four trainings, batches, a stream of short jobs and a model service at once. The first and
the last fifth of the time have every kind of fault, the server's death among them. In between, the
faults spare the server, the router and one node, so that a leak in their processes would show.

It exits 1 if anything is wrong, and then keeps its directory, with the home and `faults.log`.
"""

import argparse
import collections
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from statistics import median

import harness
from base import until
from soak_faults import Faults, Shelter
from soak_site import Process, Site
from soak_work import Batches, Framework, Reference, Serving, ShortJobs, Training, Work

TICK_S = 0.5
SHELTERED = (0.2, 0.8)
# A process is flat if its medians grow by no more than these from the second to the last third
# of the sheltered time. The first third fills its caches. In a run of 20 minutes, 480 jobs and
# 8,000 requests lie between the two, so this shows 2 kB a job, or a descriptor for one job in 100.
GROWTH_MAX_MB = 1.0
GROWTH_MAX_DESCRIPTORS = 4
MUST_BE_MEASURED = {"remuster-server", "remuster-router", "remuster-agent", "remuster-pod"}


class Usage:
    """The memory and descriptors of remuster's own processes."""

    def __init__(self, site: Site) -> None:
        self.site, self.looks = site, 0
        self.samples: dict[int, list[tuple[float, int]]] = collections.defaultdict(list)
        self.processes: dict[int, Process] = {}

    def look(self) -> None:
        self.looks += 1
        for own in self.site.processes():
            with contextlib.suppress(OSError):
                if own.name.startswith("remuster"):
                    descriptors = len(os.listdir(f"/proc/{own.pid}/fd"))
                    memory = harness.memory_mb([own.pid], "Anonymous")
                    self.samples[own.pid].append((memory, descriptors))
                    self.processes[own.pid] = own

    def check(self) -> Iterator[str]:
        lasting = {pid: own for pid, own in self.samples.items() if len(own) == self.looks >= 3}
        print("own memory and descriptors, in each third of the sheltered time:")
        for pid, samples in lasting.items():
            thirds = [samples[self.looks * n // 3 : self.looks * (n + 1) // 3] for n in range(3)]
            memory = [median(mb for mb, _ in third) for third in thirds]
            descriptors = [median(count for _, count in third) for third in thirds]
            figures = "{:6.2f} {:6.2f} {:6.2f} MB {:4.0f} {:4.0f} {:4.0f}"
            print(f"  {figures.format(*memory, *descriptors)}  {self.processes[pid]}")
            if memory[2] - memory[1] > GROWTH_MAX_MB:
                yield f"the memory of {self.processes[pid]} grows"
            if descriptors[2] - descriptors[1] > GROWTH_MAX_DESCRIPTORS:
                yield f"the descriptors of {self.processes[pid]} grow"
        for name in sorted(MUST_BE_MEASURED - {self.processes[pid].name for pid in lasting}):
            yield f"no {name} has lived through the sheltered time"


@contextlib.contextmanager
def ticking(*chores: Callable[[], None]) -> Iterator[list[Future[None]]]:
    """Each on a thread of its own, since a frozen server holds up those that call it."""
    over = threading.Event()

    def repeat(chore: Callable[[], None]) -> None:
        while not over.wait(TICK_S):
            chore()

    with ThreadPoolExecutor(len(chores)) as threads:
        running = [threads.submit(repeat, chore) for chore in chores]
        try:
            yield running
        finally:
            over.set()
    for chore in running:
        chore.result()


def endure(faults: Faults, seconds: float, chores: list[Future[None]]) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not any(chore.done() for chore in chores):
        faults.tick()
        time.sleep(0.05)


def shelter(faults: Faults, training: Training) -> None:
    """Begins once no earlier fault is still to take its toll."""
    until(faults.repair, "the repairs")
    faults.release_nodes()
    steady_at = time.monotonic() + 6
    until(lambda: training.moved_at > steady_at, f"{training.name} to go on")
    faults.shelter = Shelter(faults.site.report(training.job)["ranks"][0]["node"], training.job)


def leftovers(site: Site) -> Iterator[str]:
    def others() -> list[Process]:
        return [own for own in site.processes() if own.pid != site.process.pid]

    pods = site.directory / "home/pods"
    with contextlib.suppress(TimeoutError):
        until(lambda: not others() and not any(pods.iterdir()))
    print(f"processes left: {len(others())}")
    yield from (f"{own} is left running" for own in others())
    yield from (f"{path} is left behind" for path in pods.iterdir())


def soak(site: Site, seconds: float, seed: int) -> Iterator[str]:
    """Prints the figures, and yields what is wrong."""
    site.launch()
    reference, usage = Reference(site, seconds * 1.1 + 60), Usage(site)
    trainings = [Training(site, name, reference, name == "api") for name in ("api", "plain")]
    trainings += [Framework(site, name, reference.steps) for name in ("trainer", "sharded")]
    batches, short, serving = Batches(site), ShortJobs(site), Serving(site)
    works: list[Work] = [*trainings, batches, short, serving]
    until(lambda: serving.is_healthy() and all(own.progress() for own in trainings), "the start")
    # The wait for the slowest start is no stall.
    for work in works:
        work.moved_at = time.monotonic()

    faults = Faults(site, seed, trainings, batches, short, serving)
    with serving.load, ticking(*(work.tick for work in works)) as chores:
        try:
            endure(faults, seconds * SHELTERED[0], chores)
            shelter(faults, trainings[0])
            with ticking(usage.look):
                endure(faults, seconds * (SHELTERED[1] - SHELTERED[0]), chores)
            faults.shelter = None
            endure(faults, seconds * (1 - SHELTERED[1]), chores)
        finally:
            until(faults.repair, "the repairs")
        faults.release_nodes()
        until(serving.is_healthy, "the service to have its full strength")
    print(f"{faults.counts.total()} faults: {dict(sorted(faults.counts.items()))}")

    for work in works:
        work.wind_up()
    reference.run()
    if waited := [job["uid"] for job in site.jobs() if job["ended_at_ms"] is None]:
        with contextlib.suppress(subprocess.CalledProcessError):
            site.command("wait", "--timeout", str(300 + seconds / 2), *waited)
    jobs = {job["name"]: job for job in site.jobs()}
    for work in works:
        yield from work.check(jobs)
    yield from usage.check()
    yield from leftovers(site)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="of faults (default: 20)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    site = Site(Path(tempfile.mkdtemp(prefix="soak-")))
    print(f"seed {options.seed}, {options.minutes:g} minutes, in {site.directory}", flush=True)
    try:
        problems = list(soak(site, options.minutes * 60, options.seed))
    finally:
        while left := site.processes():
            for own in left:
                site.send_signal(own.pid, signal.SIGKILL)
    if problems:
        sys.exit("\n".join(f"error: {problem}" for problem in problems))
    shutil.rmtree(site.directory)
    print("all is well")


if __name__ == "__main__":
    main()
