"""The work that the soak's server carries. Each line of it knows what its result must be."""

import collections
import itertools
import json
import math
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import harness
from service import Failure, Load
from soak_site import Json, Site

STEP_PAUSE_S = 0.2
CHECKPOINT_EVERY = 50
TASKS = 400
# Longer than a frozen start (1 minute) and two cold ones on a busy machine.
STALL_MAX_S = 180
RECOVERY = {"maxRestarts": 10_000, "lease": "5s"}
SMALL = {"cpu": 1}


class Work:
    """Its jobs' names are its own, perhaps with a dash and a number."""

    def __init__(self, site: Site, name: str) -> None:
        self.site, self.name = site, name
        self.directory = site.directory / name
        # The job that it is waiting for, if it runs one at a time.
        self.job = name
        self.acknowledged: list[str] = []
        self.moved_at = time.monotonic()
        self.longest_stall = 0.0
        self._progress = 0

    def submit(self, job: str, spec: Json, kind: str = "Job") -> bool:
        is_taken = self.site.submit(job, spec, kind)
        self.acknowledged += [job] * is_taken
        return is_taken

    def tick(self) -> None:
        """Called twice a second while faults last."""
        self.longest_stall = max(self.longest_stall, time.monotonic() - self.moved_at)
        if (progress := self.progress()) != self._progress:
            self._progress, self.moved_at = progress, time.monotonic()

    def progress(self) -> int:
        """A number that changes whenever it gets further."""
        raise NotImplementedError

    def wind_up(self) -> None:
        """The faults are over, and its jobs are to end."""

    def check(self, jobs: dict[str, Json]) -> Iterator[str]:
        """Prints its figures, and yields what is wrong."""
        raise NotImplementedError

    def check_jobs(self, jobs: dict[str, Json], phase: str = "Completed") -> Iterator[str]:
        for name in self.acknowledged:
            if name not in jobs:
                yield f"{name} was acknowledged, and is lost"
            elif jobs[name]["phase"] != phase:
                yield f"{name} is {jobs[name]['phase']}: {jobs[name]['reason']}"
        if self.longest_stall > STALL_MAX_S:
            yield f"{self.name} stood still for {self.longest_stall:.0f} s"

    def _size(self, file: str) -> int:
        path = self.directory / file
        return path.stat().st_size if path.exists() else 0


class Reference:
    """The same training under torchrun, with no fault and no pause."""

    def __init__(self, site: Site, seconds: float) -> None:
        # Too many for the trainings to finish before they are told to hurry.
        self.steps = math.ceil(seconds / STEP_PAUSE_S / CHECKPOINT_EVERY) * CHECKPOINT_EVERY
        self.directory = site.directory / "reference"

    def run(self) -> None:
        self.directory.mkdir()
        script = [str(harness.HERE / "workload.py"), str(self.steps), "0"]
        command = [*harness.TORCHRUN.command, "--nproc-per-node", "2", *script]
        subprocess.run(command, cwd=self.directory, check=True, capture_output=True)


class Training(Work):
    def __init__(self, site: Site, name: str, reference: Reference, has_api: bool) -> None:
        super().__init__(site, name)
        self.reference, self.steps = reference, reference.steps
        self.result = f"ckpt/step-{reference.steps:09}/state.pt" if has_api else "checkpoint.pt"
        script = harness.HERE / ("workload_api.py" if has_api else "workload.py")
        command = ["python", str(script), str(reference.steps), str(STEP_PAUSE_S)]
        task = {"name": "rank", "replicas": 2, "command": command, "resources": {"cpu": 3}}
        self.submit(name, {"tasks": [task], "recovery": {**RECOVERY, "hangTimeout": "5s"}})

    def progress(self) -> int:
        return self._size("steps.log")

    def wind_up(self) -> None:
        (self.directory / "hurry").touch()

    def check(self, jobs: dict[str, Json]) -> Iterator[str]:
        yield from self.check_jobs(jobs)
        incidents = self.site.report(self.name).get("incidents", [])
        remedies = collections.Counter(own["strategy"] or own["action"] for own in incidents)
        is_exact = self.is_exact()
        print(
            f"{self.name}: {self.steps} steps, {len(incidents)} incidents {dict(remedies)}, "
            f"longest stall {self.longest_stall:.0f} s; bit-identical: {is_exact}"
        )
        if not is_exact:
            yield f"{self.name} has not ended with the state of a run with no fault"

    def is_exact(self) -> bool:
        import torch

        def bits(saved: Json) -> list[list[int]]:
            moments = [
                own for state in saved["optimizer"]["state"].values() for own in state.values()
            ]
            tensors = [*saved["model"].values(), *moments]
            return [own.flatten().view(torch.int32).tolist() for own in tensors]

        ours, theirs = self.directory / self.result, self.reference.directory / "checkpoint.pt"
        return ours.exists() and bits(torch.load(ours)) == bits(torch.load(theirs))


