"""Tells the agent when a rank turns out to be a launcher. The other end is the agent's `wrapper.rs`.

A torchrun, or anything that uses its library as `accelerate launch` does, becomes an agent of the job.
"""

from __future__ import annotations

import os
import sys

from remuster._imports import after_load, is_import, resolve

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any

NUMA_BINDINGS = {
    "node": "Node",
    "socket": "Socket",
    "exclusive": "Exclusive",
    "core-complex": "CoreComplex",
}


class LauncherWatch:
    """A finder that hooks launchers as they are imported."""

    is_remuster = True

    def __init__(self, agent: int) -> None:
        self._agent = agent
        self._hooks = {
            "torch.distributed.launcher.api": self._hook_torchrun,
            "jax.distributed": self._hook_jax,
        }

    def install(self) -> None:
        for name in self._hooks.keys() & sys.modules.keys():
            self._hooks.pop(name)(sys.modules[name])
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name not in self._hooks or not is_import(0):
            return None
        return after_load(resolve(name, path), self._hooks[name])

    def _call(self, request: object) -> tuple[socket.socket, Any]:
        """Returns the agent's answer, which is None if it has hung up."""
        import json
        import socket

        connection, line = socket.socket(socket.AF_UNIX), b""
        try:
            connection.connect(f"\0remuster-launchers-{self._agent:016x}")
            connection.sendall(json.dumps(request).encode() + b"\n")
            # What follows the first line is for the new agent to read.
            while (byte := connection.recv(1)) not in (b"", b"\n"):
                line += byte
        except OSError:
            line = b""
        return connection, json.loads(line or "null")

    def _hook_torchrun(self, api: Any) -> None:
        plain = api.launch_agent

        def launch_agent(
            config: Any, entrypoint: Any, args: list[Any], *more: Any, **named: Any
        ) -> Any:
            # A function can only be run by this process's own children.
            if isinstance(entrypoint, str):
                connection, program = self._call({"torchrun": _describe(config, entrypoint, args)})
                with connection:
                    if program is not None:
                        return _run_agent(program, connection.fileno())
            return plain(config, entrypoint, args, *more, **named)

        api.launch_agent = launch_agent

    def _hook_jax(self, distributed: Any) -> None:
        import functools

        plain = distributed.initialize

        @functools.wraps(plain)
        def initialize(coordinator_address: str | None = None, *args: Any, **named: Any) -> Any:
            address = coordinator_address or os.environ.get("JAX_COORDINATOR_ADDRESS", "")
            if address.endswith(f":{os.environ.get('MASTER_PORT')}"):
                self._call("vacate_port")[0].close()
            return plain(coordinator_address, *args, **named)

        distributed.initialize = initialize


def _describe(config: Any, entrypoint: str, args: list[Any]) -> dict[str, Any]:
    words = [entrypoint, *map(str, args)]
    is_python = entrypoint == sys.executable and words[1:2] == ["-u"]
    # For a torchrun that is told nothing of nodes, the agent decides whether it has the job's.
    is_torchrun = os.path.basename(sys.argv[0]) in ("torchrun", "run.py")
    own_flags = sys.argv[: len(sys.argv) - len(args) + 2 * is_python]
    states_nodes = "PET_NNODES" in os.environ or any(
        flag.startswith(("--nn", "--stand")) for flag in own_flags
    )
    numa = getattr(config, "numa_options", None)
    return {
        "command": [list(os.fsencode(word)) for word in words],
        "python_words": (4 if words[2:3] == ["-m"] else 3) if is_python else 0,
        "ranks": config.nproc_per_node,
        "is_alone": config.max_nodes == 1 if states_nodes or not is_torchrun else None,
        "virtual_local_rank": getattr(config, "virtual_local_rank", False),
        "numa_binding": numa and NUMA_BINDINGS[numa.affinity_mode.value],
    }


def _run_agent(program: str, fd: int) -> dict[int, Any]:
    import signal
    import subprocess

    command = ["remuster", "agent", "--launcher-fd", str(fd)]
    with subprocess.Popen(command, executable=program, pass_fds=[fd]) as agent:
        endings = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        before = [
            signal.signal(ending, lambda number, _: agent.send_signal(number)) for ending in endings
        ]
    for ending, handler in zip(endings, before):
        signal.signal(ending, handler)
    if agent.returncode:
        sys.exit(1)
    return {}
