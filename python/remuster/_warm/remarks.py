"""Tells the agent what a forked rank did that a warm start should not have to. See its `remarks.rs`."""

from __future__ import annotations

import contextlib

from remuster import _rank
from remuster._warm.shelf import Shelf, reason_for

# A rank that loads this many installed modules before its first step has not started warm. At a few
# milliseconds each, they take about as long as all the rest of a warm restart.
AFRESH_MODULES_MAX = 50


class Remarks:
    def __init__(self, path: str, shelf: Shelf) -> None:
        self._path = path
        self._shelf = shelf
        self._count = 0
        self._outermost = ""

    def cold(self, what: str) -> None:
        """Report that the start is not warm. `what` continues a sentence about the rank."""
        self._write(f"cold {what}")

    def note_import(self, module: str, is_outermost: bool) -> None:
        """Count a module that the rank is importing afresh."""
        if is_outermost:
            self._outermost = module
            if module in self._shelf.refused:
                self._write(f"note `{module}` is imported afresh{self._why()}")
        self._count += 1
        has_stepped = _rank.page is not None and _rank.page[_rank.FIRST_BEAT_NS]
        if self._count == AFRESH_MODULES_MAX and not has_stepped:
            self.cold(f"imported `{self._outermost}` afresh{self._why()}")

    def _why(self) -> str:
        reason = reason_for(self._outermost, self._shelf.refused)
        if reason is not None and self._shelf.is_shared:
            return f": {reason}, and no standby had imported it for this rank"
        return f": {reason}" if reason else ""

    def _write(self, line: str) -> None:
        with contextlib.suppress(OSError), open(self._path, "ab", buffering=0) as file:
            file.write(line.replace("\n", " ").encode(errors="replace") + b"\n")
