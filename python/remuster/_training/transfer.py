"""Copies state dicts from one rank to others, straight into the tensors that they already have."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from remuster._training import packing
from remuster._training.group import Group

# Up to this size, a tensor is cheaper to send inside the pickle than as a message of its own.
INLINE_BYTES_MAX = 4 << 10


class Channel:
    """Sends a value from one rank to others. Every rank for which `involves` is True must take part."""

    def __init__(self, group: Group, source: int, receivers: Sequence[int]) -> None:
        self._group = group
        self._source = source
        on_gpu = group.asynchronous and torch.cuda.is_available()
        self._device = torch.device("cuda" if on_gpu else "cpu")
        # One copy is cheaper than a broadcast, but NCCL would first have to connect the pair.
        direct = len(receivers) == 1 and not group.asynchronous
        self._receiver = receivers[0] if direct else None
        self._under_way: list[Any] = []
        self.involves = bool(receivers) and (not direct or group.rank in (source, *receivers))

    def send(self, value: Any) -> None:
        skeleton, tensors = packing.dumps(value, _is_inline)
        places = {id(tensor): place for place, tensor in _places(value).items()}
        head = pickle.dumps((skeleton, [(places.get(id(t)), packing.describe(t)) for t in tensors]))
        self._move(torch.tensor([len(head)], device="cpu"))
        self._move(packing.from_bytes(head, "uint8", [len(head)], "cpu"))
        for tensor in tensors:
            self._move(tensor.detach())
        self._finish()

    def receive(self, own: Any, devices: Sequence[tuple[str, str]] = ()) -> Any:
        """Return what was sent. A tensor at the same place in `own` is filled rather than allocated anew.

        Others are put on the sender's type of device, unless `devices` gives one for their object's name.
        """
        length = self._move(torch.zeros(1, dtype=torch.int64, device="cpu"))
        self._finish()
        head = self._move(torch.empty(int(length), dtype=torch.uint8, device="cpu"))
        self._finish()
        skeleton, wanted = pickle.loads(packing.to_bytes(head))
        at_hand, tensors = _places(own), []
        for place, (dtype, shape, device, strides) in wanted:
            tensor = at_hand.get(place)
            if tensor is None or packing.describe(tensor)[:2] != (dtype, shape):
                homes = (
                    kind for name, kind in devices if (place or "").startswith(f"/0/{name!r}/")
                )
                tensor = packing.allocate(dtype, shape, next(homes, device), strides)
            tensors.append(self._move(tensor.detach()))
        self._finish()
        return packing.loads(skeleton, tensors)

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        """Start to transfer a tensor. Waiting for each one would leave the network idle between them."""
        staged = tensor.to(self._device).contiguous()
        data = staged.view(-1).view(torch.uint8)
        if self._receiver is None:
            self._under_way.append(dist.broadcast(data, self._source, async_op=True))
        elif self._group.rank == self._source:
            self._under_way.append(dist.isend(data, self._receiver))
        else:
            self._under_way.append(dist.irecv(data, self._source))
        # Waiting here keeps the number of staging copies to one.
        if staged is not tensor:
            self._finish()
            if self._group.rank != self._source:
                tensor.copy_(staged)
        return tensor

    def _finish(self) -> None:
        under_way, self._under_way = self._under_way, []
        for work in under_way:
            work.wait()
        self._group.check()


def _is_inline(tensor: torch.Tensor) -> bool:
    return tensor.nbytes <= INLINE_BYTES_MAX


def _places(value: Any, path: str = "") -> dict[str, torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return {path: value}
    if isinstance(value, dict):
        items = list(value.items())
    else:
        items = list(enumerate(value)) if isinstance(value, (list, tuple)) else []
    return {k: v for key, item in items for k, v in _places(item, f"{path}/{key!r}").items()}
