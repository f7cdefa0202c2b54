"""Brings every rank to the state of one step boundary, from a peer, a snapshot or a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from remuster._snapshots.agent import Agent
from remuster._snapshots.reading import Snapshot, Unavailable
from remuster._training import agreement, generators, parts, progress, records, sources
from remuster._training.checkpoint import directory, layouts, reader
from remuster._training.errors import RecoveryError, warn
from remuster._training.group import Group
from remuster._training.holdings import Holdings
from remuster._training.link import Orders
from remuster._training.records import Record
from remuster._training.store import StoreCollective
from remuster._training.transfer import Channel


@dataclass
class Restored:
    record: Record
    source: sources.Source
    steps_lost: int | None = None
    inexact: list[str] = field(default_factory=list)
    # The digest of the replicated state as it was restored. The script must not change it before its loop.
    digest: int = 0
    # The loops that were broken out of, and that the script has yet to pass over again.
    skips: list[int] = field(default_factory=list)
    passed_a_loop: bool = False

    def names(self) -> list[str]:
        return list(self.record.open()["parts"])

    def load(self, new: dict[str, parts.Part], holdings: Holdings) -> None:
        """Restore objects, which may replace older ones of the same name. With shards, this is a collective."""
        missing = [name for name in new if name not in self.names()]
        if missing:
            raise RecoveryError(
                f"the state from {self.source.name} has no `{missing[0]}`, only "
                f"{', '.join(f'`{name}`' for name in self.names())}; register the objects under "
                "the names that they were saved with, or choose another checkpoint_dir"
            )
        old = {name: holdings.parts.get(name) for name in new}
        holdings.parts.update(new)
        self.source.prepare(list(new), holdings.parts)
        body = self.record.open()
        entries = body["parts"]
        for name, part in new.items():
            before = old[name]
            try:
                if isinstance(part, parts.Optimizer):
                    part.regroup(body["groups"].get(name), holdings.parts)
                is_filled = self.source.fill(name, part, entries[name])
                if not is_filled and before is not None and before is not part:
                    part.load_state_dict(before.state_dict())
                part.survey()
                part.load_entry(entries[name])
            except (RuntimeError, ValueError, KeyError, IndexError) as error:
                raise RecoveryError(
                    f"`{name}` does not fit the state from {self.source.name}: {error}"
                ) from None
        self.digest = holdings.boundaries.digest()

    def rewind(self, holdings: Holdings) -> None:
        """Undo what the training function has done to the record on its way to the loop."""
        body = self.record.open()
        for name, part in holdings.parts.items():
            if part.restorable_twice:
                part.load_entry(body["parts"][name])
        generators.restore(body["generators"])


def restore(
    holdings: Holdings,
    group: Group,
    orders: Orders,
    files: directory.Directory | None,
    connect: Callable[[], Agent | None],
) -> Restored | None:
    """Restore the state, or return None if it stays as it is. All ranks call this."""
    if holdings.begun and not orders.live:
        return None
    collective = group.collective()
    for part in holdings.parts.values():
        part.survey()
    if orders.live:
        restored: Restored | None = _from_peer(holdings, group, orders, collective)
    else:
        agent = connect() if orders.snapshots.get("restores") and not orders.later else None
        restored = _from_snapshot(holdings, group, orders, agent, collective) if agent else None
        manifest = not restored and files and reader.newest(files, collective, orders.checkpointed)
        restored = _from_checkpoint(holdings, group, manifest, collective) if manifest else restored
    holdings.begun = True
    if restored is not None:
        holdings.step = restored.record.step
        holdings.boundaries.forget_gradients()
        restored.inexact += holdings.boundaries.resume(restored.record)
        if not orders.live:
            holdings.boundaries.finiteness.start_over("nonfinite" in restored.record.open())
        restored.skips = list(holdings.boundaries.position.left_early)
    holdings.restored = restored
    return restored


def _from_peer(
    holdings: Holdings, group: Group, orders: Orders, collective: StoreCollective
) -> Restored:
    boundaries = holdings.boundaries
    own = [boundary.record for boundary in boundaries.kept]
    survivor = bool(own)
    if survivor and boundaries.within is not None:
        own.append(boundaries.within)
    elif not survivor:
        found = records.collect(orders.sources, orders.key, only=group.rank).get(group.rank, [])
        own = [record for record in found if record.world_size == group.size]
    offer = agreement.Offer(
        {step: boundary.digest() for step, boundary in boundaries.held().items()},
        records.boundaries(own),
        own[-1].world_size if survivor else None,
        holdings.step if survivor else None,
        records.trails(own),
    )
    plan = collective.decide(offer, agreement.plan)

    channel = Channel(group, plan.source, plan.receivers)
    peers: Record | None = None
    waiting: dict[str, Any] = {}
    if group.rank not in plan.receivers:
        peers = boundaries.roll_back(plan.step)
    if group.rank == plan.source and channel.involves:
        channel.send((layouts.state_dicts(holdings.parts, layouts.REPLICATED), peers))
    elif channel.involves:
        boundaries.intact = False
        waiting, peers = channel.receive(_at_hand(holdings))
    assert peers is not None

    record = records.nearest(own, plan.step)
    source = sources.StateDicts("peer", "a peer", waiting)
    restored = _restored(group, plan.step, record, peers, plan.world_size_before, source)
    restored.steps_lost = plan.steps_lost
    restored.load(dict(holdings.parts), holdings)
    holdings.layout = layouts.REPLICATED
    if source.is_drained() and restored.digest != plan.digest:
        raise RecoveryError(
            f"rank {group.rank} differs from rank {plan.source} in a large tensor that is not in "
            "any state_dict, such as a buffer that is not persistent"
        )
    return restored


def _from_snapshot(
    holdings: Holdings, group: Group, orders: Orders, agent: Agent, collective: StoreCollective
) -> Restored | None:
    try:
        snapshot: Snapshot | None = Snapshot(agent, group.rank)
    except Unavailable as error:
        snapshot = None
        warn(f"rank {group.rank} cannot restore its snapshot: {error}")
    # A framework's snapshot has no layout.
    serves = (
        snapshot is not None
        and "layout" in snapshot.header
        and snapshot.step >= (orders.checkpointed or 0)
    )
    all_serve = collective.decide(serves, all)
    if snapshot is None or not all_serve:
        if snapshot is not None:
            snapshot.release()
        return None
    progress.note_resumed()
    record, layout = Record.decode(snapshot.header["record"]), snapshot.header["layout"]
    own = record if snapshot.is_own else None
    restored = _restored(
        group, snapshot.step, own, record, snapshot.world_size, sources.Memory(snapshot)
    )
    restored.load(dict(holdings.parts), holdings)
    holdings.layout = layout if snapshot.world_size > 1 or layout != layouts.REPLICATED else None
    return restored


def _from_checkpoint(
    holdings: Holdings, group: Group, manifest: directory.Manifest, collective: StoreCollective
) -> Restored:
    path, layout = manifest.path, manifest.layout
    if layout == layouts.PER_RANK and manifest.world_size != group.size:
        raise RecoveryError(
            f"{path} holds a different state for each of {manifest.world_size} ranks, so it cannot "
            f"be loaded by {group.size}"
        )
    own, peers = collective.deal(lambda: reader.records(manifest, group.size))
    is_reader = layout == layouts.PER_RANK or (layout == layouts.REPLICATED and group.rank == 0)
    waiting = layouts.read(path, layout, group.rank) if is_reader else {}
    if layout == layouts.REPLICATED and group.size > 1:
        channel = Channel(group, 0, range(1, group.size))
        if group.rank == 0:
            channel.send((waiting, None))
        else:
            # The first rank has the file mapped. The others must not each build a copy in the host's memory.
            on_gpu = [
                (name, "cuda")
                for name, part in holdings.parts.items()
                if isinstance(part, parts.Optimizer) and all(p.is_cuda for p in part.parameters())
            ]
            waiting, _ = channel.receive(_at_hand(holdings), on_gpu)
    source = (
        sources.Shards(path)
        if layout == layouts.SHARDED
        else sources.StateDicts("checkpoint", str(path), waiting)
    )
    restored = _restored(group, manifest.step, own, peers, manifest.world_size, source)
    restored.load(dict(holdings.parts), holdings)
    # What one rank wrote alone says nothing of what several will do.
    holdings.layout = layout if manifest.world_size > 1 or layout != layouts.REPLICATED else None
    return restored


def _at_hand(holdings: Holdings) -> Any:
    return layouts.state_dicts(holdings.parts, layouts.REPLICATED), None


def _restored(
    group: Group,
    step: int,
    own: Record | None,
    peers: Record,
    size_before: int,
    source: sources.Source,
) -> Restored:
    """Make up for what `own` lacks with a peer's record of the boundary."""
    if own is not None and own.step == step and not own.within:
        body = own.open()
    else:
        body = peers.open()
        if own is None:
            generators.seed(body["generators"]["torch"], group.rank)
            body["generators"] = generators.capture()
        else:
            older = own.open()
            body["generators"] = older["generators"]
            for name, entry in older["parts"].items():
                if isinstance(entry, dict) and name in body["parts"]:
                    body["parts"][name]["buffers"] = entry["buffers"]
    restored = Restored(Record.pack(step, group.size, False, body), source)
    if size_before != group.size:
        note: str | None = (
            f"the job went from {size_before} to {group.size} ranks, which changes its batches and sums"
        )
    else:
        note = records.shortfall(group.rank, own, step)
    restored.inexact += [note] if note else []
    return restored
