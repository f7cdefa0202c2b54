"""Finds a plain `DataLoader` that a loop draws on, whose position no recovery can restore."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import dataloader

# Watching ends after this many steps, so later steps pay nothing for it.
STEPS = 3


class LoaderWatch:
    """Watches for an iterator that is used in several steps. An evaluation's is not, and has no position to lose."""

    def __init__(self, registered: Callable[[], Iterable[object]]) -> None:
        self._registered = registered
        self._steps = 0
        self._first_used_at: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.found = False
        self._next = original = dataloader._BaseDataLoaderIter.__next__

        def note_and_next(iterator: Any) -> Any:
            self._note(iterator)
            return original(iterator)

        self._wrapper = note_and_next
        setattr(dataloader._BaseDataLoaderIter, "__next__", note_and_next)  # noqa: B010

    def _note(self, iterator: Any) -> None:
        if self._first_used_at.setdefault(iterator, self._steps) == self._steps:
            return
        batches = getattr(iterator, "_index_sampler", None)
        sources = [iterator._dataset, batches, getattr(batches, "sampler", None)]
        # torchdata's iterators have a state, and so may a dataset or sampler of the script's own.
        is_restored = (
            hasattr(iterator, "state_dict")
            or type(iterator._dataset).__module__.startswith("remuster.")
            or not {id(s) for s in sources if s is not None}.isdisjoint(map(id, self._registered()))
        )
        self.found |= not is_restored

    def end_step(self) -> bool:
        """Count a step, and return whether the watch is over."""
        self._steps += 1
        return self.found or self._steps == STEPS

    def close(self) -> None:
        if dataloader._BaseDataLoaderIter.__next__ is self._wrapper:
            setattr(dataloader._BaseDataLoaderIter, "__next__", self._next)  # noqa: B010
