"""When checkpoints are written, and by whom."""

from __future__ import annotations

import contextlib
from concurrent import futures
from pathlib import Path
from typing import Any

from remuster._training import agreement, progress, records
from remuster._training.checkpoint import layouts
from remuster._training.checkpoint.directory import Directory
from remuster._training.checkpoint.writer import Draft, Writer
from remuster._training.errors import Diverged, RecoveryError, warn
from remuster._training.group import Group
from remuster._training.holdings import Holdings
from remuster._training.link import Link, Orders
from remuster._training.records import Record
from remuster._training.store import Council


class Saver:
    def __init__(self, holdings: Holdings, path: Path | None, every: int | None, keep: int) -> None:
        self.enabled = path is not None
        self._writer = Writer(Directory(path or Path(), keep))
        self.directory = self._writer.files if self.enabled else None
        self.requested = False
        self._holdings = holdings
        self._every = every
        self._last: futures.Future[None] | None = None
        self._diverged: BaseException | None = None

    def begin_epoch(self, group: Group, orders: Orders, link: Link | None) -> None:
        self._group = group
        self._council: Council | None = None
        self._side_group: Any = None
        # Every rank must count from the same step, and a new one knows only where it resumed.
        self._counted_from: int | None = None
        self._diverged = None
        if link is not None:
            self._writer.on_saved = lambda step: link.report(saved=step)
        if self.enabled and group.rank == 0:
            claim = self._claim(orders)
            if not orders.live and claim.exception() is not None:
                raise RecoveryError(
                    f"cannot write checkpoints to {self._writer.files.path}: "
                    f"{claim.exception()}; choose another checkpoint_dir"
                )

    def _claim(self, orders: Orders) -> futures.Future[None]:
        return self._writer.submit(lambda: self._writer.files.claim(orders.job, orders.epoch))

    def is_due(self) -> bool:
        if self._diverged is not None:
            raise self._diverged
        step, every = self._holdings.step, self._every
        before, self._counted_from = self._counted_from, step
        passed = every is not None and before is not None and step // every > before // every
        return self.enabled and (passed or self.requested)

    def save(self, record: Record, background: bool) -> None:
        """All ranks call this. A checkpoint that cannot be written does not stop training."""
        group, future = self._group, self._submit(record, background)

        def report(done: futures.Future[None]) -> None:
            error = done.exception()
            if isinstance(error, Diverged):
                self._diverged = error
            elif error is not None and group.rank == 0 and not group.severed:
                warn(f"the checkpoint of step {record.step} was not written: {error}")

        if background:
            future.add_done_callback(report)
        else:
            report(future)
            if self._diverged is not None:
                raise self._diverged

    def _submit(self, record: Record, background: bool) -> futures.Future[None]:
        group, layout = self._group, self._holdings.layout or layouts.REPLICATED
        busy = self._last is not None and not self._last.done()
        together = layout != layouts.REPLICATED
        # Training does not wait for a slow disk, unless the ranks would have to agree to skip.
        skip = busy and background and not (self.requested or together)
        self.requested, self._counted_from = False, record.step
        state = None
        if together or (group.rank == 0 and not skip):
            self.wait()
            state = layouts.state_dicts(self._holdings.parts, layout)
            state = layouts.staged(state) if background else state
        if self._council is None:
            self._council = group.council()
        if layout == layouts.SHARDED and self._side_group is None:
            self._side_group = layouts.new_side_group()
        # Only while training stands still is writing a sign of life.
        on_progress = (lambda: None) if background else progress.beat
        digest = 0 if together else self._holdings.marks.digest()
        draft = Draft(
            record.step, layout, state, record, digest, self._council, self._side_group, on_progress
        )
        self._last = self._writer.submit(lambda: self._writer.write(draft))
        return self._last

    def dump(self, orders: Orders, link: Link, record: Record | None = None) -> None:
        """Carry out the order to dump: with `record` as one of the paused ranks, or else alone."""
        order, orders.dump = orders.dump, None
        if order is None or (order["sources"] is None) != (record is not None):
            return
        outcome: dict[str, Any] = {}
        try:
            if record is None:
                outcome["steps_lost"] = self._dump_alone(orders, order["sources"])
            else:
                self._submit(record, background=False).result()
                outcome["steps_lost"] = 0
        except Exception as error:
            if record is not None and orders.halted:
                return
            outcome["error"] = str(error)
        link.report(dumped=order["number"], **{"error": None, **outcome})

    def _dump_alone(self, orders: Orders, sources: list[Any]) -> int:
        holdings, marks = self._holdings, self._holdings.marks
        found = records.collect(sources, orders.key)
        size = marks.kept[-1].record.world_size
        found.setdefault(min(self._group.rank, size - 1), []).extend(m.record for m in marks.kept)
        theirs = [[r for r in found.get(rank, []) if r.world_size == size] for rank in range(size)]
        step, steps_lost = agreement.choose_step(
            marks.held(), [records.boundaries(own) for own in theirs], holdings.step
        )
        if len({records.trails(own).get(step) for own in theirs} - {None}) > 1:
            raise Diverged.at(step)
        marks.roll_back(step)
        state = layouts.state_dicts(holdings.parts, layouts.REPLICATED)
        chosen = [records.nearest(own, step) for own in theirs]
        self._claim(orders).result()
        self._writer.submit(
            lambda: self._writer.write_alone(step, state, chosen, progress.beat)
        ).result()
        return steps_lost

    def wait(self) -> None:
        if self._last is not None:
            futures.wait([self._last])

    def finish_files(self) -> None:
        """Wait for a checkpoint that needs no more from any peer, and begin no other."""
        self._writer.finishing.acquire()
        self._writer.files.release()

    def finish(self) -> None:
        with self._writer.finishing, contextlib.suppress(OSError):
            self._writer.files.release()
