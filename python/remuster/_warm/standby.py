"""Turns a process forked from the fork server into a rank that looks as if it had been started cold."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import json
import os
import signal
import socket
import sys

from remuster import _rank
from remuster._warm import late
from remuster._warm.demand import Demand
from remuster._warm.own import OwnImports
from remuster._warm.process import Process
from remuster._warm.remarks import Remarks
from remuster._warm.shelf import Shelf

PR_SET_PDEATHSIG = 1
LAUNCH_BYTES_MAX = 1 << 18


def wait_for_launch(fd: int, shelf: Shelf, demand: Demand, process: Process) -> None:
    """Carry out the agent's orders, and return as a rank.

    An order holds fields that end in NUL. It begins with `prepare` and a local rank, or with `launch` and
    the paths of the page and of the remarks. Then come each `NAME=value`, an empty field, and the script's
    arguments. Standard output and error come with a launch.
    """
    process.retitle("remuster standby")
    _reseed(shelf)
    prctl = ctypes.CDLL(None).prctl
    with socket.socket(fileno=fd) as agent:
        while True:
            order, outputs, _, _ = socket.recv_fds(agent, LAUNCH_BYTES_MAX, 2)
            if not order:
                os._exit(0)
            verb, *fields = order.split(b"\0")[:-1]
            if verb == b"launch":
                break
            # An import would not notice that the agent has gone.
            prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
            local_rank, *assignments = map(os.fsdecode, fields[:-1])
            process.retitle("remuster importing")
            expected = dict(assignment.split("=", 1) for assignment in assignments)
            read = OwnImports(demand, shelf, local_rank, expected).load_all()
            gc.freeze()
            agent.send(json.dumps(sorted(read)).encode())
            process.retitle(f"remuster standby {local_rank}")

    os.setsid()
    prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    for target, output in enumerate(outputs, start=1):
        os.dup2(output, target)
        os.close(output)
    page_path, remarks_path, *fields = fields
    divide = fields.index(b"")
    process.become_rank(
        fields[divide + 1 :], dict(field.split(b"=", 1) for field in fields[:divide])
    )

    environment, directory, pid = dict(os.environb), os.getcwd(), os.getpid()
    journal = demand.journal
    remarks = Remarks(os.fsdecode(remarks_path), shelf)

    def on_stale(module: str, reason: str, reloadable: bool) -> None:
        journal.append("stale", module, reason)
        shelf.refused[module] = reason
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
        remarks.cold(f"started again: `{module}` was preloaded, but {reason}")
        os.chdir(directory)
        process.restart_cold(environment, b"rank:%s:%s" % (page_path, journal.path.encode()))

    shelf.on_stale = on_stale
    shelf.on_afresh = remarks.note_import
    shelf.requested = {request.module for request in demand.requests}
    late.watch_writes(shelf, demand)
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
