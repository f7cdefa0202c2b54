"""The training loop of one epoch: what happens at each step boundary."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from remuster import _rank
from remuster._training import parts, progress
from remuster._training.checkpoint import layouts
from remuster._training.errors import Diverged, RecoveryError, warn
from remuster._training.group import Group
from remuster._training.holdings import Holdings
from remuster._training.link import Link, Orders
from remuster._training.marks import Mark
from remuster._training.pitfalls import Pitfalls
from remuster._training.position import Position
from remuster._training.records import Keeper, Record
from remuster._training.restoring import Arrival
from remuster._training.saving import Saver

LIVE_STRATEGIES = ["retry", "hot-switch", "recover-in-place", "recover", "elastic-training"]


class Loop:
    def __init__(
        self,
        holdings: Holdings,
        saver: Saver,
        group: Group,
        orders: Orders,
        link: Link | None,
        breakable: bool,
    ) -> None:
        self.holdings = holdings
        self._marks = holdings.marks
        self._saver = saver
        self._group = group
        self._orders = orders
        self._link = link
        self._breakable = breakable
        self._keeper: Keeper | None = None
        self.pitfalls = Pitfalls(holdings, group.rank, group.size)
        self.epoch_loops = holdings.epoch_loops
        self._in_epochs = False
        # The `total` of a loop whose step has not been finished.
        self._open: int | None = None
        self._in_step = False
        self._updated = self._verified = False
        self._wrappers: list[DistributedDataParallel] = []
        self._unwatched: list[DistributedDataParallel] = []
        self._hook = register_optimizer_step_pre_hook(
            _rank.untraced(lambda optimizer, _args, _kwargs: self._before_update(optimizer))
        )

    def begin(self, arrival: Arrival | None) -> None:
        link = self._link
        progress.take_over(self.holdings.step)
        if self._breakable:
            orders = self._orders
            local = orders.variables["GROUP_WORLD_SIZE"] == "1"
            self._keeper = self._group.adopt(Keeper(orders.keeper, orders.seal(), local))
        if arrival is not None:
            self._marks.kept.clear()
            self._hold(arrival)
            if self._keeper is not None:
                self._keeper.put(self._group.rank, "0", arrival.record, wait=True)
        if self.holdings.arrival is not None:
            self.holdings.arrival.rewind(self.holdings)
        if link is not None:
            lost, inexact = (arrival.steps_lost, arrival.inexact) if arrival else (None, [])
            self._offer()
            link.report(stage="training", steps_lost=lost, inexact=inexact)
        if arrival is not None and not self._orders.live and self._group.rank == 0:
            sys.stderr.write(
                f"remuster: resuming at step {arrival.record.step}, from {arrival.origin}\n"
            )
        elif arrival is None and self._orders.epoch > 1 and link and self._group.rank == 0:
            warn("there is no checkpoint, so training begins again at step 0")
        if arrival is not None and link is None:
            for note in arrival.inexact:
                warn(f"not exact: {note}")

    def end(self) -> None:
        # There may have been no step left to make.
        progress.show_work()
        if self._saver.requested and self._group.rank == 0 and self._open is not None:
            warn("state.save() wrote nothing, because the loop was left before the end of the step")
        self._close_loop()
        self._check_arrived()

    def _check_arrived(self) -> None:
        """What runs between loops runs again on the way back, and may have decided to stop."""
        arrival = self.holdings.arrival
        if arrival is None or not arrival.passed_a_loop:
            return
        if arrival.record.open()["position"]["calls"] <= self.holdings.calls:
            text = (
                f"the training function returned without reaching the loop of step "
                f"{arrival.record.step}, at which the state from {arrival.origin} was left; if it "
                "stops early between loops, count those with state.epochs"
            )
            # A new job may well have been given fewer steps.
            if self._orders.epoch > 1:
                raise RecoveryError(text)
            if self._group.rank == 0:
                warn(text)

    def close(self) -> None:
        self._hook.remove()
        # Their hooks refer to this loop, and a cycle would keep their process group alive.
        self._wrappers.clear()
        self._unwatched.clear()
        progress.hand_back()
        self._saver.requested = False

    def register(self, new: dict[str, parts.Part]) -> None:
        if self.holdings.register(new) and self.holdings.arrival is not None:
            self._hold(self.holdings.arrival)

    def _hold(self, arrival: Arrival) -> None:
        """Mark the restored state, unless this rank does not have all of it yet."""
        if self._breakable and self._is_replicated() and not arrival.waiting:
            self._marks.take(arrival.record, self._marks.bulk())

    def is_restored(self, module: object) -> bool:
        """Whether all ranks already have the same weights in `module`."""
        module = getattr(module, "_orig_mod", module)
        registered = any(part.target is module for part in self.holdings.parts.values())
        return registered and (self.holdings.arrival is not None or self._verified)

    def adopt(self, wrapper: DistributedDataParallel) -> None:
        self._wrappers.append(wrapper)
        self._unwatched.append(wrapper)
        self._group.adopt(_Unhooking(wrapper))

    def epochs(self, total: int) -> Iterator[int]:
        if self._in_epochs or self._in_step:
            raise RuntimeError("state.epochs() cannot be used within another loop of the state")
        self._close_loop()
        number, position, arrival = self.epoch_loops, self._marks.position, self.holdings.arrival
        self.epoch_loops += 1
        if number == len(position.epochs):
            position.epochs.append(0)
        earlier = len(position.left_early) - (len(arrival.skips) if arrival else 0)
        self._in_epochs = True
        try:
            while position.epochs[number] < total:
                yield position.epochs[number]
                position.epochs[number] += 1
                self._forget_loops(position, earlier)
        except GeneratorExit:
            position.epochs[number] = sys.maxsize
            self._forget_loops(position, earlier)
            raise
        finally:
            self._in_epochs = False

    def _forget_loops(self, position: Position, kept: int) -> None:
        """The script will not come past the loops of a finished epoch again."""
        self._open = None
        del position.left_early[kept:]

    def _close_loop(self) -> None:
        if self._open is not None:
            self._marks.position.left_early.append(self._open)
            self._open = None

    def steps(self, total: int) -> Iterator[int]:
        holdings, marks, arrival = self.holdings, self._marks, self.holdings.arrival
        self.pitfalls.loop_began = True
        self._close_loop()
        if arrival is not None and (total in arrival.skips or total <= holdings.step):
            return self._pass_over(arrival, total)
        if total <= holdings.step:
            return
        self._survey()
        if arrival is not None:
            self._resume(arrival)
        marks.position.calls, settled = holdings.calls, marks.is_settled
        try:
            while holdings.step < total:
                if settled:
                    self._pass_boundary()
                if self._orders.halted:
                    self._group.check()
                marks.leave_boundary()
                self._open, self._in_step = total, True
                yield holdings.step
                self._open, self._in_step = None, False
                holdings.step += 1
                progress.count_step()
                settled = marks.settle()
                self.pitfalls.end_step()
                if self._breakable and self._is_replicated():
                    marks.extend_trail(holdings.step)
                self._updated |= not marks.has_optimizer()
        finally:
            self._in_step = False
        self._end_loop(settled)

    def _pass_over(self, arrival: Arrival, total: int) -> None:
        """A loop that had ended before the state was left."""
        if total in arrival.skips:
            arrival.skips.remove(total)
        elif total == self.holdings.step and arrival.record.open()["ending"]:
            return self._resume(arrival)
        arrival.passed_a_loop = True
        arrival.rewind(self.holdings)

    def _resume(self, arrival: Arrival) -> None:
        self.holdings.arrival, step = None, self.holdings.step
        unclaimed = [name for name in arrival.names() if name not in self.holdings.parts]
        if unclaimed:
            text = f"the state from {arrival.origin} has `{unclaimed[0]}`, which is not registered"
            if self._orders.live:
                raise RecoveryError(f"{text}; register every object before the loop begins")
            if self._group.rank == 0:
                warn(text)
        if self._marks.digest() != arrival.digest:
            raise RecoveryError(
                f"the training function changed weights that had been restored to step {step}, "
                "before its loop; do that outside the function, or only if state.step == 0"
            )
        arrival.rewind(self.holdings)

    def _survey(self) -> None:
        for part in self.holdings.parts.values():
            part.survey()
        for wrapper in self.pitfalls.plain_wrappers(depth=2):
            if wrapper not in self._wrappers:
                self.adopt(wrapper)
                self.pitfalls.note_plain(wrapper)
        for wrapper in self._wrappers:
            self.pitfalls.check_registered(wrapper)

    def _before_update(self, optimizer: Any) -> None:
        if not self._in_step:
            return
        if self._breakable:
            self._group.check()
        progress.beat()
        self._updated = True
        self.pitfalls.note_update(optimizer, self._marks.note_update(optimizer))

    def _watch_forward(self) -> None:
        hook = _rank.untraced(lambda wrapper, _inputs, _output: self._after_forward(wrapper))
        while self._unwatched:
            self._unwatched.pop().register_forward_hook(hook)

    def _after_forward(self, wrapper: DistributedDataParallel) -> None:
        """With no undo, a peer may finish this step without this rank, and be unable to go back."""
        syncs = torch.is_grad_enabled() and wrapper.require_backward_grad_sync
        if self._keeper is not None and self._in_step and syncs and self._is_replicated():
            record, _ = self._marks.record(self.holdings.step, self._group.size, within=True)
            self._marks.within = record
            self._keeper.put(self._group.rank, "within", record)

    def _pass_boundary(self) -> None:
        mark = self._mark(ending=False)
        if self._saver.is_due():
            self._saver.save(self._record(mark, ending=False), background=True)
        if self._link is not None and self._orders.pausing:
            self._pause(self._link, self._record(mark, ending=False))

    def _end_loop(self, settled: bool) -> None:
        mark = self._mark(ending=True) if settled else None
        if self._saver.enabled:
            loose = "gradients that had been accumulated at the end of the loop were not saved"
            record = self._record(mark, ending=True, cautions=[] if settled else [loose])
            self._saver.save(record, background=False)

    def _record(self, mark: Mark | None, **options: Any) -> Record:
        if self.holdings.layout is None:
            self._verify()
        if mark is not None:
            return mark.record
        return self._marks.record(self.holdings.step, self._group.size, **options)[0]

    def _mark(self, ending: bool) -> Mark | None:
        """The mark comes first, since anything that needs a peer may fail."""
        holdings, mark = self.holdings, None
        if self._keeper is not None and holdings.layout in (None, layouts.REPLICATED):
            record, bulk = self._marks.record(holdings.step, self._group.size, ending=ending)
            self._keeper.put(self._group.rank, self._marks.slot_for(record.step), record)
            mark = self._marks.take(record, bulk)
            if self._unwatched and mark.copies is None:
                self._watch_forward()
        if self._updated and not self._verified:
            self._verify()
        return mark

    def _is_replicated(self) -> bool:
        return self.holdings.layout == layouts.REPLICATED

    def _verify(self) -> None:
        """Find out whether the ranks are replicas, which shows once they have made an update."""
        holdings, group = self.holdings, self._group
        layout = layouts.declared(holdings.parts, group.size)
        if layout == layouts.REPLICATED:
            alike = holdings.may_be_replicated and group.council().decide(
                self._marks.digest(), lambda digests: len(set(digests)) == 1
            )
            if not alike and self._is_replicated() and holdings.may_be_replicated:
                raise Diverged.at(holdings.step)
            layout = layout if alike else layouts.PER_RANK
        holdings.layout, self._verified = layout, self._updated
        if layout != layouts.REPLICATED:
            self._marks.kept.clear()
        self._offer()

    def _offer(self) -> None:
        if self._link is not None and self.holdings.layout is not None:
            live = LIVE_STRATEGIES if self._breakable and self._is_replicated() else []
            self._link.offer(live + ["dump"] * self._saver.enabled)

    def _pause(self, link: Link, record: Record) -> None:
        orders, step = self._orders, self.holdings.step

        def is_held() -> bool:
            here = orders.pause_at is None or step >= orders.pause_at
            return orders.pausing and step >= orders.promise and here and not orders.halted

        if not is_held():
            return
        if orders.haven is not None and self._keeper is not None:
            with contextlib.closing(Keeper(orders.haven, orders.seal())) as haven:
                haven.put(self._group.rank, "0", record, wait=True)
        if self._keeper is not None:
            self._keeper.flush()
        link.report(stage="paused", holds=step)
        while is_held():
            link.wait(lambda: orders.dump or not is_held())
            if orders.dump and not orders.halted:
                self._saver.dump(orders, link, record)
        if not orders.halted:
            link.report(stage="training", holds=None)


class _Unhooking:
    """A wrapper that was left in the middle of a step would take part in the next one's."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper = wrapper

    def close(self) -> None:
        self._wrapper._remove_autograd_hooks()  # type: ignore[no-untyped-call]
