"""Finds a plain `DataLoader` that a loop draws on, whose position no recovery can restore."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from remuster import _torch

# Watching ends after this many steps, so later steps pay nothing for it.
STEPS = 3


class LoaderWatch:
    """Watches for an iterator that is used in several steps. An evaluation's is not, and has no position to lose."""

    def __init__(self, registered: Callable[[], Iterable[object]]) -> None:
        self._registered = registered
        self._steps = 0
        self._first_used_at: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.found = False
        self._next = original = _torch.loader_iterator_class().__next__

        def note_and_next(iterator: Any) -> Any:
            self._note(iterator)
            return original(iterator)

        self._wrapper = note_and_next
        _torch.loader_iterator_class().__next__ = note_and_next

    def _note(self, iterator: Any) -> None:
        if self._first_used_at.setdefault(iterator, self._steps) == self._steps:
            return
        dataset, batches = _torch.sources_of(iterator)
        sources = [dataset, batches, getattr(batches, "sampler", None)]
        # torchdata's iterators have a state, and so may a dataset or sampler of the script's own.
        is_restored = (
            hasattr(iterator, "state_dict")
            or type(dataset).__module__.startswith("remuster.")
            or not {id(s) for s in sources if s is not None}.isdisjoint(map(id, self._registered()))
        )
        self.found |= not is_restored

    def end_step(self) -> bool:
        """Count a step, and return whether the watch is over."""
        self._steps += 1
        return self.found or self._steps == STEPS

    def close(self) -> None:
        if _torch.loader_iterator_class().__next__ is self._wrapper:
            _torch.loader_iterator_class().__next__ = self._next
