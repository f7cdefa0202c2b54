"""A writer and a reader with which `torch.distributed.checkpoint` keeps its state dict as a snapshot.

    snapshots = remuster.dcp.Snapshots()
    if snapshots.step is not None:
        dcp.load(state, storage_reader=snapshots.reader())
    for step in ...:
        ...
        if snapshots.is_due(step):
            dcp.save(state, storage_writer=snapshots.writer(step))

Each rank keeps all of its own shards, so the snapshot serves the same ranks again, and no other number of them.
"""

from __future__ import annotations

import io
import os
import time
from typing import Any, ClassVar

import torch
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from remuster._frameworks.resumption import gather
from remuster._snapshots import agent
from remuster._snapshots.layout import Capture
from remuster._snapshots.reading import Snapshot, Unavailable
from remuster._snapshots.taker import Taker
from remuster._training import packing, progress
from remuster._training.errors import warn
from remuster._training.link import Link

__all__ = ["Snapshots"]

# The ranks agree on the next interval after this many snapshots, since `dcp.save` is a collective.
AGREE_EVERY = 8


class Snapshots:
    """Make one, on every rank, once the process group has been formed. Without `remuster run` it does nothing."""

    def __init__(self) -> None:
        # The step of the snapshot that there is to restore.
        self.step: int | None = None
        self._snapshot: Snapshot | None = None
        self._taker: Taker | None = None
        self._due_at = self._count = 0
        self._every = 1
        writing, reading = agent.connect(), agent.connect()
        self._link = Link.open(lambda: 0) if writing and reading else None
        if self._link is None or writing is None or reading is None:
            return
        orders, rank = self._link.join(after=0), int(os.environ["RANK"])
        self._link.offer([])
        self._taker = Taker(
            agent.Agent(writing, orders.generation, rank), orders.snapshots["schedule"]
        )
        self._link.report(stage="training")
        if orders.snapshots["restores"]:
            self._open(agent.Agent(reading, orders.generation, rank), rank)
        else:
            reading.close()

    def _open(self, own: agent.Agent, rank: int) -> None:
        try:
            self._snapshot = Snapshot(own, rank)
        except Unavailable as error:
            warn(f"rank {rank} cannot restore its snapshot: {error}")
        if (
            all(gather(self._snapshot is not None and "items" in self._snapshot.header))
            and self._snapshot
        ):
            self.step = self._snapshot.step

    def reader(self) -> StorageReader:
        if self.step is None or self._snapshot is None or self._link is None:
            raise RuntimeError(
                "there is no snapshot to read; call reader() only if `step` is not None"
            )
        self._link.report(restored_from=self._snapshot.origin)
        progress.note_resumed()
        return _Reader(self._snapshot)

    def is_due(self, step: int) -> bool:
        """Whether to save after this many steps. All ranks call this after every step, and get the same answer."""
        if self._taker is None:
            return False
        if self._snapshot is not None:
            self._snapshot.release()
        self._taker.note_boundary(step)
        if step < self._due_at:
            return False
        self._count += 1
        if self._count % AGREE_EVERY == 1:
            intervals = gather(None if self._taker.is_off else self._taker.interval())
            if None in intervals:
                self._taker = None
                return False
            self._every = max(intervals)
        self._due_at = step + self._every
        return True

    def writer(self, step: int) -> StorageWriter:
        """`dcp.save` returns once the copy is under way. The optimizer's next step waits for it."""
        if self._taker is None:
            raise RuntimeError("no snapshot is due; call writer() only if is_due(step)")
        return _Writer(self._taker, step)


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


class _Storage:
    """The calls that a snapshot has no use for."""

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        pass

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False


class _Writer(_Storage, StorageWriter):
    # A planner that caches its plans gives an empty one while nothing has changed.
    last_items: ClassVar[list[planner.WriteItem]] = []

    def __init__(self, taker: Taker, step: int) -> None:
        self._taker, self._step = taker, step
        self._items: list[planner.WriteItem] = []
        self._began = time.perf_counter()

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: planner.SavePlan) -> planner.SavePlan:
        # The global plan gives what several ranks have to one of them, but each must be able to restore alone.
        self._items = plan.items if getattr(plan, "usable", True) else _Writer.last_items
        _Writer.last_items = self._items
        return plan

    def write_data(
        self, plan: planner.SavePlan, planner: planner.SavePlanner
    ) -> Future[list[WriteResult]]:
        self._planner = planner
        self._taker.add_stall(time.perf_counter() - self._began)
        self._taker.take(0, self._step, self._capture, is_due=True)
        return _done([])

    def _capture(self) -> Capture:
        capture = Capture(None, can_be_saved=False)
        described: list[tuple[str, Any]] = []
        tensors: dict[int, torch.Tensor] = {}
        for number, item in enumerate(self._items):
            data = self._planner.resolve_data(item)
            if isinstance(data, io.BytesIO):
                described.append((item.index.fqn, data.getvalue()))
                continue
            described.append((item.index.fqn, item.tensor_data))
            # Buffers and generators change before the optimizer's step, and are small.
            is_small = packing.is_small(data)
            tensors[number] = data.detach().clone() if is_small else data
        capture.header = {"items": described}
        capture.add("tensors", tensors, is_shared=False)
        return capture

    def finish(self, metadata: metadata.Metadata, results: list[list[WriteResult]]) -> None:
        pass


class _Reader(_Storage, StorageReader):
    def __init__(self, snapshot: Snapshot) -> None:
        self._items = snapshot.header["items"]
        self._tensors = snapshot.views("tensors")

    def read_metadata(self, *args: Any, **kwargs: Any) -> metadata.Metadata:
        found: dict[str, Any] = {}
        for name, data in self._items:
            if isinstance(data, bytes):
                found[name] = metadata.BytesStorageMetadata()
            else:
                whole = metadata.TensorStorageMetadata(data.properties, data.size, [])
                found.setdefault(name, whole).chunks.append(data.chunk)
        return metadata.Metadata(found)

    def set_up_storage_reader(
        self, metadata: metadata.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: planner.LoadPlan) -> planner.LoadPlan:
        return plan

    def read_data(self, plan: planner.LoadPlan, planner: planner.LoadPlanner) -> Future[None]:
        blobs = {name: data for name, data in self._items if isinstance(data, bytes)}
        shards = {
            (self._items[n][0], tuple(self._items[n][1].chunk.offsets)): view
            for n, view in self._tensors.items()
        }
        for item in plan.items:
            name = item.storage_index.fqn
            if name in blobs:
                planner.load_bytes(item, io.BytesIO(blobs[name]))
                continue
            source = shards[name, tuple(item.storage_index.offset or ())]
            for dimension, (offset, length) in enumerate(zip(item.storage_offsets, item.lengths)):
                source = source.narrow(dimension, offset, length)
            target = planner.resolve_tensor(item).detach()
            target.copy_(source)
            planner.commit_tensor(item, target)
        return _done(None)
