"""The command line and environment of a process that was forked from the fork server."""

from __future__ import annotations

import ctypes
import os
import sys
from typing import NoReturn

# The agent pads the fork server's environment with this variable, to leave space for a rank's own variables.
PADDING = "REMUSTER_SHIM_ROOM"


class Process:
    """The command line and environment that this process shows to `ps`."""

    def __init__(self) -> None:
        with open("/proc/self/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        arguments_start, arguments_end, environment_start = map(int, fields[45:48])
        with open("/proc/self/cmdline", "rb") as file:
            self._arguments = file.read().split(b"\0")[:-1]
        self._leading_count = len(self._arguments) - len(sys.argv[1:])
        with open("/proc/self/environ", "rb") as file:
            block = file.read()
        self._environment = dict(
            entry.split(b"=", 1) for entry in block.split(b"\0") if b"=" in entry[1:]
        )
        self._arguments_area = (arguments_start, arguments_end - arguments_start)
        room = f"{PADDING}={os.environ.pop(PADDING)}".encode()
        self._room_area = (environment_start + block.index(room), len(room) + 1)

    def retitle(self, title: str) -> None:
        """Keep the fork server out of `pkill -f train.py`."""
        _overwrite(self._arguments_area, [title.encode()])

    def restart_server(self) -> NoReturn:
        """Begin again with nothing imported. The journal says what to leave out."""
        os.execve(
            sys.executable, [os.fsencode(sys.executable), *self._arguments[1:]], self._environment
        )

    def become_rank(self, arguments: list[bytes], variables: dict[bytes, bytes]) -> None:
        """Take on a rank's variables and script arguments, which may differ between ranks."""
        keep = self._leading_count
        self._arguments[keep:] = arguments
        sys.argv[1:] = map(os.fsdecode, arguments)
        if hasattr(sys, "orig_argv"):
            sys.orig_argv[keep:] = sys.argv[1:]
        os.environb.update(variables)
        _overwrite(self._arguments_area, self._arguments)
        _overwrite(self._room_area, [key + b"=" + value for key, value in variables.items()])

    def restart_cold(self, environment: dict[bytes, bytes], role: bytes) -> NoReturn:
        shim = {b"PYTHONPATH": self._environment[b"PYTHONPATH"], b"REMUSTER_SHIM": role}
        os.execve(
            sys.executable,
            [os.fsencode(sys.executable), *self._arguments[1:]],
            {**environment, **shim},
        )


def _overwrite(area: tuple[int, int], strings: list[bytes]) -> None:
    start, length = area
    if start:
        ctypes.memmove(start, b"\0".join(strings)[: length - 1].ljust(length, b"\0"), length)
