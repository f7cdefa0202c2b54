"""The objects of a `State`, each split into its replicated state and what goes into a rank's record."""

from __future__ import annotations

import collections
import copy
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from remuster import _torch
from remuster._training import packing


class Part:
    """Any object with `state_dict` and `load_state_dict`. Its large tensors are the replicated state."""

    def __init__(self, target: Any) -> None:
        self.target = target

    @property
    def restorable_twice(self) -> bool:
        """Whether the object may be restored again. A data loader in use would lose track of its iterator."""
        return getattr(self.target, "restorable_twice", not isinstance(self.target, Iterable))

    def state_dict(self) -> Any:
        return self.target.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.target.load_state_dict(state)

    def split(self) -> tuple[Any, list[torch.Tensor]]:
        """The entry for the record, which must be pickled at once, and the replicated state."""
        return packing.dumps(self.state_dict())

    def load_entry(self, entry: Any) -> None:
        self.load_state_dict(packing.loads(entry, self.split()[1]))

    def frame(self) -> Any:
        """What `undo` needs besides the entry and the replicated state's values."""
        return None

    def undo(self, entry: Any, replicated: list[torch.Tensor], frame: Any) -> None:
        """Go back to an earlier `split`, whose `replicated` has been given its old values."""
        self.load_state_dict(packing.loads(entry, replicated))

    def survey(self) -> None:
        """Refresh cached facts about the object that are too slow to find at each step."""


class Dictionary(Part):
    """A registered dict. What it holds at registration is restored in place, since the script may refer to that."""

    restorable_twice = True

    def __init__(self, target: dict[Any, Any]) -> None:
        super().__init__(target)
        held = list(_fillable(target, set()))
        counts = collections.Counter(map(id, held))
        self._own = {id(value): value for value in held if counts[id(value)] == 1}

    def state_dict(self) -> Any:
        return dict(self.target)

    def load_state_dict(self, state: Any) -> None:
        self._fill(self.target, state)

    def _fill(self, old: Any, new: Any) -> Any:
        if old is new or not (old is self.target or id(old) in self._own):
            return new
        if isinstance(old, dict) and isinstance(new, dict):
            items = {key: self._fill(old.get(key), value) for key, value in new.items()}
            old.clear()
            for key, value in items.items():
                old[key] = value
        elif isinstance(old, list) and isinstance(new, list):
            old[:] = [*map(self._fill, old, new), *new[len(old) :]]
        elif isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                return new
            old.detach().copy_(new)
        else:
            return new
        return old


