"""How fast does the server take jobs, does it lose any when killed, and how fast does it return?"""

import asyncio
import contextlib
import itertools
import json
import os
import random
import sqlite3
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import harness

CLIENTS = 64
SUBMISSIONS = 20_000
KILLS = 50
LIVE, FINISHED, RUNNING = 10_000, 100_000, 100
JOB = """\
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata: {generateName: job-%d-}
spec:
  queue: team%d
  policies: [{event: PodEvicted, action: RestartJob}]
  tasks:
    - name: worker
      replicas: 1
      template:
        spec:
          containers:
            - {name: main, command: [sleep, "3600"], resources: {requests: {cpu: 1, memory: 1Mi}}}
"""

Request = tuple[str, str]


class Server:
    def __init__(self, home: str, flags: Iterable[str]) -> None:
        self.flags = list(flags) or ["--node-resources", f"cpu={RUNNING}"]
        self.env = {**os.environ, "REMUSTER_HOME": home}
        self.port = harness.free_port()
        self.token = self.command("token").strip()

    def command(self, *arguments: str) -> str:
        return subprocess.check_output(["remuster", *arguments], env=self.env, text=True)

    def start(self) -> float:
        """Returns the seconds until it has accepted a job."""
        began = time.monotonic()
        command = ["remuster", "server", "--listen", str(self.port), *self.flags]
        self.process = subprocess.Popen(command, env=self.env, stderr=subprocess.DEVNULL)
        while not self.send(submissions(1)):
            if self.process.poll() is not None:
                raise RuntimeError("the server did not start")
            time.sleep(0.002)
        return time.monotonic() - began

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def send(self, requests: Iterable[Request], kill_after: float | None = None) -> list[Any]:
        """The answers that were successes."""
        answers: list[Any] = []
        queue = iter(requests)

        async def client() -> None:
            with contextlib.suppress(OSError, asyncio.IncompleteReadError):
                reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
                with contextlib.closing(writer):
                    for path, body in queue:
                        head = f"Authorization: Bearer {self.token}\r\nContent-Length: {len(body)}"
                        writer.write(
                            f"POST {path} HTTP/1.1\r\nHost: x\r\n{head}\r\n\r\n{body}".encode()
                        )
                        answer = await reader.readuntil(b"\r\n\r\n")
                        length = int(answer.split(b"content-length:")[1].split()[0])
                        content = await reader.readexactly(length)
                        if not answer.startswith(b"HTTP/1.1 20"):
                            raise RuntimeError(content)
                        answers.append(json.loads(content))

        async def clients() -> None:
            if kill_after is not None:
                asyncio.get_running_loop().call_later(kill_after, self.kill)
            await asyncio.gather(*(client() for _ in range(CLIENTS)))

        asyncio.run(clients())
        return answers

    def cancel(self, jobs: Iterable[str]) -> None:
        self.send((f"/v1/jobs/{uid}/cancel", "") for uid in jobs)

    def jobs(self) -> list[dict[str, Any]]:
        return list(json.loads(self.command("jobs", "--json")))


@contextlib.contextmanager
def serving(*flags: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as home:
        server = Server(home, flags)
        server.start()
        try:
            yield server
        finally:
            # The newest go first, so that none starts in the place of another.
            live = [job["uid"] for job in server.jobs() if job["ended_at_ms"] is None]
            server.cancel(live)
            while any(Path(home, "pods").iterdir()):
                time.sleep(0.1)
            server.kill()


NUMBERS = itertools.count()


def submissions(count: int) -> Iterator[Request]:
    return (("/v1/jobs", JOB % (n, n % 100)) for n in itertools.islice(NUMBERS, count))


def uids(answers: list[Any]) -> list[str]:
    return [answer["jobs"][0]["uid"] for answer in answers]


def bare_rate() -> float:
    """Rows a second that SQLite makes durable on this disk, one in each transaction."""
    with tempfile.TemporaryDirectory() as name:
        database = sqlite3.connect(Path(name, "bare.db"), isolation_level=None)
        database.executescript(
            "PRAGMA journal_mode=wal; PRAGMA synchronous=full; CREATE TABLE t(a)"
        )
        began = time.monotonic()
        for _ in range(2000):
            database.execute("INSERT INTO t VALUES (?)", [JOB])
        return 2000 / (time.monotonic() - began)


def main() -> None:
    with serving() as server:
        began = time.monotonic()
        rate = len(server.send(submissions(SUBMISSIONS))) / (time.monotonic() - began)
    bare = bare_rate()
    print(f"submissions: {rate:.0f} a second; bare SQLite {bare:.0f}; ratio {rate / bare:.2f}")

    with serving() as server:
        rng, acknowledged = random.Random(0), set()
        for _ in range(KILLS):
            acknowledged |= set(uids(server.send(submissions(10**6), rng.uniform(0.02, 0.2))))
            server.start()
        lost = acknowledged - {job["uid"] for job in server.jobs()}
    print(f"{KILLS} kills: {len(acknowledged)} acknowledged, {len(lost)} lost")

    with serving() as server:
        server.send(submissions(LIVE))
        for _ in range(FINISHED // LIVE):
            server.cancel(uids(server.send(submissions(LIVE))))
        times = []
        for _ in range(5):
            server.kill()
            times.append(server.start())
        peak = harness.peak_mb(server.process.pid)
        phases = [job["phase"] for job in server.jobs()]
    counts = ", ".join(f"{phases.count(phase)} {phase}" for phase in sorted(set(phases)))
    print(f"restart with {counts}: {harness.spread(times)}, peak {peak:.0f} MB")


if __name__ == "__main__":
    main()
