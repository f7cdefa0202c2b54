"""Imports in a standby the libraries that each rank needs its own copy of.

A standby is not forked again, and knows which rank it will probably be. So a library may take its
pid, its rank and random numbers here, which it may not in the fork server.
"""

from __future__ import annotations

import os
import signal
from typing import NoReturn

from remuster._warm import trial
from remuster._warm.demand import Demand, Source
from remuster._warm.shelf import Shelf
from remuster._warm.watches import Refuse

# The agent sets these for each rank, but only on some nodes.
PLACEMENT = frozenset({"CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GLOO_SOCKET_IFNAME"})


class OwnImports:
    def __init__(
        self, demand: Demand, shelf: Shelf, local_rank: str, expected: dict[str, str]
    ) -> None:
        self._demand = demand
        self._shelf = shelf
        self._local_rank = local_rank
        self._expected = expected
        self._base = {**demand.base, **expected}
        self._sources: dict[str, list[Source]] = {}
        for request in demand.requests:
            self._sources.setdefault(request.module, []).append(request.source)

    def load_all(self) -> set[str]:
        """Import in the ranks' order. Return the agent's variables that the result depends on."""
        demand, shelf = self._demand, self._shelf
        shelf.is_shared = False
        shelf.unknown_variables = shelf.rank_variables - self._expected.keys()
        shelf.refused = dict(demand.stale)
        read: set[str] = set()
        for request in demand.requests:
            if shelf.lacks(request.module, request.importer, shelf.refused):
                read |= self._follow(request.module)
        return read & (shelf.rank_variables | PLACEMENT)

    def _follow(self, module: str) -> set[str]:
        def spoil(reason: str) -> NoReturn:
            self._demand.journal.append("spoiled", module, reason)
            os._exit(0)

        # A trial doubles the cost, so there is none until a refusal has cost a whole standby.
        if self._demand.is_risky:
            reason = trial.in_child(lambda refuse: self._load(module, refuse), succeed_me=False)
            if reason is not None:
                self._shelf.refused[module] = reason
                return set()
        signal.alarm(trial.IMPORT_TIMEOUT_S)
        self._load(module, spoil)
        signal.alarm(0)
        return self._shelf.batches[module].reads

    def _load(self, module: str, refuse: Refuse) -> None:
        rank = self._expected.get("RANK")
        sources = self._sources[module]
        own = [source for source in sources if rank is not None and source.rank == rank]
        alike = [source for source in sources if source.local_rank == self._local_rank]
        chosen = (own or alike or sources)[-1]
        trial.load(module, chosen.over(self._base), self._shelf, refuse)
        batch = self._shelf.batches[module]
        for source in sources:
            conflict = self._shelf.conflict(batch, source.over(self._base))
            if conflict is None:
                continue
            if source in own or not own:
                refuse(f"{conflict} differs between ranks or attempts when it is imported")
            # The script has worked this out from its place, in a way that cannot be seen.
            batch.reads |= self._expected.keys()
