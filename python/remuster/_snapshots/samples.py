"""A few values of every tensor of a state. They show whether a copy is true, and whether ranks are alike."""

from __future__ import annotations

import functools
from typing import Any

import torch

from remuster._training import packing

VALUES_MAX = 16


class Samples:
    def __init__(self, lines: list[torch.Tensor]) -> None:
        """Read the values of what `lines_of` gave. On a GPU, that is only queued on the current stream."""
        self._sizes = [line.nbytes for line in lines]
        self._groups: dict[Any, list[int]] = {}
        for index, line in enumerate(lines):
            self._groups.setdefault((line.dtype, line.device), []).append(index)
        self._values = [torch.cat([lines[i] for i in group]) for group in self._groups.values()]

    def by_tensor(self) -> list[bytes]:
        found = [b""] * len(self._sizes)
        for group, values in zip(self._groups.values(), self._values):
            data, end = packing.to_bytes(values), 0
            for index in group:
                start, end = end, end + self._sizes[index]
                found[index] = data[start:end]
        return found


def lines_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """For each tensor, a view of some values on its diagonal. They are the same ones whatever its strides."""
    return [tensor.as_strided(*_diagonal(tensor.shape, tensor.stride())) for tensor in tensors]


@functools.lru_cache(maxsize=1024)
def _diagonal(shape: torch.Size, strides: tuple[int, ...]) -> tuple[tuple[int], tuple[int]]:
    count = min(max(shape, default=1), shape.numel(), VALUES_MAX)
    steps = [max(size - 1, 0) // max(count - 1, 1) for size in shape]
    return (count,), (sum(step * stride for step, stride in zip(steps, strides)),)
