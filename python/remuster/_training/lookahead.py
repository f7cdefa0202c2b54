"""Makes a batch that a script takes from a `Sampler` ahead of its step come back after a fault.

Such a script takes its first batches before the loop, and at any boundary it holds as many as that:
the last that it took. So the record lists those, with the generators as they were at each. When the
script takes its first batches again on its way back to the loop, it is given the ones that it held.

An evaluation may draw on the same sampler in between. It runs without gradients, so batches that
are taken with and without them are listed apart.
"""

from __future__ import annotations

import threading
from collections import deque
from typing import TYPE_CHECKING, Any

import torch

from remuster._training import generators, packing, parts
from remuster._training.errors import final
from remuster._training.holdings import Holdings
from remuster._training.priming import Priming

if TYPE_CHECKING:
    from remuster._training.pitfalls import Pitfalls
    from remuster._training.sampler import Sampler

# Each listed batch adds a copy of the generators to the record. Further batches are replayed without theirs.
LISTED_MAX = 8

# A batch's position, the samples in all ranks' batches together, and the generators.
Take = tuple[int, int, dict[str, Any]]
# For each gradient mode (off, on): the number of batches taken outside steps, and that many of the latest.
Ahead = tuple[tuple[int, tuple[Take, ...]], ...]


class Trace:
    """What one entry of the training function has taken from one sampler."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.lead = [0, 0]
        self.recent: list[deque[Take]] = [deque(maxlen=LISTED_MAX) for _ in range(2)]
        self.in_steps = [0, 0]
        # How many batches the step before had taken with gradients, and the total by then.
        self.last_step: tuple[int, int] | None = None
        # How many more samples the replayed batches hold than they did, after a change of world size.
        self.growth = 0
        # The number of loops begun and the gradient mode when the last batch was replayed.
        self.replayed_at: tuple[int, bool] | None = None

    def ahead(self) -> Ahead:
        def held(mode: int) -> tuple[Take, ...]:
            # A script may fetch its first batch with gradients and later ones without.
            source = mode if self.in_steps[mode] or not self.in_steps[1 - mode] else 1 - mode
            return tuple(self.recent[source])[-self.lead[mode] :] if self.lead[mode] else ()

        return tuple((self.lead[mode], held(mode)) for mode in range(2)) if any(self.lead) else ()


class Lookahead:
    def __init__(self, holdings: Holdings, pitfalls: Pitfalls) -> None:
        self._holdings = holdings
        self._pitfalls = pitfalls
        self._traces: dict[int, Trace] = {}
        self._thread = threading.current_thread()
        self._loops = 0
        self._priming: Priming | None = None
        self._misuse: str | None = None
        self._torch_generator = b""

    def trace(self, sampler: Sampler) -> Trace | None:
        """Return the sampler's trace, or None if the sampler is not part of the state."""
        if id(sampler) not in self._traces:
            if not any(sampler is found for found in self._holdings.boundaries.targets()):
                return None
            self._traces[id(sampler)] = Trace(sampler)
        return self._traces[id(sampler)]

    def ahead(self, sampler: Sampler) -> Ahead | None:
        """The batches that the script holds from `sampler`, or None while the restored list is still valid."""
        if self._holdings.restored is not None:
            return None
        trace = self._traces.get(id(sampler))
        return trace.ahead() if trace else ()

    def take(self, trace: Trace, restored: Ahead, whole: int, in_step: bool) -> None:
        """Call this before a batch is fetched. It may move the sampler back."""
        if threading.current_thread() is not self._thread:
            # An error here would only leave the loop waiting for its batch.
            self._misuse = (
                "another thread takes batches from a remuster.Sampler, so a recovery would skip "
                "those that it had fetched ahead; use sampler.loader(num_workers=...), or take the "
                "first batch before the loop and each next one within a step"
            )
            return
        mode = torch.is_grad_enabled()
        if in_step:
            trace.in_steps[mode] += 1
            if self._priming is not None:
                self._priming.note_take((id(trace), mode))
        else:
            trace.lead[mode] += 1
            if self._holdings.restored is not None and restored:
                self._replay(trace, mode, *restored[mode], whole)
        if any(trace.lead):
            trace.recent[mode].append((trace.sampler.position, whole, self._capture()))

    def _replay(
        self, trace: Trace, mode: bool, lead: int, held: tuple[Take, ...], whole: int
    ) -> None:
        index = len(held) - 1 - (lead - trace.lead[mode])
        if not held or index >= len(held):
            return
        # Only the last batches before the loop are still held when it begins.
        if trace.replayed_at != (self._loops, mode):
            trace.replayed_at, trace.growth = (self._loops, mode), 0
        position, whole_before, states = held[max(index, 0)]
        trace.sampler.position = max(position + min(index, 0) * whole_before, 0) + trace.growth
        trace.growth += whole - whole_before
        if index >= 0:
            generators.restore(states)
            for name, part in self._own_generators():
                if name in states["own"]:
                    data = states["own"][name]
                    part.load_state_dict(packing.from_bytes(data, "uint8", [len(data)], "cpu"))

    def _own_generators(self) -> list[tuple[str, parts.Part]]:
        return [(n, p) for n, p in self._holdings.parts.items() if isinstance(p, parts.Generator)]

    def _capture(self) -> dict[str, Any]:
        states = generators.capture()
        # Equal states share one object, which a pickle then stores only once.
        if states["torch"] != self._torch_generator:
            self._torch_generator = states["torch"]
        own = {name: packing.to_bytes(part.state_dict()) for name, part in self._own_generators()}
        return {**states, "torch": self._torch_generator, "own": own}

    def count_loop(self) -> None:
        self._loops += 1

    def arrive(self) -> None:
        """The script is back at its loop, and the samplers are where the record has them."""
        for trace in self._traces.values():
            trace.sampler.position += trace.growth
            trace.growth = 0

    def leads(self) -> dict[int, list[int]]:
        return {key: list(trace.lead) for key, trace in self._traces.items()}

    def end_epoch(self, leads: dict[int, list[int]]) -> None:
        """Reset the counts to `leads`, since the script will not take a finished epoch's batches again."""
        for key, trace in self._traces.items():
            trace.lead = list(leads.get(key, (0, 0)))

    def begin_loop(self) -> None:
        # A job that has resumed has already passed this check, and must not fail it by chance.
        self._priming = Priming() if self._holdings.step == 0 else None

    def end_step(self, is_last: bool) -> None:
        if self._misuse is not None:
            raise final(self._misuse)
        if self._priming is not None and self._priming.end_step(is_last):
            priming, self._priming = self._priming, None
            priming.judge(self._pitfalls)
        doubts = self._holdings.boundaries.doubts = []
        for trace in self._traces.values():
            if trace.lead[False] and not trace.in_steps[False]:
                doubts.append(
                    "a batch was taken before the loop without gradients; that is exact "
                    "unless the script keeps it, as it would a fixed batch for evaluation"
                )
            if trace.lead[True]:
                usual, before = trace.last_step or (trace.in_steps[True], 0)
                taken = trace.in_steps[True] - before
                trace.last_step = taken, trace.in_steps[True]
                if taken > usual > 0:
                    doubts.append(
                        f"step {self._holdings.step - 1} took more batches than the one before; "
                        "that is exact unless it took them after the one that it fetched ahead"
                    )
