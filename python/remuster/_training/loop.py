"""The training loop of one generation: what happens at each step boundary."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from remuster import _rank, _torch
from remuster._snapshots import contents
from remuster._snapshots.agent import Agent
from remuster._snapshots.layout import Capture
from remuster._snapshots.staging import Loan
from remuster._snapshots.taker import Taker
from remuster._training import parts, progress
from remuster._training.boundaries import Boundary
from remuster._training.buckets import GradientOrder
from remuster._training.checkpoint import layouts
from remuster._training.departure import Departure, Steps
from remuster._training.errors import Diverged, RecoveryError, warn
from remuster._training.group import Group
from remuster._training.holdings import Holdings
from remuster._training.link import Link, Orders
from remuster._training.lookahead import Lookahead
from remuster._training.pitfalls import Pitfalls
from remuster._training.position import Position
from remuster._training.records import Keeper, Record
from remuster._training.restoring import Restored
from remuster._training.saving import Saver
from remuster._training.updates import ACCUMULATION_STEPS_MAX, Updates

LIVE_STRATEGIES = ["retry", "hot-switch", "recover-in-place", "recover", "elastic-training"]


class Loop:
    def __init__(
        self,
        holdings: Holdings,
        saver: Saver,
        group: Group,
        orders: Orders,
        link: Link | None,
        abortable: bool,
        train: Callable[..., object] | None,
    ) -> None:
        self.holdings = holdings
        self._boundaries = holdings.boundaries
        self._saver = saver
        self._group = group
        self._orders = orders
        self._link = link
        self._abortable = abortable
        self._keeper: Keeper | None = None
        self._taker: Taker | None = None
        # Without a function, the script keeps its own DDP wrapper, which is not built again.
        self._is_light = train is None
        # The script has left the loop by `break` or by an exception, and nothing will tell which.
        self.is_abandoned = False
        self.pitfalls = Pitfalls(holdings, group.rank, group.size, train)
        self.lookahead = Lookahead(holdings, self.pitfalls)
        # With neither live recovery nor checkpoints, it does not matter whether a step has updated the weights.
        self._updates = Updates(holdings.parts) if abortable or saver.enabled else None
        self._departure: Departure | None = None
        # No checkpoint is due for the steps up to this one.
        self._first_step = 0 if orders.live else holdings.step
        self.epoch_loops = holdings.epoch_loops
        self._in_epochs = False
        # The epoch that is under way, within `epochs`.
        self.epoch: int | None = None
        # The `total` of a loop whose step has not been finished.
        self._open: int | None = None
        self.in_step = False
        self._updated = self._verified = False
        self._wrappers: list[DistributedDataParallel] = []
        self._unwatched: list[DistributedDataParallel] = []
        self._hook = register_optimizer_step_pre_hook(
            _rank.untraced(lambda optimizer, _args, _kwargs: self._before_update(optimizer))
        )

    def begin(self, restored: Restored | None, connect: Callable[[], Agent | None]) -> None:
        link, agent, self._connect = self._link, connect(), connect
        if agent is not None:
            self._taker = Taker(
                agent, self._orders.snapshots["schedule"], lambda: not self._group.aborted
            )
        progress.take_over(
            self.holdings.step, keeps_count=self._is_light and self.holdings.calls > 0
        )
        self._saver.begin_training()
        if self._abortable:
            orders = self._orders
            local = orders.variables["GROUP_WORLD_SIZE"] == "1"
            self._keeper = self._group.adopt(Keeper(orders.keeper, orders.signing_key(), local))
        if restored is not None:
            self._boundaries.kept.clear()
            self._hold(restored)
            if self._keeper is not None:
                self._keeper.put(self._group.rank, "0", restored.record, wait=True)
        if self.holdings.restored is not None:
            self.holdings.restored.rewind(self.holdings)
        if link is not None:
            lost, inexact = (restored.steps_lost, restored.inexact) if restored else (None, [])
            self._offer()
            link.report(
                stage="training",
                steps_lost=lost,
                inexact=inexact,
                takes_snapshots=agent is not None,
                restored_from=restored and restored.source.origin,
            )
        if restored is not None and not self._orders.live and self._group.rank == 0:
            sys.stderr.write(
                f"remuster: resuming at step {restored.record.step}, from {restored.source.name}\n"
            )
        elif restored is None and self._orders.generation > 1 and link and self._group.rank == 0:
            warn("there is no checkpoint, so training begins again at step 0")
        if restored is not None and link is None:
            for note in restored.inexact:
                warn(f"not exact: {note}")

    def end(self) -> None:
        if self.is_abandoned:
            self._close_loop()
            return self._saver.wait()
        # This counts as progress, since there may have been no step left to make.
        progress.show_work()
        self.pitfalls.check_loop_was_used()
        # The script may still hold the iterator of a loop that it has left.
        self._depart()
        self._save_after_loop()
        self._close_loop()
        self._check_arrived()
        self._saver.check_last()

    def _depart(self) -> None:
        total = self._open if self.in_step and self._departure is None else None
        if total is not None and self._saver.enabled and not self._group.aborted:
            # If the loop is being left on a device error, a second error here must not hide it.
            with contextlib.suppress(RuntimeError):
                self._departure = Departure(self.holdings, total, self._boundaries.has_stepped())

    def _save_after_loop(self) -> None:
        departure, updates = self._departure, self._updates
        if departure is None or updates is None:
            return
        if self.holdings.step > self._first_step or departure.stepped:
            is_intact = departure.is_intact()
            step = departure.step(is_intact and updates.open_step_updated())
            self._updated = True
            if self.holdings.layout is None:
                self._verify()
            self._saver.save_after_loop(departure.record(step, self._group.size), is_intact)

    def _check_arrived(self) -> None:
        """Complain if the function returned before it got back to the loop at which the state was saved.

        The code between loops runs again on the way there, and may have decided to stop.
        """
        restored = self.holdings.restored
        if restored is None or not restored.passed_a_loop:
            return
        if restored.record.open()["position"]["calls"] <= self.holdings.calls:
            text = (
                f"the training function returned without reaching the loop of step "
                f"{restored.record.step}, at which the state from {restored.source.name} was left; if it "
                "stops early between loops, count those with state.epochs"
            )
            # A new job may well have been given fewer steps.
            if self._orders.generation > 1:
                raise RecoveryError(text)
            if self._group.rank == 0:
                warn(text)

    def close(self) -> None:
        self._hook.remove()
        if self._taker is not None:
            self._taker.close()
        self.pitfalls.close()
        # The wrappers' hooks refer to this loop, and the cycle would keep their process group alive.
        self._wrappers.clear()
        self._unwatched.clear()
        progress.hand_back()
        self._saver.end_training()

    def register(self, new: dict[str, parts.Part]) -> None:
        if self.holdings.register(new) and self.holdings.restored is not None:
            self._hold(self.holdings.restored)

    def _hold(self, restored: Restored) -> None:
        """Keep the restored boundary, unless this rank does not have all of it yet."""
        if self._abortable and self._is_replicated() and restored.source.is_drained():
            self._boundaries.take(restored.record, self._boundaries.replicated())

    def note_inexact(self, notes: list[str]) -> None:
        """Add to what the recovery that has just ended could not put back."""
        if notes and self._link is not None:
            self._link.report(inexact=[*self._link.inexact, *notes])
        for note in notes if self._link is None else ():
            warn(f"not exact: {note}")

    def is_restored(self, module: object) -> bool:
        """Whether all ranks already have the same weights in `module`."""
        module = _torch.uncompiled(module)
        registered = any(part.target is module for part in self.holdings.parts.values())
        return registered and (self.holdings.restored is not None or self._verified)

    def adopt(self, wrapper: DistributedDataParallel) -> None:
        self._wrappers.append(wrapper)
        self._unwatched.append(wrapper)
        if not self._is_light:
            self._group.adopt(_Unhooking(wrapper))

    def epochs(self, total: int) -> Iterator[int]:
        if self._in_epochs or self.in_step:
            raise RuntimeError("state.epochs() cannot be used within another loop of the state")
        self._close_loop()
        number, position, restored = (
            self.epoch_loops,
            self._boundaries.position,
            self.holdings.restored,
        )
        self.epoch_loops += 1
        if number == len(position.epochs):
            position.epochs.append(0)
        earlier = len(position.left_early) - (len(restored.skips) if restored else 0)
        self._in_epochs, leads = True, self.lookahead.leads()
        try:
            while position.epochs[number] < total:
                self.epoch = position.epochs[number]
                yield self.epoch
                position.epochs[number] += 1
                self._forget_loops(position, earlier)
                self.lookahead.end_epoch(leads)
                if self._departure is not None:
                    self._departure.end_epoch()
        except GeneratorExit:
            position.epochs[number] = sys.maxsize
            self.lookahead.end_epoch(leads)
            self._forget_loops(position, earlier)
            raise
        finally:
            self._in_epochs, self.epoch = False, None

    def _forget_loops(self, position: Position, kept: int) -> None:
        """Forget the loops of a finished epoch, which the script will not reach again."""
        self._open = None
        del position.left_early[kept:]

    def _close_loop(self) -> None:
        if self._open is not None:
            self._boundaries.position.left_early.append(self._open)
            self._open = None

    def steps(self, total: int) -> Iterator[int]:
        return Steps(self._count(total), self._depart)

    def _count(self, total: int) -> Generator[int, None, None]:
        holdings, boundaries, restored = self.holdings, self._boundaries, self.holdings.restored
        self.pitfalls.loop_began = True
        self.lookahead.count_loop()
        self._close_loop()
        if restored is not None and (total in restored.skips or total <= holdings.step):
            return self._pass_over(restored, total)
        if total <= holdings.step:
            return
        self._survey()
        if restored is not None:
            self._resume(restored)
        boundaries.position.calls = holdings.calls
        self._saver.begin_loop()
        self.pitfalls.begin_loop()
        self.lookahead.begin_loop()
        if self._updates is not None:
            self._updates.begin_loop()
        try:
            while holdings.step < total:
                if boundaries.is_settled:
                    self._pass_boundary()
                if self._orders.halted:
                    self._group.check()
                boundaries.leave_boundary()
                self._open, self.in_step, self._departure = total, True, None
                yield holdings.step
                self._open, self.in_step = None, False
                self._end_step(total)
        except GeneratorExit:
            self._depart()
            raise
        finally:
            self.in_step = False
        self._end_loop()

    def _end_step(self, total: int) -> None:
        # An aborted collective's garbage can make a GradScaler skip the optimizer, and so the check before it.
        if self._group.asynchronous and self._group.aborted:
            self._group.check()
        holdings, boundaries, updates = self.holdings, self._boundaries, self._updates
        holdings.step += 1
        progress.count_step()
        for order in boundaries.orders.values():
            order.settle()
        if updates is not None:
            updates.end_step(boundaries.has_stepped())
        boundaries.settle()
        if updates is not None and not boundaries.is_settled and updates.streak:
            self._look_for_update(updates, is_last=holdings.step == total)
        self.pitfalls.end_step()
        self.lookahead.end_step(is_last=holdings.step == total)
        if self._abortable and self._is_replicated():
            boundaries.extend_trail(holdings.step)
        self._updated |= not boundaries.has_optimizer()

    def _look_for_update(self, updates: Updates, is_last: bool) -> None:
        """Check the weights after a step in which no optimizer ran. This waits for the device, so it is rare."""
        # All ranks check in these cases, so only then may the result lead to a collective.
        in_unison = self._keeps_boundaries() or (
            not self._verified and updates.streak <= ACCUMULATION_STEPS_MAX
        )
        if not (in_unison or is_last or self._orders.pausing or self._saver.may_be_due()):
            return
        updated = updates.last_step_updated()
        if updated and self._abortable:
            self._group.check()
        self._updated |= updated and in_unison
        self._boundaries.is_settled = updated or updates.is_idle()

    def _pass_over(self, restored: Restored, total: int) -> None:
        """Skip a loop that had ended before the state was saved."""
        if total in restored.skips:
            restored.skips.remove(total)
        elif total == self.holdings.step and restored.record.open()["ending"]:
            self._resume(restored)
            # The fault may have come before this loop's checkpoint was whole.
            orders = self._orders
            if self._saver.enabled and orders.live and (orders.checkpointed or 0) < total:
                self._saver.save_at_end(restored.record)
            return
        restored.passed_a_loop = True
        restored.rewind(self.holdings)

    def _resume(self, restored: Restored) -> None:
        self.holdings.restored, step = None, self.holdings.step
        unclaimed = [name for name in restored.names() if name not in self.holdings.parts]
        if unclaimed:
            text = f"the state from {restored.source.name} has `{unclaimed[0]}`, which is not registered"
            if self._orders.live:
                raise RecoveryError(f"{text}; register every object before the loop begins")
            if self._group.rank == 0:
                warn(text)
        if self._boundaries.digest() != restored.digest:
            raise RecoveryError(
                f"the training function changed weights that had been restored to step {step}, "
                "before its loop; do that outside the function, or only if state.step == 0"
            )
        for own, order in zip(
            self._boundaries.orders.values(), restored.record.open().get("orders", ())
        ):
            for note in own.restore(order):
                self.pitfalls.caution(note, "leave that option out")
        restored.rewind(self.holdings)
        restored.source.close()
        self.lookahead.arrive()

    def _survey(self) -> None:
        for part in self.holdings.parts.values():
            part.survey()
        modules = [part for part in self.holdings.parts.values() if isinstance(part, parts.Module)]
        registered = [module.wrapper() for module in modules if self._is_light]
        for wrapper in [*registered, *self.pitfalls.plain_wrappers(depth=2)]:
            if wrapper is not None and wrapper not in self._wrappers:
                self.adopt(wrapper)
                if not self._is_light:
                    self.pitfalls.note_plain(wrapper)
                elif id(wrapper) not in self._boundaries.orders:
                    self._boundaries.orders[id(wrapper)] = GradientOrder(wrapper)
        for wrapper in self._wrappers:
            self.pitfalls.check_registered(wrapper)

    def _before_update(self, optimizer: Any) -> None:
        if not self.in_step:
            return self.pitfalls.note_update_outside_step(optimizer)
        if self._abortable:
            self._group.check()
        progress.beat()
        self._updated = True
        self.pitfalls.note_update(optimizer, self._boundaries.note_update(optimizer))

    def _watch_forward(self) -> None:
        hook = _rank.untraced(lambda wrapper, _inputs, _output: self._after_forward(wrapper))
        while self._unwatched:
            self._unwatched.pop().register_forward_hook(hook)

    def _after_forward(self, wrapper: DistributedDataParallel) -> None:
        """Save a record in mid-step. Without undo, a peer may finish this step and be unable to go back."""
        syncs = torch.is_grad_enabled() and wrapper.require_backward_grad_sync
        if self._keeper is not None and self.in_step and syncs and self._is_replicated():
            record, _ = self._boundaries.record(self.holdings.step, self._group.size, within=True)
            self._boundaries.within = record
            self._keeper.put(self._group.rank, "within", record)

    def _pass_boundary(self) -> None:
        boundary = self._keep_boundary(ending=False)
        self._saver.save_if_due(
            lambda: self._record(boundary, ending=False),
            lambda borrows: self._snapshot_for_checkpoint(boundary, borrows),
        )
        step = self.holdings.step
        if self._link is not None and self._orders.holds(step):
            self._pause(self._link, self._record(boundary, ending=False))
        if self._taker is not None:
            self._taker.note_peers(boundary is not None and self._group.size > 1)
            self._taker.pass_boundary(0, step, lambda: self._capture(boundary))

    def _end_loop(self) -> None:
        self._departure, settled = None, self._boundaries.is_settled
        boundary = self._keep_boundary(ending=True) if settled else None
        if self._saver.enabled:
            loose = "gradients that had been accumulated at the end of the loop were not saved"
            record = self._record(boundary, ending=True, cautions=[] if settled else [loose])
            self._saver.save_at_end(record)

    def _record(self, boundary: Boundary | None, **options: Any) -> Record:
        if self.holdings.layout is None:
            self._verify()
        if boundary is not None:
            return boundary.record
        return self._boundaries.record(self.holdings.step, self._group.size, **options)[0]

    def _keep_boundary(self, ending: bool) -> Boundary | None:
        """Keep this boundary for a recovery in process, before anything that needs a peer and so may fail."""
        holdings, boundary = self.holdings, None
        if self._keeper is not None and self._keeps_boundaries():
            record, replicated = self._boundaries.record(
                holdings.step, self._group.size, ending=ending
            )
            self._keeper.put(self._group.rank, self._boundaries.slot_for(record.step), record)
            boundary = self._boundaries.take(record, replicated)
            if self._unwatched and boundary.copies is None:
                self._watch_forward()
        if self._updated and not self._verified:
            self._verify()
        return boundary

    def _keeps_boundaries(self) -> bool:
        return self._abortable and self.holdings.layout in (None, layouts.REPLICATED)

    def _is_replicated(self) -> bool:
        return self.holdings.layout == layouts.REPLICATED

    def _verify(self) -> None:
        """Find out whether the ranks are replicas, which shows once they have made an update."""
        holdings, group = self.holdings, self._group
        layout = layouts.declared(holdings.parts, group.size)
        if layout == layouts.REPLICATED:
            alike = holdings.may_be_replicated and group.collective().decide(
                self._boundaries.digest(), lambda digests: len(set(digests)) == 1
            )
            if not alike and self._is_replicated() and holdings.may_be_replicated:
                raise Diverged.at(holdings.step)
            layout = layout if alike else layouts.PER_RANK
        holdings.layout, self._verified = layout, self._updated
        if layout != layouts.REPLICATED:
            self._boundaries.kept.clear()
        self._offer()

    def _offer(self) -> None:
        if self._link is not None and self.holdings.layout is not None:
            live = LIVE_STRATEGIES if self._abortable and self._is_replicated() else []
            self._link.offer(live + ["dump"] * self._saver.enabled)

    def _pause(self, link: Link, record: Record) -> None:
        orders, step = self._orders, self.holdings.step

        def secure() -> bool:
            if orders.fallback_keeper is not None and self._keeper is not None:
                with contextlib.closing(
                    Keeper(orders.fallback_keeper, orders.signing_key())
                ) as keeper:
                    keeper.put(self._group.rank, "0", record, wait=True)
            if self._keeper is not None:
                self._keeper.flush()
            return self._taker is not None and self._taker.secure(
                0, step, lambda: self._capture(None)
            )

        link.pause(orders, step, secure, lambda: self._saver.dump(orders, link, record))

    def _snapshot_for_checkpoint(self, boundary: Boundary | None, borrows: bool) -> Loan | None:
        if self._taker is None:
            return None
        taken = self._taker.take_now(0, self.holdings.step, lambda: self._capture(boundary))
        agent = self._connect() if taken and borrows else None
        return Loan.of(agent, self._group.rank, *taken) if agent and taken else None

    def _capture(self, boundary: Boundary | None) -> Capture:
        holdings = self.holdings
        record, large = (
            self._boundaries.record(holdings.step, self._group.size)
            if boundary is None
            else (boundary.record, boundary.replicated)
        )
        header = {"layout": holdings.layout, "record": record.encode()}
        capture = Capture(header, self._saver.enabled, self._is_replicated())
        for name, part in holdings.parts.items():
            # A large batch or buffer of each rank's own does not keep DDP's weights from being alike.
            is_reduced = bool(self._wrappers) and isinstance(part, (parts.Module, parts.Optimizer))
            is_shared = self._is_replicated() or (
                is_reduced and holdings.layout == layouts.PER_RANK
            )
            contents.add(capture, name, part, large[name], is_shared)
        return capture


class _Unhooking:
    """Removes a DDP wrapper's hooks when the group closes, or they would fire in the next wrapper's steps."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper = wrapper

    def close(self) -> None:
        _torch.remove_hooks(self._wrapper)
