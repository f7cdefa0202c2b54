"""How long does the server keep a round of the Recover protocol waiting, alone and in a crowd?"""

import json
import os
import statistics
import subprocess
import time
from pathlib import Path

import harness
from server import Server, bare_rate, serving, uids

JOBS, RUNNING, ROUNDS, CROWDS = 10_000, 1_000, 50, 5
EXAMPLE = Path(os.environ["CARGO_TARGET_DIR"], "release/examples/managers")
KINDS = {"recover": 1, "retry": 0}
JOB = """\
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: job-%d
  labels: {process-recover-enable: "on"}
  annotations: {recover-strategy: "retry,recover"}
spec:
  tasks:
    - name: worker
      replicas: 2
      template:
        spec:
          containers:
            - {name: main, command: [sleep, "3600"], resources: {requests: {cpu: 1, memory: 1Mi}}}
"""


def settle(server: Server, count: int) -> None:
    """Until this many jobs have all their pods running."""
    while sum(job["phase"] == "Running" for job in server.jobs()) < count:
        time.sleep(0.1 if count == 1 else 1)


def measure(jobs: int, running: int, repeats: int) -> None:
    address = f"127.0.0.1:{harness.free_port()}"
    room = ["--local-nodes", str(max(1, running // 50)), "--node-resources", "cpu=100"]
    with serving("--recover-listen", address, *room) as server:
        server.cancel(job["uid"] for job in server.jobs())
        ids = uids(server.send(("/v1/jobs", JOB % n) for n in range(running)))
        ids += uids(server.send(("/v1/jobs", JOB % n) for n in range(running, jobs)))
        settle(server, running)
        command = [str(EXAMPLE), address, *ids]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        ) as managers:
            assert managers.stdin is not None
            assert managers.stdout is not None
            managers.stdout.readline()
            for name, kind in KINDS.items():
                times: list[float] = []
                for _ in range(repeats):
                    managers.stdin.write(f"{running} {kind}\n")
                    times += json.loads(managers.stdout.readline())
                    settle(server, running)
                cuts = statistics.quantiles(times, n=100, method="inclusive")
                print(
                    f"{jobs} jobs, {running} in {name} at once: {len(times)} rounds, median "
                    f"{cuts[49] * 1e3:.1f} ms, p99 {cuts[98] * 1e3:.1f} ms, most {max(times) * 1e3:.1f} ms"
                )
        incidents = sum(job["incident_count"] for job in server.jobs())
        peak = harness.peak_mb(server.process.pid)
        print(f"  {incidents} incidents on record; the server's peak is {peak:.0f} MB")


if __name__ == "__main__":
    subprocess.run(["cargo", "build", "-q", "--release", "--example", "managers"], check=True)
    harness.allow_descriptors()
    measure(1, 1, ROUNDS)
    print(f"4 bare commits of SQLite: {4e3 / bare_rate():.1f} ms")
    measure(JOBS, RUNNING, CROWDS)
