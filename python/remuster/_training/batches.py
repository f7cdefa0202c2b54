"""`state.batches`: a loop over any loader that resumes at the batch where it was."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from remuster._training import generators
from remuster._training.loaders import Loaders
from remuster._training.loop import Loop


class Batches:
    """The position in an epoch's batches. It is registered like any other object."""

    def __init__(self) -> None:
        self._loader: Iterable[Any] = ()
        # Being an attribute, this counts as registered, so no warning says that its position would be lost.
        self.dataset: object = None
        self._loaders = Loaders(lambda: [getattr(self._loader, "base_dataloader", self._loader)])
        # How many loops this process has begun, the number of the present one, and its first step.
        self._calls = self._epoch = self._first_step = 0
        self._sought: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        own = {
            "epoch": self._epoch,
            "first_step": self._first_step,
            "loaders": self._loaders.capture(),
        }
        return self._sought or own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sought = state

    def iterate(self, loop: Loop, loader: Any) -> Iterator[Any]:
        epoch = self._calls if loop.epoch is None else loop.epoch
        self._calls, self._loader, self.dataset = (
            self._calls + 1,
            loader,
            getattr(loader, "dataset", None),
        )
        if self._sought is not None and epoch < self._sought["epoch"]:
            return
        is_resumed = self._sought is not None and epoch == self._sought["epoch"]
        first_step = (
            self._sought["first_step"] if self._sought and is_resumed else loop.holdings.step
        )
        self._epoch, self._first_step = epoch, first_step
        if hasattr(loader, "iteration"):
            # Accelerate's loader counts its own passes, and shuffles by that count.
            loader.set_epoch(epoch)
        iterator = None
        with self._loaders.watching():
            for step in loop.steps(first_step + len(loader)):
                if iterator is None:
                    iterator = self._begin(loop, step - first_step)
                yield next(iterator)
            # A loader ends its pass only when it is asked for more.
            for _ in iterator or ():
                break

    def _begin(self, loop: Loop, taken: int) -> Iterator[Any]:
        sought, self._sought, iterators = self._sought, None, []
        if sought is None:
            return iter(self._loader)

        def advance() -> None:
            iterators.append(iter(self._loader))
            for _ in range(taken):
                next(iterators[0])

        before = generators.capture()
        notes = self._loaders.restore(sought["loaders"], taken, advance if taken else None)
        generators.restore(before)
        loop.note_inexact(notes)
        return iterators[0] if iterators else iter(self._loader)
