"""Turns a process forked from the fork server into a rank that looks as if it had been started cold."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import os
import signal
import socket
import sys
from typing import NoReturn

from remuster import _rank
from remuster._imports import Journal
from remuster._warm.shelf import Shelf

PR_SET_PDEATHSIG = 1
LAUNCH_BYTES_MAX = 1 << 18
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


def wait_for_launch(fd: int, shelf: Shelf, journal: Journal, process: Process) -> None:
    """Wait for the agent's order, and return as a rank.

    The order holds fields that end in NUL: the page's path, each `NAME=value`, an empty one, then
    the script's arguments. Standard output and error come with it.
    """
    process.retitle("remuster standby")
    _reseed(shelf)
    prctl = ctypes.CDLL(None).prctl
    with socket.socket(fileno=fd) as agent:
        order, outputs, _, _ = socket.recv_fds(agent, LAUNCH_BYTES_MAX, 2)
    if not order:
        os._exit(0)

    os.setsid()
    prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    for target, output in enumerate(outputs, start=1):
        os.dup2(output, target)
        os.close(output)
    page_path, *fields = order.split(b"\0")[:-1]
    divide = fields.index(b"")
    process.become_rank(
        fields[divide + 1 :], dict(field.split(b"=", 1) for field in fields[:divide])
    )

    environment, directory, pid = dict(os.environb), os.getcwd(), os.getpid()

    def on_stale(module: str, reason: str, reloadable: bool) -> None:
        journal.append("refuse", module, reason)
        if reloadable:
            return
        if os.getpid() != pid:
            raise ImportError(
                f"remuster preloaded `{module}`, but {reason}; the next attempt will not"
            )
        # A rank that has imported torch may have joined its peers, and cannot start again without them.
        alone = "torch" not in shelf.taken
        what = "starting this rank again, cold" if alone else "this warm start is void"
        with contextlib.suppress(OSError):
            os.write(2, f"remuster: {what}: `{module}` was preloaded, but {reason}\n".encode())
        if not alone:
            os._exit(os.EX_TEMPFAIL)
        os.chdir(directory)
        process.restart_cold(environment, b"rank:%s:%s" % (page_path, journal.path.encode()))

    shelf.on_stale = on_stale
    # Native libraries complain of leaks unless their objects are collected at exit.
    atexit.register(gc.unfreeze)
    _rank.attach(os.fsdecode(page_path), journal.path, shelf)


def _reseed(shelf: Shelf) -> None:
    """Give this process generators of its own. Python's `random` does so by itself."""
    modules = sys.modules
    # The generators' methods may import their own packages.
    with shelf.lent():
        if "numpy.random" in modules:
            numpy = modules["numpy.random"]
            numpy.mtrand._rand._bit_generator.state = numpy.MT19937().state
        if "torch" in modules:
            modules["torch"].default_generator.seed()
        if "multiprocessing.process" in modules:
            modules["multiprocessing.process"].current_process().authkey = os.urandom(32)
