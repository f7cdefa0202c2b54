"""What comes of each attempt to write a checkpoint: nothing, an incident, or the job's failure."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from remuster._training.errors import (
    Diverged,
    NotFinite,
    RecoveryError,
    Withheld,
    final,
    is_peer_lost,
    warn,
)
from remuster._training.group import Group
from remuster._training.link import Link

# A disk may stay full for days. After this many failures in a row, only each doubling is reported.
FAILURES_REPORTED = 8


class Outcomes:
    """The results of checkpoint writes. The writer's thread records them, and the training loop checks them."""

    def __init__(self) -> None:
        self._link: Link | None = None
        self._fatal: BaseException | None = None
        # What to raise if no later checkpoint is written.
        self._failure: RecoveryError | None = None
        self._failures_in_a_row = 0
        self._is_finite = True
        self._written: int | None = None

    def begin_generation(self, link: Link | None) -> None:
        self._link, self._fatal, self._failure = link, None, None

    def stop_training(self, group: Group, error: BaseException) -> None:
        if not group.aborted:
            self._fatal = error

    @contextlib.contextmanager
    def of(self, group: Group, step: int, is_attempt: bool) -> Iterator[None]:
        """Record how the block ends. `is_attempt` is False if the checkpoint is being skipped."""
        try:
            yield
        except Exception as error:
            self._note_error(group, step, error)
            raise
        if is_attempt:
            self._failure, self._failures_in_a_row, self._is_finite = None, 0, True
            self._written = step

    def _note_error(self, group: Group, step: int, error: Exception) -> None:
        text = f"the checkpoint of step {step} was not written: {error}"
        if isinstance(error, Diverged) or getattr(error, "is_final", False):
            self.stop_training(group, error)
        elif isinstance(error, NotFinite):
            if self._is_finite:
                self._report(group, "numerics", str(error))
            self._failure, self._is_finite = None, False
        elif isinstance(error, Withheld):
            if group.rank == 0 and step != self._written:
                warn(f"{text}; call state.save() in the step before the one that breaks")
        elif is_peer_lost(error):
            # The peer's fault is the incident, and a restart writes the checkpoint again.
            if not group.aborted:
                self._failure = RecoveryError(text)
        elif not group.aborted:
            self._failure = final(
                f"the last checkpoint, of step {step}, was not written: {error}; fix "
                "checkpoint_dir and run the job again, which resumes from the one before"
            )
            count = self._failures_in_a_row = self._failures_in_a_row + 1
            if count <= FAILURES_REPORTED:
                self._report(group, "checkpoint", text)
            elif count & (count - 1) == 0:
                self._report(group, "checkpoint", f"{text}; that makes {count} in a row")

    def _report(self, group: Group, kind: str, text: str) -> None:
        # Once the group has broken, whichever rank writes does so alone.
        if group.rank > 0 and not group.aborted:
            return
        if self._link is not None:
            self._link.report_problem(kind, text)
        else:
            warn(text)

    def check(self) -> None:
        if self._fatal is not None:
            raise self._fatal

    def check_last(self) -> None:
        self.check()
        if self._failure is not None:
            raise self._failure
