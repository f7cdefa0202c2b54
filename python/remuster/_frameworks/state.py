"""The objects that make up a framework's training state, and how they are captured and put back."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable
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
        # Hooks may replace or create objects at any step, so each of these is asked again for every record.
        self._finders: list[Callable[[], dict[str, Any]]] = []
        self._owners: dict[str, object] = {}
        # By its name as a part, each attribute of an owner that might be state, and whether it is.
        self._members: dict[str, tuple[object, bool]] = {}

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
        if target is not None and (name not in self.parts or self.parts[name].target is not target):
            self.parts[name] = parts.wrap(name, target)

    def follow(self, find: Callable[[], dict[str, Any]]) -> None:
        """Add whichever optimizers and schedulers `find` gives at the time, by name."""
        self._finders.append(find)

    def add_attributes(self, name: str, target: object, always: Collection[str] = ()) -> None:
        self._attributes[name] = Attributes(target, always)

    def add_members(self, name: str, owner: object) -> None:
        """Add the attributes of a callback or a module, and what it has made of its own, such as averaged weights."""
        self.add_attributes(name, owner)
        self._owners[name] = owner

    def _refresh(self) -> None:
        for find in self._finders:
            for name, target in find().items():
                self.add(name, target)
        before, self._members = self._members, {}
        for prefix, owner in self._owners.items():
            for attribute, value in getattr(owner, "__dict__", {}).items():
                name = f"{prefix}.{attribute}"
                if _may_be_state(owner, value):
                    old, is_state = before.get(name, (None, False))
                    self._members[name] = value, is_state if old is value else self._is_new(value)
                    self.add(name, value if self._members[name][1] else None)
        for name in before.keys() - self._members.keys():
            self.parts.pop(name, None)

    def _is_new(self, value: Any) -> bool:
        """Whether the value is more than another name or a wrapper for what is part of the state already."""
        known = {id(part.target) for part in self.parts.values()}
        known |= {id(module) for module in self._model.modules()} if self._model else set()
        if isinstance(value, nn.Module):
            return not any(id(module) in known for module in value.modules())
        wraps = hasattr(value, "param_groups") and id(vars(value).get("optimizer")) in known
        return id(value) not in known and not wraps

    def record(self) -> tuple[dict[str, Any], dict[str, list[torch.Tensor]]]:
        """What is small, to be pickled at once, and each part's large tensors."""
        record: dict[str, Any] = {"entries": {}, "groups": {}, "frozen": self._left_out_digest}
        large = {}
        self._refresh()
        for name, part in self.parts.items():
            if not self._is_sharded:
                part.survey()
            record["entries"][name], large[name] = part.split()
            if isinstance(part, parts.Optimizer):
                record["groups"][name] = part.groups(self.parts)
        record["kinds"] = {name: _kind(part) for name, part in self.parts.items()}
        record["followed"] = [name for find in self._finders for name in find()]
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

    def restore(
        self, record: dict[str, Any], snapshot: Snapshot | None, is_last: bool
    ) -> list[str]:
        """Without a snapshot, the framework has loaded the large tensors. Returns what is not exact."""
        inexact, entries = list(record["inexact"]), record["entries"]
        lacking = [] if snapshot else record["beyond_checkpoints"]
        inexact += [f"{name} is restored only as far as the checkpoint has it" for name in lacking]
        self._refresh()
        for name in [name for name in entries if name not in self.parts and name not in lacking]:
            self._copy_model(name, record["kinds"][name])
        kinds = {name: _kind(part) for name, part in self.parts.items()}
        absent = [name for name in entries if kinds.get(name) != record["kinds"][name]]
        inexact += [
            f"{name} was made or replaced during training, and begins afresh"
            for name in absent
            if name not in lacking and not (is_last and name in record["followed"])
        ]
        for name, part in self.parts.items():
            if name not in entries or name in lacking or name in absent:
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

    def _copy_model(self, name: str, kind: tuple[str, int]) -> None:
        """Make a member anew if it was a copy of the model, as an average that is begun at the first step is."""
        prefix, _, attribute = name.rpartition(".")
        if (
            prefix in self._owners
            and self._model is not None
            and kind == _kind(self.parts["model"])
        ):
            vars(self._owners[prefix])[attribute] = copy.deepcopy(self._model)
            self._refresh()

    def weights(self) -> dict[str, torch.Tensor]:
        named = self._model.named_parameters() if self._model else ()
        return {name: _torch.local(weight) for name, weight in named if weight.requires_grad}


def load_early(record: dict[str, Any], snapshot: Snapshot, name: str, target: Any) -> None:
    """Give one object its state dict, ahead of `State.restore`."""
    if name in record["entries"]:
        state = packing.loads(record["entries"][name], snapshot.load(name))
        if state:
            target.load_state_dict(state)


def _kind(part: parts.Part) -> tuple[str, int]:
    """Tells apart objects that cannot take each other's state."""
    return type(part.target).__name__, len(part.weights) if isinstance(part, parts.Module) else 0


def _may_be_state(owner: object, value: Any) -> bool:
    if isinstance(value, dict):
        is_table = bool(value) and all(type(item) is torch.Tensor for item in value.values())
        return is_table and not isinstance(owner, nn.Module)
    if isinstance(value, nn.Module):
        return True
    kind = type(value)
    is_stateful = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
    return is_stateful and not isinstance(value, Iterable)
