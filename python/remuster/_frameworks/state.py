"""The objects that make up a framework's training state, and how they are captured and put back."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn

from remuster import _torch
from remuster._frameworks.attributes import Attributes
from remuster._snapshots import contents
from remuster._snapshots.layout import Capture
from remuster._snapshots.reading import Snapshot
from remuster._training import packing, parts

# An adapter's frozen weights above this size are left out: the script loads them again, as for any checkpoint.
FROZEN_BYTES_MAX = 1 << 20


class State:
    def __init__(self) -> None:
        self.parts: dict[str, parts.Part] = {}
        self._attributes: dict[str, Attributes] = {}
        # The parts of which DDP keeps every rank's copy alike.
        self._shared: set[str] = set()
        # The parts whose large tensors the framework's checkpoints hold.
        self._core: set[str] = set()
        self._model: nn.Module | None = None
        self._is_sharded = False
        self._left_out: set[int] = set()
        self._left_out_digest = 0

    def add_model(
        self,
        model: nn.Module,
        optimizers: Iterable[Any],
        is_replicated: bool,
        has_adapters: bool = False,
    ) -> None:
        sharded = [
            module for module in model.modules() if callable(getattr(module, "reshard", None))
        ]
        # FSDP2 leaves its outermost parameters gathered after an evaluation.
        for module in sharded:
            module.reshard()  # type: ignore[operator]
        self._model, self._is_sharded = model, bool(sharded)
        found = {"model": model, **{f"optimizer {n}": each for n, each in enumerate(optimizers)}}
        self.parts.update((name, parts.wrap(name, target)) for name, target in found.items())
        self._core.update(found)
        self._shared.update(found if is_replicated else ())
        frozen = [p for p in model.parameters() if has_adapters and not p.requires_grad]
        frozen = [p for p in frozen if p.numel() * p.element_size() > FROZEN_BYTES_MAX]
        self._left_out = set(map(id, frozen))
        self._left_out_digest = packing.digest(p for p in frozen if type(p) is nn.Parameter)

    def add(self, name: str, target: Any) -> None:
        if target is not None:
            self.parts[name] = parts.wrap(name, target)

    def add_attributes(self, name: str, target: object, always: Collection[str] = ()) -> None:
        self._attributes[name] = Attributes(target, always)

    def add_members(self, name: str, owner: object) -> None:
        """Add the attributes of a callback or a module, and what it has made of its own, such as averaged weights."""
        self.add_attributes(name, owner)
        known = {id(part.target) for part in self.parts.values()}
        known |= {id(module) for module in self._model.modules()} if self._model else set()
        for attribute, value in getattr(owner, "__dict__", {}).items():
            is_module = isinstance(value, nn.Module) and not any(
                id(m) in known for m in value.modules()
            )
            is_table = (
                isinstance(value, dict)
                and not isinstance(owner, nn.Module)
                and _holds_copies(value)
            )
            is_stateful = not isinstance(value, (nn.Module, type, Iterable)) and all(
                hasattr(type(value), method) for method in ("state_dict", "load_state_dict")
            )
            # A wrapper around one of the optimizers is no state of its own.
            is_known = id(value) in known or (
                is_stateful
                and id(vars(value).get("optimizer")) in known
                and hasattr(value, "param_groups")
            )
            if (is_module or is_table or is_stateful) and not is_known:
                self.add(f"{name}.{attribute}", value)

    def record(self) -> tuple[dict[str, Any], dict[str, list[torch.Tensor]]]:
        """What is small, to be pickled at once, and each part's large tensors."""
        record: dict[str, Any] = {"entries": {}, "groups": {}, "frozen": self._left_out_digest}
        large = {}
        for name, part in self.parts.items():
            if not self._is_sharded:
                part.survey()
            record["entries"][name], large[name] = part.split()
            if isinstance(part, parts.Optimizer):
                record["groups"][name] = part.groups(self.parts)
        record["attributes"] = {name: own.capture() for name, own in self._attributes.items()}
        record["inexact"] = [
            f"`{attribute}` of {name} is too large to be kept"
            for name, own in self._attributes.items()
            for attribute in sorted(own.too_large)
        ]
        record["beyond_checkpoints"] = [n for n in large if n not in self._core and large[n]]
        return record, large

    def add_to(self, capture: Capture, large: dict[str, list[torch.Tensor]]) -> None:
        for name, part in self.parts.items():
            if name == "model":
                weights, buffers = self._divide(large[name])
                capture.add("weights", weights, name in self._shared)
                capture.add("buffers", buffers, False)
            else:
                contents.add(capture, name, part, large[name], name in self._shared)
        is_divided = any(isinstance(part, parts.ZeroRedundancy) for part in self.parts.values())
        capture.is_replicated = bool(self._shared) and not is_divided

    def _divide(self, large: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        model = self.parts["model"]
        assert isinstance(model, parts.Module)
        return [w for w in model.weights if id(w) not in self._left_out], large[
            len(model.weights) :
        ]

    def restore(self, record: dict[str, Any], snapshot: Snapshot | None) -> list[str]:
        """Without a snapshot, the framework has loaded the large tensors. Returns what is not exact."""
        inexact, entries = list(record["inexact"]), record["entries"]
        lacking = [] if snapshot else record["beyond_checkpoints"]
        inexact += [f"{name} is restored only as far as the checkpoint has it" for name in lacking]
        inexact += [
            f"{name} did not exist yet, and begins afresh"
            for name in entries
            if name not in self.parts
        ]
        for name, part in self.parts.items():
            if name not in entries or name in lacking:
                continue
            if isinstance(part, parts.Optimizer):
                part.regroup(record["groups"][name], self.parts)
            if snapshot is not None and name == "model":
                for tensors, section in zip(self._divide(part.split()[1]), ("weights", "buffers")):
                    contents.copy_into(tensors, snapshot.views(section))
            elif snapshot is not None:
                contents.fill(snapshot, name, part, entries[name])
            part.load_entry(entries[name])
        for name in record["attributes"].keys() & self._attributes.keys():
            self._attributes[name].restore(record["attributes"][name])
        if record["frozen"] != self._left_out_digest:
            inexact.append(
                "the script has built other frozen weights than before; seed them, or load them"
            )
        return inexact

    def weights(self) -> dict[str, torch.Tensor]:
        named = self._model.named_parameters() if self._model else ()
        return {name: _torch.local(weight) for name, weight in named if weight.requires_grad}


def _holds_copies(table: dict[Any, Any]) -> bool:
    is_copy = (type(value) is torch.Tensor for value in table.values())
    return bool(table) and all(is_copy)
