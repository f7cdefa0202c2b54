"""Finds the state that callbacks and modules keep in plain attributes, for which no framework has a hook."""

from __future__ import annotations

import io
import pickle
from collections import deque
from collections.abc import Collection
from typing import Any

import torch

from remuster import _torch
from remuster._training import packing

# An attribute that is larger than this when training begins is taken to be data.
INITIAL_BYTES_MAX = 64 << 10
BYTES_MAX = 16 << 20
_PLAIN_MODULES = ("builtins", "collections", "numpy", "random", "decimal", "fractions", "_codecs")
_MODULES_OWN = frozenset(vars(torch.nn.Module()))


class _NotPlain(Exception):
    pass


class _TooLarge(Exception):
    pass


class _Bounded(io.BytesIO):
    bytes_max = 0

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.bytes_max:
            raise _TooLarge
        return super().write(data)


class _Pickler(pickle.Pickler):
    bytes_max = 0

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta:
            if value.nbytes > self.bytes_max:
                raise _TooLarge
            return packing.from_bytes, (packing.to_bytes(value), *packing.describe(value))
        module = getattr(value if callable(value) else type(value), "__module__", None) or ""
        if value is packing.from_bytes or module.partition(".")[0] in _PLAIN_MODULES:
            return NotImplemented
        raise _NotPlain


def _dumps(value: object, bytes_max: int) -> bytes:
    file = _Bounded()
    pickler = _Pickler(file, protocol=4)
    file.bytes_max = pickler.bytes_max = bytes_max
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise _NotPlain from error
    return file.getvalue()


def _stamp(value: object) -> tuple[int, int]:
    """Changes if the value is replaced, and with most changes in place."""
    if isinstance(value, torch.Tensor):
        return id(value), _torch.version_of(value)
    return id(value), len(value) if isinstance(value, (list, dict, set, deque)) else 0


class Attributes:
    """The attributes of one object that are plain data, and that have changed since training began.

    Those that have not changed are left as the restarted script has set them, since they may name its files,
    its process or its run.
    """

    def __init__(self, target: object, always: Collection[str] = ()) -> None:
        self._target = target
        self._initial: dict[str, bytes] = {}
        # By name, the stamps of the values that are not worth another look until they change.
        self._ignored: dict[str, tuple[int, int]] = {}
        self.too_large: set[str] = set()
        for name, value in self._items():
            try:
                self._initial[name] = b"" if name in always else _dumps(value, INITIAL_BYTES_MAX)
            except (_NotPlain, _TooLarge):
                self._ignored[name] = _stamp(value)

    def _items(self) -> list[tuple[str, Any]]:
        own = _MODULES_OWN if isinstance(self._target, torch.nn.Module) else ()
        items = getattr(self._target, "__dict__", {}).items()
        return [
            (name, value)
            for name, value in items
            if name not in own
            and name not in self.too_large
            and self._ignored.get(name) != _stamp(value)
        ]

    def capture(self) -> dict[str, bytes]:
        changed = {}
        for name, value in self._items():
            try:
                data = _dumps(value, BYTES_MAX)
            except (_NotPlain, _TooLarge) as error:
                self._ignored[name] = _stamp(value)
                self.too_large |= {name} if isinstance(error, _TooLarge) else set()
                continue
            if data != self._initial.get(name):
                changed[name], self._initial[name] = data, b""
        return changed

    def restore(self, changed: dict[str, bytes]) -> None:
        for name, data in changed.items():
            old: Any = vars(self._target).get(name)
            new: Any = packing.loads(data)
            self._initial[name] = b""
            self._ignored.pop(name, None)
            # The script may have another name for the same list or dict.
            if isinstance(old, list) and isinstance(new, list):
                old[:] = new
            elif isinstance(old, dict) and isinstance(new, dict):
                old.clear()
                old.update(new)
            else:
                vars(self._target)[name] = new
