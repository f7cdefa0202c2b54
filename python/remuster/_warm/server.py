"""The fork server's loop. It follows the ranks' journal, and forks standbys when the agent asks.

A request is one socket for each standby. The reply is JSON, which the agent's `warm/mod.rs` describes.
"""

from __future__ import annotations

import gc
import json
import os
import select
import socket

# What is unused here is loaded so that no rank has to.
from remuster import _ending, _inspection, _launchers, _saves, _steps  # noqa: F401
from remuster._imports import Journal
from remuster._warm import standby
from remuster._warm.demand import Demand
from remuster._warm.process import Process
from remuster._warm.shared import SharedImports
from remuster._warm.shelf import Shelf

# The kernel passes at most 253 descriptors in a message.
STANDBYS_MAX = 253


def serve(control_fd: int, journal_path: str, rank_variables: list[str]) -> None:
    """Serve until the agent goes. Returns only in a process that is to run the script."""
    process = Process()
    process.retitle("remuster fork-server")
    # Libraries keep the functions that they import, so a rank could not wrap those later.
    _saves.install()
    control = socket.socket(fileno=control_fd)
    demand = Demand(Journal(journal_path))
    shelf = Shelf(rank_variables)
    imports = SharedImports(demand, shelf, process)
    while True:
        select.select([control], [], [])
        imports.catch_up()
        request, fds, _, _ = socket.recv_fds(control, 16, STANDBYS_MAX)
        if not request:
            os._exit(0)
        cold, partial = imports.cold_reason(), imports.is_partial()
        pids: list[int] = []
        if cold is None or partial:
            # A collection in a rank would otherwise copy every page that holds an object.
            gc.freeze()
            pids, own_fd = _fork_standbys(fds)
            if own_fd is not None:
                control.close()
                standby.wait_for_launch(own_fd, shelf, demand, process)
                return
        for fd in fds:
            os.close(fd)
        reply = {"journal": demand.offset, "pids": pids, "cold": cold, "partial": partial}
        control.send(json.dumps(reply).encode())


def _fork_standbys(fds: list[int]) -> tuple[list[int], int | None]:
    """Returns the pids in the server, and its own socket in each standby.

    They are forked through a go-between that exits, which makes them children of the agent.
    """
    reader, writer = os.pipe()
    go_between = os.fork()
    if go_between == 0:
        os.close(reader)
        for fd in fds:
            pid = os.fork()
            if pid == 0:
                for other in {writer, *fds} - {fd}:
                    os.close(other)
                return [], fd
            os.write(writer, b"%d " % pid)
        os._exit(0)
    os.close(writer)
    os.waitpid(go_between, 0)
    with open(reader, "rb") as pids:
        return [int(pid) for pid in pids.read().split()], None
