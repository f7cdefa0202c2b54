"""Starts the cluster of `slurm.sh`, and runs Slurm's commands on it."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from cluster import CACHE, ROOT, until

SCRIPT = ROOT / "testbed/slurm.sh"
NODES = 4


def obstacle() -> str | None:
    """What keeps this machine from running the cluster."""
    needs = {"root": os.geteuid() == 0, "apt-get": shutil.which("apt-get")}
    return next((f"Slurm needs {name}" for name, found in needs.items() if not found), None)


class Slurm:
    def __init__(self) -> None:
        self.directory = CACHE / "slurm"
        self.env = {"SLURM_CONF": str(self.directory / "state/slurm.conf")}

    @contextlib.contextmanager
    def running(self, **settings: str) -> Iterator["Slurm"]:
        """`settings` are those that the script reads, such as `EXTRA_CONF`."""
        self.script("down")
        shutil.rmtree(self.directory / "log", ignore_errors=True)
        try:
            self.script("up", NODES, **settings)
            yield self
        finally:
            self.script("down")

    def script(self, verb: str, *words: object, **env: str) -> None:
        command = [str(SCRIPT), verb, str(self.directory), *map(str, words)]
        subprocess.run(command, env={**os.environ, **env}, check=True, stdin=subprocess.DEVNULL)

    def call(self, *words: object) -> str:
        return subprocess.check_output(
            list(map(str, words)), env={**os.environ, **self.env}, text=True
        )

    def jobs(self, fields: str = "%i", *flags: str) -> list[str]:
        """Those that have not ended, the oldest first."""
        return self.call(
            "squeue", "--noheader", "--sort=i", f"--format={fields}", *flags
        ).splitlines()

    def kill(self, node: str, noticed: bool = False) -> None:
        """Cuts a node's power. Unless that is `noticed` at once, Slurm takes half a minute."""
        self.script("kill-node", node.removeprefix("node"))
        if noticed:
            self.call("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=killed")

    def boot(self, *nodes: str) -> None:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda node: self.script("start-node", node.removeprefix("node")), nodes))

    def reset(self) -> None:
        """Leaves no job, and all nodes in service."""
        self.script("start-ctld")
        self.boot(*(f"node{number + 1}" for number in range(NODES)))
        self.call("scancel", "--me", "--quiet")
        until(lambda: not self.jobs(), "Slurm's jobs to end")
