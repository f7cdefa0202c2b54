"""What a process keeps from one generation to the next."""

from __future__ import annotations

from typing import TYPE_CHECKING

from remuster._training import parts
from remuster._training.boundaries import Boundaries

if TYPE_CHECKING:
    from remuster._training.restoring import Restored


class Holdings:
    def __init__(self, replicated: bool, undo: bool | None) -> None:
        self.parts: dict[str, parts.Part] = {}
        self.boundaries = Boundaries(self.parts, undo)
        self.may_be_replicated = replicated
        self.step = 0
        # The state has been restored, or there was nothing to restore it from.
        self.begun = False
        # One of `layouts`, once that is known.
        self.layout: str | None = None
        # The restored state, until the script is back at the loop where it was saved. That may take several
        # calls.
        self.restored: Restored | None = None
        # The number of calls of the training function that have returned, and of `epochs` loops that they
        # began.
        self.calls = self.epoch_loops = 0
        self.warned_of_late_collective = False

    def register(self, new: dict[str, parts.Part]) -> bool:
        """Add objects to the state, and return whether any of them was restored."""
        known = self.parts
        new = {n: p for n, p in new.items() if n not in known or known[n].target is not p.target}
        if self.restored is None or not new:
            known.update(new)
            return False
        self.restored.load(new, self)
        return True
