"""What the testbeds have in common: a script that starts and ends a cluster in the cache."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("REMUSTER_CACHE") or Path(sys.prefix).parent)
# Only reached when something has failed, so it can be generous.
TIMEOUT_S = 300
# Whether a missing program may be installed on the machine, which only root can do.
may_install = True

T = TypeVar("T")


def until(condition: Callable[[], T | None], what: str = "a condition", every: float = 0.1) -> T:
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out waiting for {what}")
        time.sleep(every)
    return value


def program(name: str, *packages: str) -> str | None:
    """Finds a program, after installing these of Debian's packages if that is needed and allowed."""
    if may_install and not shutil.which(name) and os.geteuid() == 0 and shutil.which("apt-get"):
        script = 'mkdir -p "$DIR/log" && source "$0" && packages "$@"'
        command = ["bash", "-ec", script, f"{ROOT}/testbed/common.sh", *(packages or [name])]
        env = {**os.environ, "DIR": str(CACHE / "packages")}
        subprocess.run(command, env=env, check=True, stdin=subprocess.DEVNULL)
    return shutil.which(name)


class Testbed:
    def __init__(self, name: str) -> None:
        self.name, self.directory = name, CACHE / name
        self.needs = {"root": os.geteuid() == 0, "apt-get": bool(shutil.which("apt-get"))}

    def obstacle(self) -> str | None:
        """What keeps this machine from running the cluster."""
        lacking = [need for need, is_met in self.needs.items() if not is_met]
        return f"the {self.name} testbed needs {lacking[0]}" if lacking else None

    @contextlib.contextmanager
    def running(self, nodes: int, **settings: str) -> Iterator[None]:
        """`settings` are the variables that the script reads."""
        self.script("down")
        shutil.rmtree(self.directory / "log", ignore_errors=True)
        try:
            self.script("up", nodes, **settings)
            yield
        finally:
            self.script("down")

    def script(self, verb: str, *words: object, **env: str) -> None:
        command = [f"{ROOT}/testbed/{self.name}.sh", verb, str(self.directory), *map(str, words)]
        subprocess.run(command, env={**os.environ, **env}, check=True, stdin=subprocess.DEVNULL)
