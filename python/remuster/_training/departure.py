"""Captures the state of a loop that the script has left by `break` or `return`, for a last checkpoint.

Nothing can be written at that moment, because an exception on one rank looks the same from within the loop. So
what is cheap to note is noted then, and the rest is taken when the function returns.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Generator, Iterator

import torch

from remuster._training import generators, parts, weights
from remuster._training.holdings import Holdings
from remuster._training.records import Record


class Steps(Iterator[int]):
    """Shows when a `for` statement ends, even if a progress bar still holds its iterable."""

    def __init__(self, steps: Generator[int, None, None], on_leave: Callable[[], None]) -> None:
        self._steps = steps
        self._on_leave = on_leave

    def __next__(self) -> int:
        return next(self._steps)

    def __iter__(self) -> Iterator[int]:
        # `yield from` would close the steps, which another `for` may go on with.
        for step in self._steps:
            try:
                yield step
            except GeneratorExit:
                self._on_leave()
                raise

    def close(self) -> None:
        self._steps.close()


class Departure:
    def __init__(self, holdings: Holdings, total: int, stepped: bool) -> None:
        """This must not wait for the device, or call the script's own objects."""
        self._holdings = holdings
        self._total = total
        self._step = holdings.step
        # If an optimizer has stepped, the step counts. A job that resumes would otherwise apply its update
        # twice.
        self.stepped = stepped
        self._is_within_step = True
        self._sample = weights.sample(self._tensors())
        self._note_place()

    def _note_place(self) -> None:
        self._position = copy.deepcopy(self._holdings.boundaries.position)
        self._generators = generators.capture()
        self._modes = {name: module.modes() for name, module in self._modules()}

    def end_epoch(self) -> None:
        """Note that leaving the loop only ended an epoch, so a job that resumes begins the next one."""
        self._note_place()
        self._is_within_step = False

    def _modules(self) -> list[tuple[str, parts.Module]]:
        return [(n, p) for n, p in self._holdings.parts.items() if isinstance(p, parts.Module)]

    def _tensors(self) -> Iterator[torch.Tensor]:
        yield from weights.named(self._holdings.parts).values()
        for part in self._holdings.parts.values():
            if isinstance(part, parts.Optimizer):
                yield from part.split()[1]

    def is_intact(self) -> bool:
        """Whether the weights are unchanged. After its loop a script may load its best weights, or convert them."""
        return not weights.differ(self._sample, weights.sample(self._tensors()))

    def step(self, updated_unseen: bool) -> int:
        return self._step + (self._is_within_step and (self.stepped or updated_unseen))

    def record(self, step: int, world_size: int) -> Record:
        note = (
            f"the loop was left within step {self._step}, which is exact only if that was the "
            "first or the last thing in the step, and no registered object changed afterwards"
        )
        ending = step == self._total
        body = self._holdings.boundaries.record(step, world_size, False, ending, [note])[0].open()
        body.update(generators=self._generators, position=vars(self._position))
        for name, modes in self._modes.items():
            body["parts"][name].update(modes)
        return Record.pack(step, world_size, False, body)
