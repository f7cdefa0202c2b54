"""Notices what a script does that a recovery could not repeat, before there has been a fault."""

from __future__ import annotations

import sys
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from remuster._training import packing, parts
from remuster._training.errors import warn
from remuster._training.holdings import Holdings


class Pitfalls:
    def __init__(self, holdings: Holdings, rank: int, world_size: int) -> None:
        self._holdings = holdings
        self._speaks = rank == 0
        self._world_size = world_size
        self.loop_began = False
        self._strangers: dict[int, Any] = {}
        self._collectives_at_update: int | None = None

    def _caution(self, note: str, remedy: str) -> None:
        if self._holdings.marks.caution(note) and self._speaks:
            warn(f"{note}, so a recovery would not be exact; {remedy}")

    def plain_wrappers(self, depth: int) -> list[DistributedDataParallel]:
        """The wrappers among the variables of the frames from `depth` up."""
        found, frame = [], sys._getframe(depth + 1)
        while frame is not None:
            values = list(frame.f_locals.values())
            found += [v for v in values if issubclass(type(v), DistributedDataParallel)]
            frame = frame.f_back  # type: ignore[assignment]
        return found

    def note_plain(self, wrapper: DistributedDataParallel) -> None:
        if self._world_size > 2 and not wrapper.find_unused_parameters:
            self._holdings.marks.caution(
                "a new DistributedDataParallel sums gradients in another order at first; wrap "
                "the model with remuster.ddp"
            )

    def check_registered(self, wrapper: DistributedDataParallel) -> None:
        """A new rank 0 would otherwise give its peers the weights that it has just made up."""
        lacking = {p.data_ptr() for p in wrapper.module.parameters() if p.requires_grad}
        hidden = False
        for part in self._holdings.parts.values():
            if isinstance(part, parts.Module):
                lacking -= {parameter.data_ptr() for parameter in part.target.parameters()}
            elif not isinstance(part, parts.Optimizer) and lacking:
                tensors = packing.dumps(part.state_dict(), lambda _tensor: False)[1]
                lacking -= {tensor.data_ptr() for tensor in tensors}
                hidden |= bool(tensors) and type(part) is parts.Part
        note = f"the weights of {type(wrapper.module).__name__} are not part of the remuster.State"
        remedy = "register the model, as in State(model=model)"
        if lacking and not hidden:
            raise ValueError(f"{note}; {remedy}")
        if lacking:
            self._caution(f"{note}, unless as copies", remedy)

    def note_batch(self, sampler: object, carries_over: bool) -> None:
        """`carries_over` if the sampler has also been used in an earlier step."""
        registered = any(sampler is found for found in self._holdings.marks.targets())
        if registered and not self.loop_began:
            self._caution(
                "a batch is taken before the loop's first step",
                "take each batch within its step, and not ahead or through zip",
            )
        elif carries_over and not registered:
            self._caution(
                "a remuster.Sampler is not part of the remuster.State",
                "register it, as in State(sampler=sampler)",
            )

    def note_update(self, optimizer: object, registered: bool) -> None:
        if not registered:
            self._strangers[id(optimizer)] = optimizer
        kept = self._holdings.marks.kept
        if kept and kept[-1].copies is None and not self._holdings.warned_of_late_collective:
            self._collectives_at_update = _collectives()

    def end_step(self) -> None:
        while self._strangers:
            optimizer = self._strangers.popitem()[1]
            if optimizer.state:
                name = type(optimizer).__name__
                self._caution(
                    f"the optimizer {name} is not part of the remuster.State", "register it"
                )
        before, self._collectives_at_update = self._collectives_at_update, None
        if before is not None and before != _collectives() and self._speaks:
            self._holdings.warned_of_late_collective = True
            warn(
                "a collective comes after the optimizer's step, so a fault just then would go back "
                "to a checkpoint; move it before that step, or pass undo=True to remuster.State"
            )


def _collectives() -> int:
    group: Any = dist.group.WORLD
    return int(group._get_sequence_number_for_group())
