"""A few values of every tensor of a state. They show whether a copy is true, and whether ranks are alike."""

from __future__ import annotations

import functools
from typing import Any

import torch

from remuster._training import packing

VALUES_MAX = 32


class Samples:
    def __init__(self, views: list[torch.Tensor]) -> None:
        """Read the values of what `sample_views` gave. On a GPU, that is only queued on the current stream."""
        self._sizes = [view.nbytes for view in views]
        self._groups: dict[Any, list[int]] = {}
        for index, view in enumerate(views):
            self._groups.setdefault((view.dtype, view.device), []).append(index)
        self._values = [torch.cat([views[i] for i in group]) for group in self._groups.values()]

    def by_tensor(self) -> list[bytes]:
        found = [b""] * len(self._sizes)
        for group, values in zip(self._groups.values(), self._values):
            data, end = packing.to_bytes(values), 0
            for index in group:
                start, end = end, end + self._sizes[index]
                found[index] = data[start:end]
        return found


def sample_views(
    tensors: list[torch.Tensor], originals: list[torch.Tensor] | None = None
) -> list[torch.Tensor]:
    """For each tensor, a view of some of its values. Copies get the same ones as their `originals`."""
    return [
        tensor.as_strided(*_spread(tensor.shape, tensor.stride(), original.is_contiguous()))
        for tensor, original in zip(tensors, originals or tensors)
    ]


@functools.lru_cache(maxsize=1024)
def _spread(
    shape: torch.Size, strides: tuple[int, ...], is_flat: bool
) -> tuple[tuple[int], tuple[int]]:
    """The size and the stride of a view."""
    count = min(shape.numel(), VALUES_MAX)
    if is_flat:
        widest = max((shape.numel() - 1) // max(count - 1, 1), 1)
        # An odd stride does not stay in one column of a large tensor.
        return (count,), (widest if widest < VALUES_MAX else (widest - 1) | 1,)
    # Of other layouts, only a diagonal can be viewed alike in the tensor and in a contiguous copy.
    count = min(count, max(shape))
    steps = [(size - 1) // max(count - 1, 1) for size in shape]
    return (count,), (sum(step * stride for step, stride in zip(steps, strides)),)
