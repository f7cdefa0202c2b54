"""Notices what a script does that a recovery could not repeat, before there has been a fault."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from remuster import _torch
from remuster._training import packing, parts, weights
from remuster._training.errors import RecoveryError, final, warn
from remuster._training.holdings import Holdings
from remuster._training.loader_watch import LoaderWatch

# Capturing a CUDA graph under DDP takes 11 updates before the loop.
WARM_UP_UPDATES_MAX = 16


class Pitfalls:
    def __init__(
        self, holdings: Holdings, rank: int, world_size: int, train: Callable[..., object] | None
    ) -> None:
        self._train = train
        self._updates_before_loop = 0
        self._holdings = holdings
        self._speaks = rank == 0
        self._world_size = world_size
        self.loop_began = False
        self._strangers: dict[int, Any] = {}
        self._collectives_at_update: int | None = None
        self._loaders: LoaderWatch | None = None

    def begin_loop(self) -> None:
        self.close()
        self._loaders = LoaderWatch(self._holdings.boundaries.targets)

    def close(self) -> None:
        if self._loaders is not None:
            self._loaders.close()
            self._loaders = None

    def caution(self, note: str, remedy: str) -> None:
        if self._holdings.boundaries.caution(note) and self._speaks:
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
            self._holdings.boundaries.caution(
                "a new DistributedDataParallel sums gradients in another order at first; wrap "
                "the model with remuster.ddp"
            )

    def check_registered(self, wrapper: DistributedDataParallel) -> None:
        """Require the wrapper's weights to be registered, or a new rank 0 would broadcast freshly initialised
        ones.
        """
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
            self.caution(f"{note}, unless as copies", remedy)

    def note_loose_sampler(self) -> None:
        self.caution(
            "a remuster.Sampler is not part of the remuster.State",
            "register it, as in State(sampler=sampler)",
        )

    def note_update_outside_step(self, optimizer: Any) -> None:
        """Raise if the function trains without `state.steps`, which would leave it unprotected."""
        if self.loop_began or self._updates_before_loop > WARM_UP_UPDATES_MAX:
            return
        # This is how `torch.distributed.checkpoint` has an optimizer allocate its state.
        if all(group.get("lr") == 0 for group in optimizer.param_groups):
            return
        own = {id(weight) for weight in weights.named(self._holdings.parts).values()}
        updated = (id(weight) for group in optimizer.param_groups for weight in group["params"])
        # An evaluation may fit a model of its own.
        if own and own.isdisjoint(updated):
            return
        self._updates_before_loop += 1
        if self._updates_before_loop > WARM_UP_UPDATES_MAX and not self._mentions_steps():
            raise self._loop_missing()

    def check_loop_was_used(self) -> None:
        if self._updates_before_loop and not self.loop_began:
            raise self._loop_missing()

    def _mentions_steps(self) -> bool:
        """Whether the function's source calls `steps`. If so, its loop may follow a phase that is left
        unprotected.
        """
        try:
            return self._train is None or any(
                call in inspect.getsource(self._train) for call in (".steps(", ".batches(")
            )
        except (OSError, TypeError):
            return False

    def _loop_missing(self) -> RecoveryError:
        return final(
            f"`{getattr(self._train, '__name__', 'the function')}` trains without state.steps, so "
            "nothing is saved and a fault would begin it again; loop with `for step in "
            "state.steps(total)`, or remove @remuster.recoverable if a framework owns the loop"
        )

    def note_update(self, optimizer: object, registered: bool) -> None:
        if not registered:
            self._strangers[id(optimizer)] = optimizer
        kept = self._holdings.boundaries.kept
        if kept and kept[-1].copies is None and not self._holdings.warned_of_late_collective:
            self._collectives_at_update = _torch.count_collectives()

    def end_step(self) -> None:
        if self._loaders is not None and self._loaders.end_step():
            if self._loaders.found:
                self.caution(
                    "a DataLoader's position is not part of the remuster.State",
                    "use remuster.Sampler, unless the script skips to state.step by itself",
                )
            self.close()
        while self._strangers:
            optimizer = self._strangers.popitem()[1]
            if optimizer.state:
                name = type(optimizer).__name__
                self.caution(
                    f"the optimizer {name} is not part of the remuster.State", "register it"
                )
        before, self._collectives_at_update = self._collectives_at_update, None
        if before is not None and before != _torch.count_collectives() and self._speaks:
            self._holdings.warned_of_late_collective = True
            warn(
                "a collective comes after the optimizer's step, so a fault just then would go back "
                "to a checkpoint; move it before that step, or pass undo=True to remuster.State"
            )
