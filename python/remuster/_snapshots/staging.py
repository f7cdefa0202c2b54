"""Makes the copy of a state from which a checkpoint is written while training goes on.

The copy is made from the snapshot of that step, and in the background. So the state leaves its device only once,
and training waits for no more than the snapshot. The checkpoint needs memory of its own, since a slow disk
would otherwise hold up the next snapshots.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from remuster import _torch
from remuster._snapshots.agent import Agent
from remuster._snapshots.layout import Capture
from remuster._snapshots.reading import Snapshot, Unavailable
from remuster._training import packing

# How long a checkpoint waits for the other ranks' pieces of its snapshot, before it copies the state itself.
PATIENCE_MS = 1000


class Loan(NamedTuple):
    """A snapshot that the agent leaves as it is, and the capture that it was made from."""

    snapshot: Snapshot
    capture: Capture

    @classmethod
    def of(
        cls, agent: Agent, rank: int, snapshot_id: dict[str, int], capture: Capture
    ) -> Loan | None:
        try:
            return cls(
                Snapshot(agent, rank, {"id": snapshot_id, "patience_ms": PATIENCE_MS}), capture
            )
        except (Unavailable, OSError):
            return None


class Staged:
    def __init__(self, state: Any, loan: Loan | None) -> None:
        """What the snapshot lacks is copied at once. The rest of `self.state` is valid after `fill`."""
        self._snapshot = loan and loan.snapshot
        indices = _indices(loan.capture) if loan else {}
        self._unfilled: list[tuple[torch.Tensor, int]] = []
        skeleton, tensors = packing.dumps(state, lambda _tensor: False)
        copies = []
        for tensor in tensors:
            local = _torch.local(tensor)
            index = None if packing.is_wrapper(local) else indices.get(_key(local))
            if index is None:
                copies.append(tensor.detach().to("cpu", copy=True))
            else:
                copies.append(torch.empty_like(tensor, device="cpu"))
                self._unfilled.append((_torch.local(copies[-1]), index))
        self.state = packing.loads(skeleton, copies)

    def fill(self) -> None:
        """Any thread may call this, once."""
        if self._snapshot is not None:
            try:
                for target, index in self._unfilled:
                    target.copy_(self._snapshot.tensor(index))
            finally:
                self._snapshot.release()


def _indices(capture: Capture) -> dict[tuple[Any, ...], int]:
    """Where ranks write files of their own, each must hold its own values, and so none that a peer has written."""
    foreign = set() if capture.is_replicated else set(capture.shared)
    return {_key(own): index for index, own in enumerate(capture.tensors) if index not in foreign}


def _key(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
