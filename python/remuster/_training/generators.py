"""The global random number generators of Python, NumPy and torch."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch

from remuster._training import packing


def capture() -> dict[str, Any]:
    states = {
        "python": random.getstate(),
        "torch": packing.to_bytes(torch.default_generator.get_state()),
    }
    if "numpy.random" in sys.modules:
        state = sys.modules["numpy.random"].get_state(legacy=False)
        if state["bit_generator"] == "MT19937":
            # An array takes many times longer to pickle.
            state["state"]["key"] = state["state"]["key"].tobytes()
        states["numpy"] = state
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        states["cuda"] = packing.to_bytes(torch.cuda.get_rng_state())
    return states


def restore(states: dict[str, Any]) -> None:
    def tensor(data: bytes) -> torch.Tensor:
        return packing.from_bytes(data, "uint8", [len(data)], "cpu")

    random.setstate(states["python"])
    torch.default_generator.set_state(tensor(states["torch"]))
    if "numpy" in states:
        import numpy

        state = states["numpy"]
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
