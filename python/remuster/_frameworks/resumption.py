"""Chooses what a call to train goes on from in a later attempt: its snapshot, or its newest whole checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.distributed as dist

from remuster._frameworks.index import Entry, Index
from remuster._snapshots.reading import Snapshot
from remuster._training import packing
from remuster._training.errors import warn

# What a rank finds at a checkpoint's path. It is `UNSEEN` if, say, another node has written it to a disk of its own.
WHOLE, TORN, UNSEEN = "whole", "torn", "unseen"


@dataclass
class Resumption:
    step: int
    world_size: int
    # This is None for a checkpoint from which only the framework's own resumption is possible.
    record: dict[str, Any] | None
    snapshot: Snapshot | None = None
    path: str | None = None
    inexact: list[str] = field(default_factory=list)

    def origin(self) -> str:
        return "checkpoint" if self.snapshot is None else self.snapshot.origin


class Offer(NamedTuple):
    """What one rank can go on from."""

    snapshot_step: int | None
    # By step and path, what the rank finds of each checkpoint, and whether it has a record for it.
    checkpoints: dict[tuple[int, str], tuple[str, bool]]


def gather(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def choose(
    snapshot: Snapshot | None,
    index: Index | None,
    entries: list[Entry],
    inspect: Callable[[Entry], str],
    rank: int,
) -> tuple[Resumption | None, list[str]]:
    """All ranks call this. Returns what they go on from, and the paths of the checkpoints that are torn."""
    by_place = {(entry.step, entry.path): entry for entry in entries}
    record = packing.loads(snapshot.header["record"]) if snapshot is not None else None
    # Opening a checkpoint takes time, and one that is older than the snapshot and was finished cannot matter.
    step = -1 if snapshot is None else snapshot.step
    offer = _offer(snapshot, [e for e in entries if e.step > step or e.record is None], inspect)
    offers = gather(offer)
    has_snapshot = {other.snapshot_step for other in offers} == {step}
    if not has_snapshot and any(other.snapshot_step is not None for other in offers):
        offers = gather(_offer(None, entries, inspect))

    def findings(place: tuple[int, str]) -> list[tuple[str, bool]]:
        return [other.checkpoints.get(place, (UNSEEN, False)) for other in offers]

    places = sorted({place for other in offers for place in other.checkpoints})
    torn = [place[1] for place in places if any(found == TORN for found, _ in findings(place))]
    if torn:
        for path in torn if rank == 0 and index is not None else ():
            warn(f"passing over {path}, which was not written to its end")
            index.set_aside(path)  # type: ignore[union-attr]
        gather(None)
    whole = [place for place in places if all(found == WHOLE for found, _ in findings(place))]
    exact = [place for place in whole if all(has_record for _, has_record in findings(place))]
    if has_snapshot and snapshot is not None and not (exact and exact[-1][0] > step):
        return Resumption(step, snapshot.world_size, record, snapshot), torn
    if not whole:
        return None, torn
    entry = by_place[(exact or whole)[-1]]
    is_exact = bool(exact) and entry.world_size == len(offers)
    record = packing.loads(entry.record) if is_exact and entry.record else None
    resumption = Resumption(entry.step, entry.world_size, record, path=entry.path)
    if not exact:
        resumption.inexact.append(
            f"only what the framework itself keeps in {entry.path} is restored"
        )
    return resumption, torn


def _offer(
    snapshot: Snapshot | None, entries: list[Entry], inspect: Callable[[Entry], str]
) -> Offer:
    checkpoints = {
        (entry.step, entry.path): (inspect(entry), entry.record is not None) for entry in entries
    }
    return Offer(None if snapshot is None else snapshot.step, checkpoints)
