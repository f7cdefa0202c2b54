"""How long do the questions about a fleet's history take, with 100,000 jobs and a million incidents?"""

import contextlib
import json
import os
import random
import sqlite3
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import harness
from base import until
from browser import link_in, page_of

JOBS, INCIDENTS_EACH, NODES, QUEUES, DAYS = 100_000, 10, 1000, 100, 365
DAY_MS = 86_400_000
ROUNDS = 5
# As under torchrun, `$$` in an argument stands for one dollar sign.
DIES_ONCE = '[ "$TORCHELASTIC_RESTART_COUNT" = 1 ] || kill -9 $$$$'


def fill(path: Path) -> None:
    """Copies the records of one real job, so that they have their real size and pass through the same trigger."""
    rng, now = random.Random(1), int(time.time() * 1000)
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        summary = json.loads(database.execute("SELECT summary FROM jobs").fetchone()[0])
        incident = json.loads(database.execute("SELECT record FROM incidents").fetchone()[0])
        database.execute("PRAGMA cache_size = -2000000")
        for number in range(JOBS):
            uid, name = uuid.UUID(int=rng.getrandbits(128)).hex, f"job-{number}"
            at = now - DAYS * DAY_MS * (JOBS - number) // JOBS
            times = {
                "created_at_ms": at,
                "ended_at_ms": at + 1000,
                "incident_count": INCIDENTS_EACH,
            }
            job = summary | times | {"uid": uid, "name": name, "queue": f"root.q{number % QUEUES}"}
            insert = "INSERT INTO jobs (uid, name, host, summary) VALUES (?, ?, '', ?)"
            database.execute(insert, (uid, name, json.dumps(job)))
            for own in range(1, INCIDENTS_EACH + 1):
                node = f"n{rng.randrange(NODES)}"
                place = {"number": own, "at_ms": at + own, "node": node, "nodes": [node]}
                record = incident | place | {"gpus": 64, "lost_gpu_ms": rng.randrange(10**7)}
                database.execute(
                    "INSERT INTO incidents VALUES (?, ?, ?)", (uid, own, json.dumps(record))
                )


def timed(what: str, work: Callable[[int], object]) -> None:
    times = []
    for number in range(ROUNDS):
        began = time.monotonic()
        work(number)
        times.append(time.monotonic() - began)
    print(f"{what}: {harness.spread(times)}")


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        env = {**os.environ, "REMUSTER_HOME": home}

        def call(*words: str) -> bytes:
            return subprocess.run(
                ["remuster", *words], env=env, check=True, capture_output=True
            ).stdout

        call("run", "--no-python", "sh", "-c", DIES_ONCE)
        call("nodes", "quarantine", "n7")
        path = Path(home, "remuster.db")
        fill(path)
        counted = sum(row["incidents"] for row in json.loads(call("nodes", "--cost", "--json")))
        assert counted > JOBS * INCIDENTS_EACH
        print(f"{counted} incidents in {path.stat().st_size >> 20} MiB")
        by_hand = (
            """SELECT record ->> 'node', sum(record ->> 'lost_gpu_ms') FROM incidents GROUP BY 1"""
        )
        with contextlib.closing(sqlite3.connect(path)) as database:
            timed("bare SQL over the incidents", lambda _: database.execute(by_hand).fetchall())
        for words in [
            "nodes --cost --since 7d",
            "nodes --cost",
            "jobs --limit 50",
            "report job-777",
        ]:
            timed(words, lambda _, words=words: call(*words.split()))  # type: ignore[misc]
        output = Path(home, "output")
        with output.open("w") as file:
            server = subprocess.Popen(
                ["remuster", "server", "--listen", "127.0.0.1:0"], env=env, stderr=file
            )
        try:
            link = until(lambda: link_in(output.read_text()))
            for route in ["costs", "costs?days=0", "nodes?node=n7", "jobs", "jobs?q=job-777"]:
                timed(f"the page {route}", lambda _, route=route: page_of(link, route))  # type: ignore[misc]
        finally:
            server.terminate()
            server.wait()
        timed("rm NAME", lambda number: call("rm", f"job-{50_000 + number}"))
        timed(
            "rm --older-than, a day's jobs",
            lambda number: call("rm", "--older-than", f"{DAYS - 1 - number}d"),
        )


if __name__ == "__main__":
    main()
