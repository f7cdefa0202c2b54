"""When checkpoints are written, and by whom."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any, Protocol

from remuster._snapshots.staging import Loan, Staged
from remuster._training import agreement, on_demand, progress, records
from remuster._training.checkpoint import layouts, processes
from remuster._training.checkpoint.directory import Directory
from remuster._training.checkpoint.outcomes import Outcomes
from remuster._training.checkpoint.ownership import Claimant
from remuster._training.checkpoint.writer import Draft, Share, Writer
from remuster._training.errors import Diverged, RecoveryError
from remuster._training.group import Group
from remuster._training.holdings import Holdings
from remuster._training.link import Link, Orders
from remuster._training.records import Record


class TakeSnapshot(Protocol):
    def __call__(self, borrows: bool) -> Loan | None:
        """Take a snapshot of the present boundary, and return it if this rank `borrows` it."""


class Saver:
    def __init__(self, holdings: Holdings, path: Path | None, every: int | None, keep: int) -> None:
        self.enabled = path is not None
        self._writer = Writer(Directory(path or Path(), keep))
        self.directory = self._writer.files if self.enabled else None
        self.requested = False
        self._holdings = holdings
        self._every = every
        self._last: futures.Future[None] | None = None
        self._outcomes = Outcomes()
        self._request: on_demand.Request | None = None

    def begin_generation(self, group: Group, orders: Orders, link: Link | None) -> None:
        """All ranks call this."""
        self._group = group
        self._side_group: Any = None
        # Every rank must count from the same step, and a new one knows only where it resumed.
        self._counted_from: int | None = None
        self._outcomes.begin_generation(link)
        if link is not None:
            self._writer.on_saved = lambda step: link.report(saved=step)
        if not self.enabled:
            return
        progress.take_over_checkpoints()
        on_demand.catch()
        collective = self._collective = group.collective()
        pid = processes.supervisor(link.agent_pid if link else None)
        supervisor = self._supervisor = processes.name(pid)
        self._writer.files.ownership.ends_with_process = pid == os.getpid()

        def claim_beside_training() -> None:
            supervisors = collective.gather(supervisor)
            if group.rank == 0:
                error = self._claim(orders, supervisors)
                if error is not None and error.is_final:
                    self._outcomes.stop_training(group, error)

        if orders.live:
            # Survivors already have the state, so they do not wait for the disk.
            self._writer.submit(claim_beside_training)
            return
        self.wait()
        error = collective.decide(supervisor, lambda supervisors: self._claim(orders, supervisors))
        if error is not None:
            raise error

    def _claim(self, orders: Orders, supervisors: list[str]) -> RecoveryError | None:
        files, run = self._writer.files, hashlib.sha256(orders.key.encode()).hexdigest()[:16]
        has_saved = orders.checkpointed is not None
        try:
            files.claim(
                Claimant(
                    orders.job, run, orders.generation, list(dict.fromkeys(supervisors)), has_saved
                )
            )
        except RecoveryError as error:
            return error
        except OSError as error:
            return RecoveryError(
                f"cannot write checkpoints to {files.path}: {error}; choose another checkpoint_dir"
            )
        return None

    def begin_training(self) -> None:
        """All ranks call this, once they have their state."""
        if self.enabled:
            self._request = on_demand.Request(self._group, lambda: self._holdings.step)

    def end_training(self) -> None:
        request, self._request, self.requested = self._request, None, False
        if request is not None:
            request.close()

    def begin_loop(self) -> None:
        if self._counted_from is None:
            self._counted_from = self._holdings.step
        if self.enabled:
            self._holdings.boundaries.finiteness.begin_loop()

    def may_be_due(self) -> bool:
        request = self._request
        return request is not None and (self._is_asked() or request.may_be_due(self._holdings.step))

    def _is_asked(self) -> bool:
        step, every, before = self._holdings.step, self._every, self._counted_from
        passed = every is not None and before is not None and step // every > before // every
        return passed or self.requested

    def save_if_due(self, record: Callable[[], Record], snapshot: TakeSnapshot) -> None:
        """All ranks call this at each boundary. A failure to write does not stop training."""
        self._outcomes.check()
        if self._request is None:
            return
        step, is_signalled = self._holdings.step, self._request.is_due(self._holdings.step)
        self.requested |= is_signalled
        if self._is_asked():
            saved = self._submit(record(), snapshot)
            if is_signalled and self._group.rank == 0:
                text = f"remuster: wrote the checkpoint of step {step}, on SIGUSR1\n"
                saved.add_done_callback(lambda done: done.exception() or sys.stderr.write(text))
        self._counted_from = step

    def save_at_end(self, record: Record) -> None:
        """Write the checkpoint at the end of a loop, and wait for it. All ranks call this."""
        futures.wait([self._submit(record, is_retried=True)])
        self._outcomes.check()

    def save_after_loop(self, record: Record, is_intact: bool) -> None:
        """Like `save_at_end`, but for a loop that the script has left early."""
        # A script that leaves its loop on a signal has not finished, and is to go on from there.
        is_resumable = on_demand.script_handles_notice()
        options = {"is_retried": True, "is_after_loop": True, "is_resumable": is_resumable}
        futures.wait([self._submit(record, None, is_intact, **options)])
        self._outcomes.check()

    def _submit(
        self,
        record: Record,
        snapshot: TakeSnapshot | None = None,
        is_intact: bool = True,
        **options: bool,
    ) -> futures.Future[None]:
        """With `snapshot`, training goes on while the checkpoint is written."""
        holdings, group, collective = self._holdings, self._group, self._collective
        background, staged = snapshot is not None, None
        layout = holdings.layout or layouts.REPLICATED
        busy = self._last is not None and not self._last.done()
        together = layout != layouts.REPLICATED
        # Training does not wait for a slow disk, unless the ranks would have to agree to skip.
        skip = busy and background and not (self.requested or together)
        self.requested, self._counted_from = False, record.step
        draft = Draft(record.step, layout, None)
        if together or (group.rank == 0 and not skip):
            self.wait()
            # An aborted collective leaves garbage, and gathering a state may take collectives too.
            group.check()
            state = layouts.state_dicts(holdings.parts, layout) if is_intact else None
            fault = holdings.boundaries.finiteness.fault() if is_intact else None
            group.check()
            if layout == layouts.SHARDED and self._side_group is None:
                self._side_group = layouts.new_side_group()
            if snapshot is not None:
                staged = Staged(state, snapshot(borrows=True))
                state = staged.state
            # Writing counts as a heartbeat only while training waits for it.
            on_progress = (lambda: None) if background else progress.beat
            draft = Draft(
                record.step, layout, state, fault, on_progress, self._side_group, **options
            )
        elif snapshot is not None:
            # The first rank needs this one's share of the snapshot.
            snapshot(borrows=False)
        share = Share(record, 0 if together else holdings.boundaries.digest(), is_intact)

        def write() -> None:
            with self._outcomes.of(group, record.step, is_attempt=not skip):
                if staged is not None:
                    staged.fill()
                self._writer.write(draft, share, collective)

        self._last = self._writer.submit(write)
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
                self._submit(record).result()
                outcome["steps_lost"] = 0
        except Exception as error:
            if record is not None and orders.halted:
                return
            outcome["error"] = str(error)
        link.report(dumped=order["number"], **{"error": None, **outcome})

    def _dump_alone(self, orders: Orders, sources: list[Any]) -> int:
        holdings, boundaries = self._holdings, self._holdings.boundaries
        found = records.collect(sources, orders.key)
        size = boundaries.kept[-1].record.world_size
        found.setdefault(min(self._group.rank, size - 1), []).extend(
            m.record for m in boundaries.kept
        )
        theirs = [[r for r in found.get(rank, []) if r.world_size == size] for rank in range(size)]
        step, steps_lost = agreement.choose_step(
            boundaries.held(), [records.boundaries(own) for own in theirs], holdings.step
        )
        if len({records.trails(own).get(step) for own in theirs} - {None}) > 1:
            raise Diverged.at(step)
        boundaries.roll_back(step)
        state = layouts.state_dicts(holdings.parts, layouts.REPLICATED)
        chosen = [records.nearest(own, step) for own in theirs]
        fault = boundaries.finiteness.fault()
        draft = Draft(step, layouts.REPLICATED, state, fault, progress.beat)

        def write() -> None:
            error = self._claim(orders, [self._supervisor])
            if error is not None:
                raise error
            with self._outcomes.of(self._group, step, is_attempt=True):
                self._writer.write_alone(draft, chosen)

        self._writer.submit(write).result()
        return steps_lost

    def wait(self) -> None:
        if self._last is not None:
            futures.wait([self._last])

    def check_last(self) -> None:
        """Raise unless the last checkpoint was written."""
        self.wait()
        if self.enabled and self._group.aborted:
            # The write may have been cut short, and the ranks will recover and write it again.
            self._group.check()
        self._outcomes.check_last()

    def end_call(self) -> None:
        """Finish up, once the training function has returned on all the ranks that wait for each other."""
        if self.enabled:
            self._writer.files.ownership.ends_with_process = True
            self._writer.submit(self._collective.close).result()

    def finish_files(self) -> None:
        """Wait for a checkpoint that needs no more from any peer, and begin no other."""
        self._writer.finishing.acquire()
        self._writer.files.release()

    def finish(self) -> None:
        with self._writer.finishing, contextlib.suppress(OSError):
            self._writer.files.release()