def _fillable(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yield the dicts, lists and tensors in `value`. Views are left out: filling one would change its base."""
    if isinstance(value, (dict, list)) or (
        isinstance(value, torch.Tensor) and not _torch.is_view(value)
    ):
        yield value
    if isinstance(value, (dict, list)) and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            yield from _fillable(item, seen)


class Tensor(Part):
    restorable_twice = True

    def state_dict(self) -> Any:
        return self.target

    def load_state_dict(self, state: Any) -> None:
        if state.shape != self.target.shape:
            raise ValueError(f"its shape was {list(state.shape)}")
        self.target.detach().copy_(state)


class Generator(Part):
    def state_dict(self) -> Any:
        return self.target.get_state()

    def load_state_dict(self, state: Any) -> None:
        self.target.set_state(state.cpu())


class Module(Part):
    restorable_twice = True

    def __init__(self, target: nn.Module, wrapper: DistributedDataParallel | None = None) -> None:
        super().__init__(target)
        # The wrapper through which the module was registered. It must not keep its process group alive.
        self.wrapper = weakref.ref(wrapper) if wrapper is not None else lambda: None
        self.survey()

    def survey(self) -> None:
        self._modules = list(self.target.modules())
        self.weights = list(self.target.parameters())
        self._with_buffers = [
            (n, m) for n, m in self.target.named_modules() if _torch.buffers_of(m)
        ]
        self._with_extra = [
            m for m in self._modules if type(m).get_extra_state is not nn.Module.get_extra_state
        ]

    def split(self) -> tuple[Any, list[torch.Tensor]]:
        replicated: list[torch.Tensor] = list(self.weights)
        kinds: dict[object, dict[tuple[str, str], torch.Tensor]] = {}
        for path, module in self._with_buffers:
            for name, buffer in _torch.buffers_of(module).items():
                if buffer is None:
                    continue
                if packing.is_small(buffer):
                    kinds.setdefault((buffer.dtype, buffer.device), {})[path, name] = buffer
                else:
                    replicated.append(buffer)
        entry = {
            **self.modes(),
            "buffers": [_join(buffers) for buffers in kinds.values()],
            "extra": [module.get_extra_state() for module in self._with_extra],
        }
        return entry, replicated

    def modes(self) -> dict[str, bytes]:
        """The `training` and `requires_grad` flags. A fault may come during an evaluation, or with layers frozen."""
        return {
            "training": bytes(module.training for module in self._modules),
            "requires_grad": bytes([weight.requires_grad for weight in self.weights]),
        }

    def load_entry(self, entry: Any) -> None:
        for module, training in zip(self._modules, entry["training"]):
            module.training = bool(training)
        for parameter, wanted in zip(self.weights, entry["requires_grad"]):
            parameter.requires_grad = bool(wanted)
        for shapes, packed in entry["buffers"]:
            pieces = torch.split(packing.from_bytes(*packed), [s.numel() for s in shapes.values()])
            for ((path, name), shape), piece in zip(shapes.items(), pieces):
                _set_buffer(self.target.get_submodule(path), name, piece.view(shape))
        for module, extra in zip(self._with_extra, entry["extra"]):
            module.set_extra_state(extra)

    def frame(self) -> Any:
        return [dict(_torch.buffers_of(module)) for _, module in self._with_buffers]

    def undo(self, entry: Any, replicated: list[torch.Tensor], frame: Any) -> None:
        for (_, module), buffers in zip(self._with_buffers, frame):
            _torch.buffers_of(module).update(buffers)
        self.load_entry(entry)


def _join(buffers: dict[tuple[str, str], torch.Tensor]) -> Any:
    """Pack the buffers together, so that they take one copy from the GPU rather than one each."""
    flat = _torch.flatten(list(buffers.values()))
    shapes = {key: buffer.shape for key, buffer in buffers.items()}
    return shapes, (packing.to_bytes(flat), *packing.describe(flat))


def _set_buffer(module: nn.Module, name: str, value: torch.Tensor) -> None:
    buffer = _torch.buffers_of(module).get(name)
    if buffer is not None and buffer.shape == value.shape:
        buffer.detach().copy_(value)
    else:
        _torch.buffers_of(module)[name] = value.clone()


# For each group of an optimizer, the registered module of each parameter and its position there.
Groups = list[list["tuple[str, int] | None"]]


class Optimizer(Part):
    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self._groups_at_first = len(target.param_groups)
        self._groups: Groups = []

    def groups(self, registered: dict[str, Part]) -> Groups | None:
        """What `regroup` needs, if the script has added a group."""
        groups = self.target.param_groups
        if len(groups) <= self._groups_at_first:
            return None
        if len(self._groups) != len(groups):
            modules = [(n, part) for n, part in registered.items() if isinstance(part, Module)]
            places = {id(w): (n, i) for n, part in modules for i, w in enumerate(part.weights)}
            self._groups = [[places.get(id(p)) for p in group["params"]] for group in groups]
        return self._groups

    def regroup(self, groups: Groups | None, registered: dict[str, Part]) -> None:
        """Add the groups that the script had added by then, and drop those that it had not."""
        del self.target.param_groups[len(groups) if groups else self._groups_at_first :]
        for places in (groups or [])[len(self.target.param_groups) :]:
            owners = [place and registered.get(place[0]) for place in places]
            if not all(isinstance(owner, Module) for owner in owners):
                raise ValueError("a group was added whose weights are in no registered module")
            weights = [
                o.weights[p[1]] for o, p in zip(owners, places) if isinstance(o, Module) and p
            ]
            self.target.add_param_group({"params": weights})

    def load_state_dict(self, state: Any) -> None:
        self.target.load_state_dict(state)
        # torch casts the state to each parameter's type, which would round a finer one.
        indices = (index for group in state["param_groups"] for index in group["params"])
        for index, parameter in zip(indices, self.parameters()):
            loaded = self.target.state.get(parameter, {})
            for key, value in state["state"].get(index, {}).items():
                cast = loaded.get(key)
                if torch.is_tensor(value) and torch.is_tensor(cast) and cast.dtype != value.dtype:
                    loaded[key] = value.to(cast.device)

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.target.param_groups for parameter in group["params"]]

    def split(self) -> tuple[Any, list[torch.Tensor]]:
        settings = [{**group, "params": None} for group in self.target.param_groups]
        values = (value for state in self.target.state.values() for value in state.values())
        return settings, [value for value in values if isinstance(value, torch.Tensor)]

    def load_entry(self, entry: Any) -> None:
        for group, settings in zip(self.target.param_groups, entry):
            group.update(settings, params=group["params"])

    def frame(self) -> Any:
        return [(key, _detached(state)) for key, state in self.target.state.items()]

    def undo(self, entry: Any, replicated: list[torch.Tensor], frame: Any) -> None:
        self.target.state.clear()
        self.target.state.update((key, _detached(state)) for key, state in frame)
        self.load_entry(entry)


def _detached(state: dict[str, Any]) -> dict[str, Any]:
    return {k: v if isinstance(v, torch.Tensor) else copy.deepcopy(v) for k, v in state.items()}


def is_zero_redundancy(target: object) -> bool:
    return type(target).__name__ == "ZeroRedundancyOptimizer"


class ZeroRedundancy(Optimizer):
    """A `ZeroRedundancyOptimizer`. Each rank has the state of only some parameters, in an inner optimizer."""

    def state_dict(self) -> Any:
        return self.target.optim.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.target.optim.load_state_dict(state)


def wrap(name: str, target: Any) -> Part:
    if isinstance(target, DistributedDataParallel):
        return Module(target.module, target)
    if isinstance(target, nn.Module):
        return Module(_torch.uncompiled(target))
    if isinstance(target, torch.optim.Optimizer):
        return ZeroRedundancy(target) if is_zero_redundancy(target) else Optimizer(target)
    if isinstance(target, torch.Generator):
        return Generator(target)
    if isinstance(target, torch.Tensor):
        return Tensor(target)
    if isinstance(target, dict):
        return Dictionary(target)
    if hasattr(target, "state_dict") and hasattr(target, "load_state_dict"):
        return Part(target)
    raise TypeError(
        f"`{name}` is a {type(target).__name__}, which has no state_dict and load_state_dict; "
        f"put plain values in a dict, as in State({name}={{'value': ...}})"
    )
