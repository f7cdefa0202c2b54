"""The soak's server, its home, and the processes that descend from it."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import harness
from base import until
from server import Server

NODES = [f"n{number}" for number in range(10)]
# Every process inherits this variable, so none is missed and no stranger is struck.
MARK = "SOAK_DIRECTORY"

Json = dict[str, Any]


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    # Of its pod, if it is in one.
    pod: str
    job: str
    node: str
    is_retry: bool

    def __str__(self) -> str:
        return f"{self.name} {self.pid}" + (f" of {self.job} on {self.node}" if self.job else "")


class Site(Server):
    def __init__(self, directory: Path) -> None:
        nodes = ["--local-nodes", str(len(NODES)), "--node-resources", "cpu=4"]
        super().__init__(str(directory / "home"), nodes)
        self.directory = directory
        # The count of threads decides the last bits of a sum, and torchrun's is 1.
        self.env |= {MARK: str(directory), "PYTHONPATH": str(harness.HERE), "OMP_NUM_THREADS": "1"}

    def launch(self) -> None:
        command = ["remuster", "server", "--listen", str(self.port), *self.flags]
        with open(self.directory / "server.log", "ab") as log:
            self.process = subprocess.Popen(command, env=self.env, stderr=log)

        def is_up() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError("the server did not start; see server.log")
            return self.ask("GET", "/readyz") is not None

        until(is_up, "the server", every=0.02)

    def ask(self, method: str, path: str, body: str = "") -> bytes | None:
        """The answer, if it came and was a success."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        with (
            contextlib.closing(connection),
            contextlib.suppress(OSError, http.client.HTTPException),
        ):
            connection.request(method, path, body, {"Authorization": f"Bearer {self.token}"})
            response = connection.getresponse()
            return response.read() if response.status < 300 else None
        return None

    def submit(self, name: str, spec: Json, kind: str = "Job") -> bool:
        """Whether it was acknowledged. It runs in a directory named after its line of work."""
        directory = self.directory / name.partition("-")[0]
        directory.mkdir(exist_ok=True)
        job = {"apiVersion": "remuster.dev/v1alpha1", "kind": kind, "metadata": {"name": name}}
        text = json.dumps({**job, "spec": spec})
        return self.ask("POST", f"/v1/jobs?directory={directory}", text) is not None

    def report(self, name: str) -> Json:
        """Read from the home, so it needs no server. Empty if there is no such job."""
        command = ["remuster", "report", name, "--json"]
        return dict(
            json.loads(subprocess.run(command, env=self.env, capture_output=True).stdout or "{}")
        )

    def _variables(self, pid: int) -> dict[str, str] | None:
        with contextlib.suppress(OSError):
            entries = Path(f"/proc/{pid}/environ").read_text(errors="replace").split("\0")
            variables = dict(entry.partition("=")[::2] for entry in entries)
            return variables if variables.get(MARK) == str(self.directory) else None
        return None

    def processes(self) -> list[Process]:
        found = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if variables := self._variables(pid):
                    name = Path(f"/proc/{pid}/comm").read_text().strip()
                    pod, job, node, tries = (
                        variables.get(f"REMUSTER_{key}", "")
                        for key in ("POD_ID", "JOB", "NODE", "TASK_TRY")
                    )
                    found.append(Process(pid, name, pod, job, node, tries not in ("", "0")))
        # A supervisor has only its pod's id.
        pods = {own.pod: own for own in found if own.job}
        return [
            replace(own, job=pods[own.pod].job, node=pods[own.pod].node) if own.pod in pods else own
            for own in found
        ]

    def send_signal(self, pid: int, number: signal.Signals) -> bool:
        """Whether the process was still there."""
        with contextlib.suppress(ProcessLookupError):
            if self._variables(pid):
                os.kill(pid, number)
                return True
        return False