class Framework(Training):
    """A script of the tests', for Trainer or for FSDP2, which resumes from snapshots."""

    def __init__(self, site: Site, name: str, steps: int) -> None:
        Work.__init__(self, site, name)
        self.steps = steps
        # Checkpoints are rare, so that most restarts depend on a snapshot or its replica.
        trainer = {"arguments": {"max_steps": steps, "save_steps": 100, "eval_strategy": "no"}}
        state = {"checkpoint_dir": "ckpt", "checkpoint_every": 100}
        sharded = {"layouts": ["fsdp"], "width": 256, "steps": steps, "state": state}
        script, options = ("trainer", trainer) if name == "trainer" else ("loop", sharded)
        self.script = [str(harness.HERE / "workload_frameworks.py"), script, json.dumps(options)]
        task = {
            "name": "rank",
            "replicas": 2,
            "command": ["python", *self.script],
            "resources": {"cpu": 3},
        }
        self.submit(name, {"tasks": [task], "recovery": {**RECOVERY, "hangTimeout": "10s"}})

    def is_exact(self) -> bool:
        """Against a run with no fault and no snapshots."""
        reference = self.site.directory / f"reference-{self.name}"
        reference.mkdir()
        (reference / "hurry").touch()
        command = ["remuster", "run", "--snapshots", "off", "--nproc-per-node", "2", *self.script]
        env = {**self.site.env, "REMUSTER_HOME": str(reference / "home")}
        subprocess.run(command, cwd=reference, env=env, check=True, capture_output=True)

        def results(directory: Path) -> list[str]:
            return [own.read_text() for own in sorted(directory.glob("final-*"))]

        return results(self.directory) == results(reference)


class Batches(Work):
    """One after another. A task that is cut short has printed half of its result."""

    COMMAND = (
        "printf 'task %s ' $REMUSTER_TASK_NUMBER; sleep 0.5 || exit 111; "
        "echo $REMUSTER_JOB $REMUSTER_TASK_NUMBER >> runs; echo done"
    )

    def __init__(self, site: Site) -> None:
        super().__init__(site, "batch")
        self._numbers = itertools.count()

    def progress(self) -> int:
        return self._size("runs")

    def tick(self) -> None:
        super().tick()
        is_idle = time.monotonic() - self.moved_at > 1
        if is_idle and self.site.report(self.job).get("phase") in (None, "Completed", "Failed"):
            self.job = f"batch-{next(self._numbers)}"
            batch = {"slots": 2, "tasks": [{"command": self.COMMAND, "count": TASKS}]}
            pods = [{"name": "worker", "replicas": 2, "resources": SMALL}]
            self.submit(self.job, {"batch": batch, "tasks": pods, "recovery": RECOVERY})

    def check(self, jobs: dict[str, Json]) -> Iterator[str]:
        yield from self.check_jobs(jobs)
        expected = "".join(f"task {number} done\n" for number in range(TASKS))
        for name in self.acknowledged:
            command = ["remuster", "logs", name, "--results"]
            result = subprocess.run(command, env=self.site.env, capture_output=True, text=True)
            if result.returncode or result.stdout != expected:
                yield f"{name} does not have each task's result exactly once"
        runs = (self.directory / "runs").read_text().splitlines()
        print(
            f"batch: {len(self.acknowledged)} jobs of {TASKS} tasks, of which "
            f"{len(runs) - len(set(runs))} ran to their end twice; "
            f"longest stall {self.longest_stall:.0f} s"
        )


