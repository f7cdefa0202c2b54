"""A rank's state at a boundary, and the places of its tensors in a buffer."""

from __future__ import annotations

import heapq
import pickle
import struct
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from remuster import _torch
from remuster._training import packing

ALIGNMENT = 64
FOOTER = struct.Struct("Q")


class Unsupported(Exception):
    """The state holds something that a snapshot cannot."""


@dataclass
class Capture:
    """A rank's state at a boundary. Its tensors are the live ones, which must not change until they are copied."""

    # What is small, and has been copied already.
    header: Any
    can_be_saved: bool
    # Whether the shared tensors are all of the weights and the optimizers' state.
    is_replicated: bool = False
    # By name, a pickle and the index of the first of the tensors that were left out of it.
    sections: dict[str, tuple[bytes, int]] = field(default_factory=dict)
    originals: list[torch.Tensor] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)
    # The indices of the tensors that every rank should have alike.
    shared: list[int] = field(default_factory=list)

    def add(self, name: str, value: Any, is_shared: bool) -> None:
        skeleton, tensors = packing.dumps(value, lambda _tensor: False)
        first = len(self.tensors)
        self.sections[name] = (skeleton, first)
        self.originals += tensors
        # An alias keeps the present values if the script assigns to `.data`.
        self.tensors += [_torch.local(tensor).detach() for tensor in tensors]
        for tensor in self.tensors[first:]:
            if packing.is_wrapper(tensor) or tensor.is_meta:
                raise Unsupported(f"it holds a {type(tensor).__name__} on {tensor.device}")
        self.shared += range(first, len(self.tensors)) if is_shared else ()

    def versions(self) -> list[int]:
        return [_torch.version_of(tensor) for tensor in self.tensors]


class Place(NamedTuple):
    """Where a tensor's bytes are, and what it takes to rebuild it."""

    # The local rank in whose piece they are, or None for this rank's.
    writer: int | None
    # Among the shared tensors, this is the same for every rank.
    offset: int
    description: tuple[str, tuple[int, ...], str, tuple[int, ...]]
    # For a `DTensor`, its mesh's ranks and names, its placements, and its global shape and strides.
    distribution: tuple[Any, ...] | None


class Layout:
    """The places of a state's tensors. It serves for as long as their shapes stay the same."""

    def __init__(self, capture: Capture, shares: bool, local_rank: int, local_size: int) -> None:
        self.key = Layout.key_of(capture, shares)
        tensors, shared = capture.tensors, capture.shared if shares else []
        self.shares = bool(shared)
        self.gpus = len({tensor.device for tensor in tensors if tensor.is_cuda})
        self.structure = zlib.crc32(repr([self.key[0][index] for index in capture.shared]).encode())
        spots: dict[int, tuple[int | None, int]] = {}
        ends = [(0, rank) for rank in range(local_size)]
        for index in sorted(shared, key=lambda index: -tensors[index].nbytes):
            end, rank = ends[0]
            spots[index] = (rank, end)
            heapq.heapreplace(ends, (end + _aligned(tensors[index].nbytes), rank))
        self.size = next(end for end, rank in ends if rank == local_rank)
        for index in sorted(set(range(len(tensors))) - set(shared)):
            spots[index] = (None, self.size)
            self.size += _aligned(tensors[index].nbytes)
        self.places = [
            Place(*spots[index], packing.describe(tensor), _distribution(capture.originals[index]))
            for index, tensor in enumerate(tensors)
        ]
        self.written = [
            i for i, place in enumerate(self.places) if place.writer in (None, local_rank)
        ]
        self.encoded = pickle.dumps([tuple(place) for place in self.places])

    @staticmethod
    def key_of(capture: Capture, shares: bool) -> tuple[list[Any], list[int], bool]:
        kinds = [(tensor.shape, tensor.dtype, tensor.is_contiguous()) for tensor in capture.tensors]
        return kinds, capture.shared, shares

    def describe(self, capture: Capture) -> bytes:
        """What follows the tensors in the piece."""
        index = pickle.dumps((capture.header, capture.sections, self.encoded))
        return index + FOOTER.pack(len(index))


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _distribution(tensor: Any) -> tuple[Any, ...] | None:
    if not hasattr(tensor, "device_mesh"):
        return None
    return (
        mesh_key(tensor.device_mesh),
        tuple(tensor.placements),
        tuple(tensor.shape),
        tensor.stride(),
    )


def mesh_key(mesh: Any) -> str:
    return repr((mesh.mesh.tolist(), mesh.mesh_dim_names))


def view(memory: torch.Tensor, place: Place) -> torch.Tensor:
    name, shape, *_ = place.description
    dtype = getattr(torch, name)
    size = torch.Size(shape).numel() * dtype.itemsize
    return memory[place.offset : place.offset + size].view(dtype).view(shape)
