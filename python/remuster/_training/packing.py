"""Pickles that leave large tensors where they are, and checksums that read little of them."""

from __future__ import annotations

import ctypes
import io
import mmap
import pickle
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch

# A tensor up to this size goes into a rank's record at each step.
SMALL_BYTES_MAX = 64 << 10
SAMPLES = 64
HUGE_PAGE_BYTES = 2 << 20
MADV_POPULATE_WRITE = 23


def is_sharded(tensor: torch.Tensor) -> bool:
    return type(tensor).__name__ in ("DTensor", "ShardedTensor", "FlatParameter")


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are in other tensors, so that its own memory must not be read."""
    kind = type(tensor)
    return kind is not torch.Tensor and (hasattr(kind, "__tensor_flatten__") or is_sharded(tensor))


def is_small(tensor: torch.Tensor) -> bool:
    return tensor.numel() * tensor.element_size() <= SMALL_BYTES_MAX and not is_sharded(tensor)


def to_bytes(tensor: torch.Tensor) -> bytes:
    """Copy a tensor's bytes. This avoids NumPy, which may not be installed and lacks some of torch's types."""
    if not (tensor.is_cpu and tensor.is_contiguous()):
        tensor = tensor.detach().cpu().contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def from_bytes(
    data: bytes, dtype: str, shape: Sequence[int], device: str, strides: Sequence[int] = ()
) -> torch.Tensor:
    """Rebuild a tensor. `device` is only a device type, so the reader uses its own GPU."""
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    ctypes.memmove(tensor.data_ptr(), data, min(len(data), tensor.nbytes))
    if strides and tuple(strides) != tensor.stride():
        return empty(dtype, shape, device, strides).copy_(tensor)
    return tensor.to(device)


def empty(dtype: str, shape: Sequence[int], device: str, strides: Sequence[int]) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device)


def allocate(dtype: str, shape: Sequence[int], device: str, strides: Sequence[int]) -> torch.Tensor:
    """Like `empty`, for a tensor that is about to be filled."""
    tensor = empty(dtype, shape, device, strides)
    if tensor.is_cpu and tensor.nbytes >= HUGE_PAGE_BYTES:
        # Faulting fresh memory in, 4 KiB at a time, takes as long as the copy itself.
        start = -tensor.data_ptr() % mmap.PAGESIZE
        area = ctypes.c_void_p(tensor.data_ptr() + start), ctypes.c_size_t(tensor.nbytes - start)
        for advice in (mmap.MADV_HUGEPAGE, MADV_POPULATE_WRITE):
            ctypes.CDLL(None).madvise(*area, advice)
    return tensor


def describe(tensor: torch.Tensor) -> tuple[str, tuple[int, ...], str, tuple[int, ...]]:
    """Return the arguments of `empty`. Strides matter: a fused optimizer assumes that its state has its weights'."""
    dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
    dtype = str(tensor.dtype).rpartition(".")[2]
    return dtype, tuple(tensor.shape), tensor.device.type, dense.stride()


def apart(index: int) -> torch.Tensor:
    """Stands in a pickle for a tensor that was left out. `loads` never calls it."""
    raise NotImplementedError


class Tensors(Protocol):
    def __getitem__(self, index: int, /) -> torch.Tensor: ...


class _Pickler(pickle.Pickler):
    inline: Callable[[torch.Tensor], bool]
    left_out: list[torch.Tensor]

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if value.layout != torch.strided or value.is_quantized:
            return NotImplemented
        if self.inline(value):
            if is_wrapper(value) or value.is_meta:
                return NotImplemented
            return from_bytes, (to_bytes(value), *describe(value))
        self.left_out.append(value)
        return apart, (len(self.left_out) - 1,)


class _Unpickler(pickle.Unpickler):
    left_out: Tensors

    def find_class(self, module: str, name: str) -> Any:
        # Checkpoints hold these two names, which must be found even if this file moves.
        own = {"apart": self.left_out.__getitem__, "from_bytes": from_bytes}
        if module.startswith("remuster.") and name in own:
            return own[name]
        return super().find_class(module, name)


def dumps(
    value: object, inline: Callable[[torch.Tensor], bool] = is_small
) -> tuple[bytes, list[torch.Tensor]]:
    """The pickle, and the tensors that are not in it."""
    file = io.BytesIO()
    pickler = _Pickler(file, protocol=4)
    pickler.inline, pickler.left_out = inline, []
    pickler.dump(value)
    return file.getvalue(), pickler.left_out


def loads(data: bytes, left_out: Tensors = ()) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.left_out = left_out
    return unpickler.load()


def glance(tensor: torch.Tensor, checksum: int) -> int:
    """Adds a tensor's first few values to a checksum."""
    if type(tensor) is torch.nn.Parameter and tensor.is_cpu and tensor.is_contiguous():
        return zlib.crc32(ctypes.string_at(tensor.data_ptr(), min(tensor.nbytes, 256)), checksum)
    return zlib.crc32(b"%d" % digest([tensor]), checksum)


def digest(tensors: Iterable[torch.Tensor]) -> int:
    """A sampled checksum that ignores the tensors' order. It tells replicas from shards, but misses a flipped bit."""
    total = 0
    for tensor in tensors:
        if not is_sharded(tensor) and tensor.layout == torch.strided:
            sample = tensor.detach().reshape(-1)[:: tensor.numel() // SAMPLES | 1]
            total += zlib.crc32(to_bytes(sample), tensor.numel() & 0xFFFFFFFF)
    return total
