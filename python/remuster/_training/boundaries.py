"""The step boundaries that this rank can go back to.

A step is committed when every rank has finished it. Survivors may have applied its update by the
time that a peer dies short of that. So a small state is copied at each boundary, and such a step
is undone. A large one is not, and a rank holds it only until its next update begins.
"""

from __future__ import annotations

import ctypes
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from remuster import _torch
from remuster._training import generators, packing, parts, weights
from remuster._training.buckets import GradientOrder
from remuster._training.position import Position
from remuster._training.records import Record

# Two copies are kept. Beyond this size they cost more than the rare step that they save.
UNDO_BYTES_MAX = 32 << 20

PLAIN = (torch.Tensor, torch.nn.Parameter)

Replicated = dict[str, list[torch.Tensor]]


@dataclass
class Boundary:
    record: Record
    slot: str
    replicated: Replicated
    copies: Copies | None = None
    frames: dict[str, Any] | None = None
    # Without copies, this fingerprint shows whether the replicated state has changed since the boundary.
    witness: tuple[int, int] = (0, 0)

    def digest(self) -> int:
        return packing.digest(self.tensors() if self.copies is None else self.copies.tensors)

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensors in self.replicated.values() for tensor in tensors]

    def observe(self) -> tuple[int, int]:
        """Fingerprint the replicated state. Versions miss a change through `.data`, so a few tensors are sampled."""
        few = [own[i] for own in self.replicated.values() if own for i in (0, len(own) // 2, -1)]
        return sum(map(_torch.version_of, self.tensors())), packing.digest(few)


class Boundaries:
    def __init__(self, registered: dict[str, parts.Part], undo: bool | None) -> None:
        self._parts = registered
        self._undo = undo
        # The last two boundaries, oldest first.
        self.kept: list[Boundary] = []
        # No optimizer, and no peer's copy, has touched the replicated state since the last boundary.
        self.intact = False
        self._stepped: set[int] = set()
        self._optimized = False
        self._gradients: dict[str, object] = {}
        self._scales: list[tuple[GradScaler, torch.Tensor | float]] = []
        # The last step left no gradients for a later one to use.
        self.is_settled = True
        # The record that was taken after the last forward pass, if there is no undo.
        self.within: Record | None = None
        # The fields from here on are stored in each record. Cautions say why a recovery would not be exact.
        self._cautions: list[str] = []
        # Doubts are cautions that apply only to the current boundary.
        self.doubts: list[str] = []
        self.finiteness = weights.Finiteness(registered)
        self.position = Position()
        # A running checksum that takes in one weight after each step. It reveals that a dead rank had diverged.
        self._trail = 0
        # The order of the gradients of each DDP wrapper that the script has built once and for all, by its id.
        self.orders: dict[int, GradientOrder] = {}

    def caution(self, note: str) -> bool:
        """Add a caution, and return whether it is new."""
        new = note not in self._cautions
        self._cautions += [note] * new
        return new

    def resume(self, record: Record) -> list[str]:
        """Take up a restored record, and return its cautions. Those that still apply will be raised again."""
        body = record.open()
        self.position, self._cautions = Position(**body["position"]), []
        self._optimized, self._trail, self.within = body["optimized"], body["trail"], None
        self.doubts, self.finiteness.accepted = [], body.get("nonfinite")
        return list(body["cautions"])

    def note_update(self, optimizer: object) -> bool:
        """Returns whether the optimizer is registered, or is within an object that is."""
        self._stepped.add(id(optimizer))
        self._optimized, self.intact = True, False
        return any(optimizer is found for found in self.targets())

    def targets(self) -> Iterator[object]:
        """The registered objects, and then their attributes."""
        yield from (part.target for part in self._parts.values())
        for part in self._parts.values():
            yield from getattr(part.target, "__dict__", {}).values()

    def extend_trail(self, step: int) -> None:
        for name in sorted(self._parts):
            part = self._parts[name]
            if isinstance(part, parts.Module) and part.weights:
                self._trail = packing.glance(part.weights[step % len(part.weights)], self._trail)

    def has_stepped(self) -> bool:
        """Whether an optimizer's `step` has been called since the last boundary."""
        return bool(self._stepped)

    def has_optimizer(self) -> bool:
        return self._optimized or bool(self._optimizers())

    def leave_boundary(self) -> None:
        """Begin a step. With no optimizer to watch, the weights must be assumed to change from here on."""
        self.intact &= self.has_optimizer()
        scalers = [p.target for p in self._parts.values() if isinstance(p.target, GradScaler)]
        self._scales = [(scaler, _torch.copy_of_scale(scaler)) for scaler in scalers]

    def settle(self) -> None:
        """Update `is_settled` at the end of a step."""
        self.is_settled = self._is_settled()

    def _is_settled(self) -> bool:
        stepped, self._stepped = self._stepped, set()
        optimizers = self._optimizers()
        if not stepped:
            # A scaler that skips an update lowers its scale.
            skipped = any(scaler.get_scale() < float(before) for scaler, before in self._scales)
            return skipped or not (self._optimized or optimizers)
        if len(optimizers) < 2:
            return True
        waiting = False
        for name, part in optimizers.items():
            gradients = [p.grad for p in part.parameters() if p.grad is not None]
            now = [(gradient.data_ptr(), _torch.version_of(gradient)) for gradient in gradients]
            if id(part.target) in stepped or not now:
                self._gradients[name] = now
            waiting |= self._gradients.get(name) != now
        return not waiting

    def _optimizers(self) -> dict[str, parts.Optimizer]:
        return {n: part for n, part in self._parts.items() if isinstance(part, parts.Optimizer)}

    def record(
        self,
        step: int,
        world_size: int,
        within: bool = False,
        ending: bool = False,
        cautions: Sequence[str] = (),
    ) -> tuple[Record, Replicated]:
        """Build this rank's record. `ending` marks the end of a loop, as opposed to the start of the next one."""
        entries, replicated, groups = {}, {}, {}
        for name, part in self._parts.items():
            try:
                entries[name], replicated[name] = part.split()
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise TypeError(f"`{name}` holds what cannot be saved: {error}") from error
            if isinstance(part, parts.Optimizer):
                groups[name] = part.groups(self._parts)
        body = {
            "generators": generators.capture(),
            "parts": entries,
            "groups": groups,
            "ending": ending,
            "cautions": [*self._cautions, *self.doubts, *cautions],
            "nonfinite": self.finiteness.accepted,
            "position": vars(self.position),
            "optimized": self._optimized,
            "trail": self._trail,
            "orders": [own.order for own in self.orders.values()],
        }
        return Record.pack(step, world_size, within, body), replicated

    def replicated(self) -> Replicated:
        return {name: part.split()[1] for name, part in self._parts.items()}

    def digest(self) -> int:
        return packing.digest(
            tensor for tensors in self.replicated().values() for tensor in tensors
        )

    def slot_for(self, step: int) -> str:
        """The keeper's slot that does not hold the boundary before this one."""
        earlier = [boundary.slot for boundary in self.kept if boundary.record.step < step]
        return "1" if earlier[-1:] == ["0"] else "0"

    def take(self, record: Record, replicated: Replicated) -> Boundary:
        self.kept = [boundary for boundary in self.kept if boundary.record.step < record.step]
        boundary = Boundary(record, self.slot_for(record.step), replicated)
        spare = self.kept.pop(0).copies if len(self.kept) == 2 else None
        tensors = boundary.tensors()
        if spare is not None and spare.refresh(tensors):
            boundary.copies = spare
        elif self._wants_undo(tensors):
            boundary.copies = Copies(tensors)
        if boundary.copies is not None:
            boundary.frames = {name: part.frame() for name, part in self._parts.items()}
        else:
            boundary.witness = boundary.observe()
        self.kept.append(boundary)
        self.intact = True
        return boundary

    def _wants_undo(self, tensors: list[torch.Tensor]) -> bool:
        if any(map(packing.is_sharded, tensors)):
            return False
        if self._undo is not None:
            return self._undo
        return sum(tensor.nbytes for tensor in tensors) <= UNDO_BYTES_MAX

    def held(self) -> dict[int, Boundary]:
        """The boundaries whose replicated state this rank has, by step."""
        held = {
            boundary.record.step: boundary for boundary in self.kept if boundary.copies is not None
        }
        last = self.kept[-1] if self.kept and self.intact else None
        if last is not None and last.copies is None and last.witness == last.observe():
            held[last.record.step] = last
        return held

    def roll_back(self, step: int) -> Record:
        boundary = self.held()[step]
        body = boundary.record.open()
        for name in self._parts.keys() - body["parts"].keys():
            del self._parts[name]
        if boundary.copies is not None:
            boundary.copies.put_back()
        for name, entry in body["parts"].items():
            part = self._parts[name]
            if isinstance(part, parts.Optimizer):
                part.regroup(body["groups"][name], self._parts)
            part.undo(
                entry,
                boundary.replicated[name],
                part.frame() if boundary.frames is None else boundary.frames[name],
            )
        boundary.witness = boundary.observe()
        return boundary.record

    def forget_gradients(self) -> None:
        self._stepped.clear()
        self.is_settled = True
        for part in self._parts.values():
            if isinstance(part, (parts.Module, parts.Optimizer)):
                part.target.zero_grad(set_to_none=True)
            elif isinstance(part.target, GradScaler):
                _torch.forget_unscaling(part.target)


class Copies:
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._originals = tensors
        self.tensors = [tensor.detach().clone() for tensor in tensors]
        # For tensors this small, torch would take longer to dispatch a copy than to make it.
        plain = all(
            type(t) in PLAIN and t.is_cpu and t.layout == torch.strided and t.is_contiguous()
            for t in tensors
        )
        self._targets = [copy.data_ptr() for copy in self.tensors] if plain else None
        self._kinds = self._kinds_of(tensors)

    def _kinds_of(self, tensors: list[torch.Tensor]) -> list[Any]:
        if self._targets is None:
            return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        return [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]

    def refresh(self, tensors: list[torch.Tensor]) -> bool:
        """Take the present values, if these are the same tensors as before."""
        if self._kinds_of(tensors) != self._kinds:
            return False
        self._originals = tensors
        if self._targets is None:
            _torch.copy_all(self.tensors, tensors)
        else:
            for target, (source, length) in zip(self._targets, self._kinds):
                ctypes.memmove(target, source, length)
        return True

    def put_back(self) -> None:
        _torch.copy_all(self._originals, self.tensors)
