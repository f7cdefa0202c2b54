"""Runs the workload under a launcher, and times faults by the workload's own log."""

import contextlib
import json
import os
import random
import resource
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

RANKS = 4
HERE = Path(__file__).resolve().parent
TIMEOUT_S = 120


@dataclass(frozen=True)
class Launcher:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    ranks_per_node: int = RANKS
    script: str = "workload.py"


def remuster(*flags: str) -> Launcher:
    return Launcher("remuster", ["remuster", "run", "--max-restarts", "1000", *flags])


REMUSTER_API = Launcher("remuster with the API", remuster().command, script="workload_api.py")
TORCHRUN = Launcher("torchrun", ["torchrun", "--standalone"])
# With its defaults torchrun keeps its store over a restart, and gloo jobs do not come back at all.
TORCHRUN_COLD = Launcher(
    "torchrun, cold",
    [
        *TORCHRUN.command,
        "--max-restarts",
        "1000",
        "--monitor-interval",
        "0.01",
        "--shutdown-timeout",
        "0",
    ],
    {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
)
TORCHRUN_TUNED = Launcher(
    "torchrun, tuned",
    [*TORCHRUN_COLD.command, "--start-method", "fork", "--run-path"],
    # Forked ranks have the launcher's threads: the variable that it sets for them comes too late.
    {**TORCHRUN_COLD.environment, "OMP_NUM_THREADS": "1"},
)
TORCHFT = Launcher(
    "torchft, tuned",
    ["python", str(HERE / "workload_torchft.py")],
    {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
)


class Run:
    def __init__(self, process: "subprocess.Popen[bytes]", directory: Path) -> None:
        self.process = process
        self.directory = directory
        self.pids: dict[int, int] = {}
        # For each attempt and rank, the times at which it finished its steps.
        self.steps: dict[int, dict[int, list[float]]] = {}
        self._offset = 0

    def output(self) -> str:
        return (self.directory / "output").read_text()[-3000:]

    def report(self) -> dict[str, Any]:
        env = {**os.environ, "REMUSTER_HOME": str(self.directory / "home")}
        return dict(json.loads(subprocess.check_output(["remuster", "report", "--json"], env=env)))

    def fresh_lines(self) -> list[bytes]:
        with open(self.directory / "steps.log", "rb") as log:
            log.seek(self._offset)
            text = log.read()
        text = text[: text.rfind(b"\n") + 1]
        self._offset += len(text)
        return text.splitlines()

    def read_log(self) -> None:
        for line in self.fresh_lines():
            attempt, rank, pid, at = line.split()
            self.pids[int(rank)] = int(pid)
            self.steps.setdefault(int(attempt), {}).setdefault(int(rank), []).append(float(at))

    def wait_for_steps(self, count: int, after_attempt: int = -1) -> int:
        """Wait until all ranks of a later attempt have made `count` steps, and return it."""
        deadline = time.monotonic() + TIMEOUT_S
        while time.monotonic() < deadline and self.process.poll() is None:
            self.read_log()
            attempt = max(self.steps, default=-1)
            ranks = self.steps.get(attempt, {})
            if (
                attempt > after_attempt
                and len(ranks) == RANKS
                and min(map(len, ranks.values())) >= count
            ):
                return attempt
            time.sleep(0.05)
        raise RuntimeError(f"the job made no progress:\n{self.output()}")

    def fault(self, rank: int, signal: int, steps_before: int = 60) -> float:
        """Seconds from signalling a rank to the first step that all ranks finish afterwards."""
        attempt = self.wait_for_steps(steps_before)
        struck_at = time.monotonic()
        os.kill(self.pids[rank], signal)
        return self.back_at(attempt) - struck_at

    def back_at(self, lost_attempt: int) -> float:
        attempt = self.wait_for_steps(1, after_attempt=lost_attempt)
        return max(times[0] for times in self.steps[attempt].values())


@contextlib.contextmanager
def running(launcher: Launcher, steps: int = 10**9, arguments: Sequence[str] = ()) -> Iterator[Run]:
    """A workload's `arguments` are its steps, and the pause in each."""
    with tempfile.TemporaryDirectory() as name, open(Path(name, "output"), "wb") as output:
        directory = Path(name)
        (directory / "steps.log").touch()
        process = subprocess.Popen(
            [
                *launcher.command,
                "--nproc-per-node",
                str(launcher.ranks_per_node),
                str(HERE / launcher.script),
                *(arguments or [str(steps), "0.01"]),
            ],
            cwd=directory,
            env={
                **os.environ,
                "REMUSTER_HOME": str(directory / "home"),
                # torchrun's --run-path does not put the script's directory on the path.
                "PYTHONPATH": str(HERE),
                **launcher.environment,
            },
            stdout=output,
            stderr=output,
        )
        try:
            yield Run(process, directory)
        finally:
            process.terminate()
            process.wait()


def free_port() -> int:
    """Below the ports that the kernel hands out, which any connection may take meanwhile."""
    for port in random.sample(range(12_000, 22_000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("no port is free between 12000 and 22000")


def allow_descriptors() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def own_processes(launcher: int) -> list[int]:
    """remuster's launcher and its children, which are the controller and the agent."""
    return [
        launcher,
        *map(int, Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()),
    ]


def descendants(pid: int) -> list[int]:
    threads = Path(f"/proc/{pid}/task").iterdir()
    children = [int(own) for thread in threads for own in (thread / "children").read_text().split()]
    return [*children, *(own for child in children for own in descendants(child))]


def command_line(pid: int) -> bytes:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    return b""


def peak_mb(pid: int) -> float:
    return _megabytes(f"/proc/{pid}/status", "VmHWM")


def memory_mb(pids: list[int], measure: str) -> float:
    """The sum of a line of `smaps_rollup`, such as `Rss` or `Pss`."""
    return sum(_megabytes(f"/proc/{pid}/smaps_rollup", measure) for pid in pids)


def _megabytes(file: str, measure: str) -> float:
    """A zombie has no such line, and no memory."""
    lines = Path(file).read_text().splitlines()
    return sum(int(own.split()[1]) for own in lines if own.startswith(f"{measure}:")) * 1024 / 1e6


def spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.3f} s ({min(seconds):.3f}-{max(seconds):.3f}, n={len(seconds)})"
