"""Starts the cluster of `slurm.sh`, and runs Slurm's commands on it."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

from base import Testbed, until

NODES = 4


class Slurm(Testbed):
    def __init__(self) -> None:
        super().__init__("slurm")
        self.env = {"SLURM_CONF": str(self.directory / "state/slurm.conf")}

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
