"""The fork server's loop. It follows the ranks' journal, and forks standbys when the agent asks.

A request is one socket for each standby. The reply is JSON with `pids`, the `journal` length that
they reflect, and `notes` on what is not preloaded; or with `cold` and a reason instead of `pids`.
"""

from __future__ import annotations

import ast
import contextlib
import gc
import json
import os
import select
import signal
import socket
import sys
from typing import Any, NoReturn

from remuster import _saves
from remuster._imports import ARGUMENTS, CPUS, STREAMS, Journal, changes, conditions
from remuster._warm import standby
from remuster._warm.preload import preload
from remuster._warm.shelf import Shelf, set_variable

# An import that takes longer than this is waiting for something, such as its peers.
IMPORT_TIMEOUT_S = 300
# The kernel passes at most 253 descriptors in a message.
STANDBYS_MAX = 253


def serve(control_fd: int, journal_path: str, rank_variables: list[str]) -> None:
    """Serve until the agent goes. Returns only in a process that is to run the script."""
    process = standby.Process()
    process.retitle("remuster fork-server")
    # Libraries keep the functions that they import, so a rank could not wrap those later.
    _saves.install()
    control = socket.socket(fileno=control_fd)
    library = Library(Journal(journal_path), Shelf(rank_variables), process)
    while True:
        select.select([control], [], [])
        library.catch_up()
        request, fds, _, _ = socket.recv_fds(control, 16, STANDBYS_MAX)
        if not request:
            os._exit(0)
        reply: dict[str, Any] = {"journal": library.offset, "notes": library.notes()}
        cold = library.cold_reason()
        if cold is None:
            # A collection in a rank would otherwise copy every page that holds an object.
            gc.freeze()
            pids, own_fd = _fork_standbys(fds)
            if own_fd is not None:
                control.close()
                standby.wait_for_launch(own_fd, library.shelf, library.journal, process)
                return
            reply["pids"] = pids
        else:
            reply["cold"] = cold
        for fd in fds:
            os.close(fd)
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


class Library:
    """Keeps the shelf in step with what the ranks have been seen to import."""

    def __init__(self, journal: Journal, shelf: Shelf, process: standby.Process) -> None:
        self.journal = journal
        self.shelf = shelf
        self.offset = 0
        self._process = process
        self._conditions = conditions()

    def catch_up(self) -> None:
        while entries := self._read():
            for kind, module, reason in entries:
                if kind == "refuse":
                    self.shelf.refused[module] = reason
                    if module in self.shelf.batches:
                        self._process.restart_server()
            for kind, module, changed in entries:
                if kind == "import":
                    self._follow(module, changed)
                elif kind == "api" and "torch" in self.shelf.packages:
                    # The training API needs no checks: it reads no conditions, and its dependencies are already
                    # loaded.
                    with self.shelf.lent(), contextlib.suppress(Exception):
                        __import__(module)

    def notes(self) -> list[str]:
        return [
            f"`{module}` is imported afresh: {why}" for module, why in self.shelf.refused.items()
        ][:20]

    def cold_reason(self) -> str | None:
        refused = self.shelf.refused
        if "torch" in refused:
            return f"`torch` cannot be preloaded: {refused['torch']}"
        if not self.shelf.batches:
            return next(iter(self.notes()), "the script imports no installed library")
        return None

    def _read(self) -> list[tuple[str, str, Any]]:
        with open(self.journal.path, "rb") as file:
            file.seek(self.offset)
            text = file.read()
        whole = text[: text.rfind(b"\n") + 1]
        self.offset += len(whole)
        return [ast.literal_eval(line.decode()) for line in whole.splitlines()]

    def _follow(self, module: str, changed: dict[str, str | None]) -> None:
        parts = module.split(".")
        if any(".".join(parts[: n + 1]) in self.shelf.refused for n in range(len(parts))):
            return
        wanted = {k: v for k, v in {**self._conditions, **changed}.items() if v is not None}
        batch = self.shelf.batches.get(module)
        if batch is not None:
            conflict = self.shelf.conflict(batch, wanted)
            if conflict is not None:
                self._refuse(
                    module, f"{conflict} differs between ranks or attempts when it is imported"
                )
                self._process.restart_server()
        elif not self.shelf.holds(module) and module not in sys.modules:
            reason, inner = self._try(module, wanted)
            if reason is not None:
                self._refuse(module, reason)
                # The libraries that it had imported by then may be fit to preload, and are often the slow part.
                for name in inner:
                    self._follow(name, changed)

    def _refuse(self, module: str, reason: str) -> None:
        self.shelf.refused[module] = reason
        self.journal.append("refuse", module, reason)

    def _try(self, module: str, wanted: dict[str, str]) -> tuple[str | None, list[str]]:
        """Import in a child. If that goes well, the child carries on as the server.

        Otherwise this process, still clean, returns why not and the libraries met on the way.
        """
        reader, writer = os.pipe()
        # Collections in the child would copy, and go through, all that is already imported.
        gc.freeze()
        child = os.fork()
        if child == 0:
            os.close(reader)
            self._import(module, wanted, writer)
            os.close(writer)
            return None, []
        os.close(writer)
        report = b""
        while not report.endswith(b".\n") and select.select([reader], [], [], IMPORT_TIMEOUT_S)[0]:
            chunk = os.read(reader, 1 << 16)
            if not chunk:
                break
            report += chunk
        os.close(reader)
        lines = report.decode(errors="replace").splitlines()
        if lines[-1:] == ["."]:
            os._exit(0)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        reasons = [line[1:-1] for line in lines if line.startswith("!")]
        inner = [line for line in lines if not line.startswith("!") and line != module]
        return next(iter(reasons), "importing it apart from the script crashed or hung"), inner

    def _import(self, module: str, wanted: dict[str, str], report_fd: int) -> None:
        def say(line: str) -> None:
            os.write(report_fd, line.encode(errors="replace") + b"\n")

        def refuse(reason: str) -> NoReturn:
            say(f"!{reason}.")
            os._exit(0)

        # Any value will do for the rank's variables, since reading one is refused.
        self._enter({**wanted, **dict.fromkeys(self.shelf.rank_variables, "0")})
        script_directory = (
            os.getcwd() if sys.argv[0] == "-m" else os.path.dirname(os.path.realpath(sys.argv[0]))
        )
        # The interpreter adds this entry only just before it runs the script.
        sys.path.insert(0, script_directory)
        try:
            preload(module, self.shelf, refuse, say)
        except Exception as error:
            refuse(f"checking it raised {type(error).__name__}")
        sys.path.remove(script_directory)
        conflict = self.shelf.conflict(self.shelf.batches[module], wanted)
        if conflict is not None:
            refuse(f"the script changes {conflict} before importing it")
        self._enter(self._conditions)
        say(".")

    @staticmethod
    def _enter(wanted: dict[str, str]) -> None:
        for key, value in changes(conditions(), wanted).items():
            if key == CPUS:
                os.sched_setaffinity(0, ast.literal_eval(wanted[key]))
            elif key == ARGUMENTS:
                sys.argv[1:] = ast.literal_eval(wanted[key])
            elif key != STREAMS:
                set_variable(key, value)
