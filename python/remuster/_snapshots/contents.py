"""Puts the large tensors of registered objects into a snapshot, and back. All else is in the rank's record."""

from __future__ import annotations

import torch

from remuster import _torch
from remuster._snapshots.layout import Capture
from remuster._snapshots.reading import Snapshot
from remuster._training import packing, parts


def add(
    capture: Capture, name: str, part: parts.Part, large: list[torch.Tensor], is_shared: bool
) -> None:
    """`large` is what `part.split` has left out of its entry."""
    if isinstance(part, parts.Optimizer):
        capture.add(
            name, part.state_dict(), is_shared and not isinstance(part, parts.ZeroRedundancy)
        )
    else:
        capture.add(name, large, is_shared)


def fill(snapshot: Snapshot, name: str, part: parts.Part, entry: object) -> None:
    """Restore an object's large tensors. Its entry has yet to be loaded."""
    if isinstance(part, parts.Optimizer):
        part.load_state_dict(snapshot.load(name, part.parameters()))
    elif isinstance(part, parts.Module):
        copy_into(part.split()[1], snapshot.views(name))
    elif snapshot.views(name):
        assert isinstance(entry, bytes)
        part.load_state_dict(packing.loads(entry, snapshot.load(name, part.split()[1])))


def copy_into(tensors: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    targets = [_torch.local(tensor).detach() for tensor in tensors]
    if [(t.shape, t.dtype) for t in targets] != [(t.shape, t.dtype) for t in sources]:
        raise ValueError("its tensors have other shapes or types")
    _torch.copy_all(targets, sources)
