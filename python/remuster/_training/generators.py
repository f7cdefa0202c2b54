"""The global random number generators of Python, NumPy and torch."""

from __future__ import annotations

import _random
import ctypes
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any

import torch

from remuster._training import packing


class _Cache:
    """Caches a generator's pickled state until the generator's memory changes.

    Few scripts draw from these generators in a step, and comparing memory is much faster than reading the state.
    """

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read
        self._memory: object = None
        self._pickle = b""

    def state(self, *memory: object) -> bytes:
        if memory != self._memory:
            self._memory, self._pickle = memory, pickle.dumps(self._read(), protocol=4)
        return self._pickle


def _fields(value: object, kind: type) -> bytes:
    header = object.__basicsize__
    return ctypes.string_at(id(value) + header, kind.__basicsize__ - header)


def _read_numpy() -> Any:
    state = sys.modules["numpy.random"].get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        # An array takes many times longer to pickle.
        state["state"]["key"] = state["state"]["key"].tobytes()
    return state


_PYTHON, _NUMPY = _Cache(random.getstate), _Cache(_read_numpy)


def capture() -> dict[str, Any]:
    python = random.getstate.__self__  # type: ignore[attr-defined]
    states = {
        "python": _PYTHON.state(_fields(python, _random.Random), python.gauss_next),
        "torch": packing.to_bytes(torch.default_generator.get_state()),
    }
    if "numpy.random" in sys.modules:
        outer = sys.modules["numpy.random"].mtrand._rand
        inner = outer._bit_generator
        states["numpy"] = _NUMPY.state(_fields(outer, type(outer)), _fields(inner, type(inner)))
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        states["cuda"] = packing.to_bytes(torch.cuda.get_rng_state())
    return states


def restore(states: dict[str, Any]) -> None:
    def tensor(data: bytes) -> torch.Tensor:
        return packing.from_bytes(data, "uint8", [len(data)], "cpu")

    random.setstate(pickle.loads(states["python"]))
    torch.default_generator.set_state(tensor(states["torch"]))
    if "numpy" in states:
        import numpy

        state = pickle.loads(states["numpy"])
        if state["bit_generator"] == "MT19937":
            key = numpy.frombuffer(state["state"]["key"], dtype=numpy.uint32)
            state = {**state, "state": {**state["state"], "key": key}}
        numpy.random.set_state(state)
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.set_rng_state(tensor(states["cuda"]))


def seed(*sources: object) -> None:
    """Start every generator on a stream that depends on `sources` alone."""
    random.seed(repr(sources))
    torch.manual_seed(random.getrandbits(63))
    numpy_seed = random.getrandbits(32)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(numpy_seed)
