"""What a process keeps from one epoch to the next."""

from __future__ import annotations

from remuster._training import parts
from remuster._training.marks import Marks


class Holdings:
    def __init__(self, replicated: bool, undo: bool | None) -> None:
        self.parts: dict[str, parts.Part] = {}
        self.marks = Marks(self.parts, undo)
        self.may_be_replicated = replicated
        self.step = 0
        # It has been restored, or found to have nothing to restore from.
        self.begun = False
        # One of `layouts`, once that is known.
        self.layout: str | None = None
