"""Imports in the fork server the libraries that all ranks can share."""

from __future__ import annotations

import contextlib

from remuster._warm import trial
from remuster._warm.demand import Demand, Request
from remuster._warm.process import Process
from remuster._warm.shelf import Shelf


class SharedImports:
    """Keeps the shelf in step with what the ranks have been seen to import."""

    def __init__(self, demand: Demand, shelf: Shelf, process: Process) -> None:
        self._demand = demand
        self._shelf = shelf
        self._process = process
        self._followed = 0
        shelf.refused = demand.unshared

    def catch_up(self) -> None:
        demand, shelf = self._demand, self._shelf
        while demand.read():
            if shelf.refused.keys() & shelf.batches.keys():
                self._process.restart_server()
            for request in demand.requests[self._followed :]:
                self._follow(request)
            self._followed = len(demand.requests)
            if "torch" in shelf.packages:
                # The training API needs no checks: it reads no conditions, and its dependencies are already
                # loaded.
                for module in demand.apis:
                    with shelf.lent(), contextlib.suppress(Exception):
                        __import__(module)

    def is_partial(self) -> bool:
        """Whether ranks import anything that a standby could load, and this process has not."""
        return any(
            self._shelf.lacks(request.module, request.importer, self._demand.stale)
            for request in self._demand.requests
        )

    def cold_reason(self) -> str | None:
        refused = self._shelf.refused
        if "torch" in refused:
            return f"`torch` cannot be preloaded: {refused['torch']}"
        if self._shelf.batches:
            return None
        notes = (f"`{module}` is imported afresh: {why}" for module, why in refused.items())
        return next(notes, "the script imports no installed library")

    def _follow(self, request: Request) -> None:
        module, shelf = request.module, self._shelf
        if module in shelf.batches:
            conflict = shelf.conflict(shelf.batches[module], request.source.over(self._demand.base))
            if conflict is not None:
                self._refuse(
                    module, f"{conflict} differs between ranks or attempts when it is imported"
                )
                self._process.restart_server()
        elif shelf.lacks(module, request.importer, shelf.refused):
            wanted = request.source.over(self._demand.base)
            reason = trial.in_child(
                lambda refuse: trial.load(module, wanted, shelf, refuse), succeed_me=True
            )
            if reason is not None:
                self._refuse(module, reason)

    def _refuse(self, module: str, reason: str) -> None:
        self._shelf.refused[module] = reason
        self._demand.journal.append("refuse", module, reason)
