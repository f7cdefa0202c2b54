"""Is the right rank named, for many kinds of fault, and is a healthy job left alone?"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import harness

TESTS = harness.HERE.parent / "tests"
sys.path.append(str(TESTS))
table: Any = importlib.import_module("fault_table")
PRELOAD = "torch,torch._dynamo,torch.distributed.fsdp"
ODDITIES_PER_JOB = 6


def run(*flags: str, **options: object) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The report of one job of `faulty.py`, and the states of its nodes."""
    with tempfile.TemporaryDirectory() as home:
        env = {**os.environ, "REMUSTER_HOME": home, "REMUSTER_PRELOAD": PRELOAD}
        command = ["remuster", "run", *flags, str(TESTS / "faulty.py"), json.dumps(options)]
        subprocess.run(command, env=env, cwd=home, capture_output=True, check=False)
        report, nodes = (
            json.loads(subprocess.check_output(["remuster", verb, "--json"], env=env))
            for verb in ("report", "nodes")
        )
    return report, nodes


def judge(backend: str, layout: str) -> Counter[str]:
    names = [name for name, fault in table.FAULTS.items() if layout in fault.layouts]
    # Each fault falls on another rank in each layout.
    names = ["SIGKILL"] * table.LAYOUTS.index(layout) + names
    flags = [
        "--nproc-per-node=3",
        "--max-restarts=999",
        "--hang-timeout=3s",
        "--shutdown-timeout=1s",
    ]
    report, _ = run(*flags, backend=backend, layout=layout, faults=names)
    incidents = {incident["attempt"]: incident for incident in report["incidents"]}
    outcomes: Counter[str] = Counter()
    for attempt, name in list(enumerate(names))[table.LAYOUTS.index(layout) :]:
        found = incidents.get(attempt, {})
        if found.get("rank") not in (None, table.culprit_of(attempt)):
            outcome = "an innocent rank"
        elif found.get("rank") is None:
            outcome = "no rank"
        else:
            outcome = "right" if found["class"] == table.FAULTS[name].fault_class else "wrong class"
        outcomes[outcome] += 1
        if outcome != "right":
            fault = f"{backend}, {layout}, rank {table.culprit_of(attempt)} {name}"
            print(f"  {fault}: {outcome}: {found.get('rank')} {found.get('evidence')}")
    print(f"{backend}, {layout}: {dict(outcomes)}", flush=True)
    return outcomes


def faults() -> None:
    jobs = [(backend, layout) for backend in table.BACKENDS for layout in table.LAYOUTS]
    with ThreadPoolExecutor(3) as pool:
        total = sum(pool.map(lambda job: judge(*job), jobs), Counter[str]())
    print(f"{len(table.FAULTS)} kinds of fault, {total.total()} in all: {dict(total)}")


def oddities() -> None:
    def try_some(job: tuple[str, list[str]]) -> None:
        report, nodes = run(
            "--local-nodes=3", "--nnodes=3", backend=job[0], layout="ddp", oddities=job[1]
        )
        marked = [node["name"] for node in nodes if node["state"] != "healthy"]
        found = [incident["evidence"] for incident in report["incidents"]]
        print(
            f"{job[0]}, {len(job[1])} oddities: {report['phase']}, incidents {found}, marked {marked}",
            flush=True,
        )

    names = list(table.ODDITIES)
    parts = [names[at : at + ODDITIES_PER_JOB] for at in range(0, len(names), ODDITIES_PER_JOB)]
    jobs = [(backend, part) for backend in table.BACKENDS for part in parts]
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(try_some, jobs))


def core() -> None:
    subprocess.run(["cargo", "run", "-q", "--release", "--example", "diagnose"], check=True)


if __name__ == "__main__":
    all_parts = {part.__name__: part for part in (faults, oddities, core)}
    for chosen in sys.argv[1:] or all_parts:
        all_parts[chosen]()