class ShortJobs(Work):
    """One at each tick, whether or not there is a server. Every fourth has recovery."""

    def __init__(self, site: Site) -> None:
        super().__init__(site, "short")
        self.sent = 0
        # The jobs whose pods have been struck, and so may run again.
        self.struck: set[str] = set()

    def progress(self) -> int:
        return self._size("runs")

    def tick(self) -> None:
        super().tick()
        self.sent += 1
        command = "sleep 1 && echo $REMUSTER_JOB >> runs"
        task = {"name": "a", "command": command, "resources": SMALL}
        self.submit(f"short-{self.sent}", {"tasks": [task], "recovery": self.sent % 4 == 0})

    def check(self, jobs: dict[str, Json]) -> Iterator[str]:
        yield from self.check_jobs(jobs)
        runs = collections.Counter((self.directory / "runs").read_text().split())
        for name in self.acknowledged:
            if runs[name] == 0 or (runs[name] > 1 and name not in self.struck):
                yield f"{name} ran {runs[name]} times"
        print(
            f"short jobs: {len(self.acknowledged)} of {self.sent} acknowledged, "
            f"{len(set(self.acknowledged) - jobs.keys())} lost; "
            f"longest stall {self.longest_stall:.0f} s"
        )


@dataclass
class Excuse:
    """A time in which, as docs/reference/services.md says, requests fail."""

    reason: str
    began: float
    ended: float = math.inf

    def covers(self, failure: Failure) -> bool:
        return failure.began <= self.ended and self.began <= failure.ended


class Serving(Work):
    def __init__(self, site: Site) -> None:
        super().__init__(site, "service")
        self.load = Load(harness.free_port(), clients=4, pause=0.1)
        self.excuses: list[Excuse] = []
        self.updates = 0
        self.submit(self.name, self.spec(), "ModelService")

    def spec(self) -> Json:
        command = [sys.executable, "-SI", str(harness.HERE / "workload_service.py")]
        env = {"VERSION": str(self.updates), "LOAD_S": "1"}
        stage = {"replicas": 2, "command": command, "resources": SMALL, "env": env}
        return {
            "listen": self.load.port,
            "stages": [{"name": name, **stage} for name in "ab"],
            "recovery": {"hangTimeout": "3s"},
        }

    def update(self) -> bool:
        """Begins a rolling update, whether or not the last one is done."""
        self.updates += 1
        return self.site.submit(self.name, self.spec(), "ModelService")

    def is_healthy(self) -> bool:
        return bool(self.site.report(self.name)["service"]["state"] == "healthy")

    def progress(self) -> int:
        return len(self.load.seconds)

    def wind_up(self) -> None:
        self.site.command("cancel", self.name)

    def check(self, jobs: dict[str, Json]) -> Iterator[str]:
        yield from self.check_jobs(jobs, "Terminated")
        reasons = collections.Counter[str]()
        for failure in self.load.failed:
            reason = next((own.reason for own in self.excuses if own.covers(failure)), None)
            reasons[reason or "unexplained"] += 1
            if not reason and reasons["unexplained"] <= 10:
                yield f"a request failed at {failure.ended:.1f}: {failure.cause!r}"
        yield from (f"a wrong answer: {text!r}" for text in self.load.wrong[:10])
        print(
            f"service: {len(self.load.seconds)} replies, {len(self.load.wrong)} wrong; "
            f"{len(self.load.failed)} requests failed {dict(reasons)}; "
            f"slowest {max(self.load.seconds):.1f} s"
        )
