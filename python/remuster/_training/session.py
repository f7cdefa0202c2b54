"""One call of a training function, through all the generations that it takes."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch.distributed as dist

from remuster import _rank, _torch
from remuster._snapshots import agent
from remuster._training import progress, restoring, weights
from remuster._training.errors import Diverged, Interrupted, RecoveryError, final, is_peer_lost
from remuster._training.group import Group, is_asynchronous
from remuster._training.holdings import Holdings
from remuster._training.link import Link, Orders
from remuster._training.loop import Loop
from remuster._training.records import Keeper
from remuster._training.saving import Saver

Result = TypeVar("Result")


class Settings(NamedTuple):
    backend: str | None
    timeout: timedelta | None
    in_process: bool | None
    # The script has formed the process group itself, and has no function that could be entered again.
    is_light: bool = False


class Process:
    """The state that exists once in each process."""

    calls = 0
    orders = Orders()
    # Later calls of a training function take no orders from the link, but still report to it.
    link: Link | None = None
    holdings: Holdings | None = None
    # The group stays open for the rest of the script after the training function has returned.
    group: Group | None = None
    loop: Loop | None = None


def current_loop() -> Loop | None:
    return Process.loop


class Session:
    def __init__(self, holdings: Holdings, saver: Saver, settings: Settings) -> None:
        if _torch.missing():
            raise final(
                f"the training API cannot be used, since {_torch.missing()}; install a later torch"
            )
        if Process.loop is not None:
            raise RuntimeError("one recoverable function cannot call another")
        if dist.is_initialized() and Process.group is None and not settings.is_light:
            raise RuntimeError(
                "@remuster.recoverable forms the process group, and forms it again after a fault; "
                "remove the call to init_process_group"
            )
        self._holdings = holdings
        self._saver = saver
        self._settings = settings
        # A replacement rank runs the script from the top, so only the first call can recover in process.
        self._link = Link.open(lambda: holdings.step) if Process.calls == 0 else None
        if settings.is_light and holdings is Process.holdings:
            self._link = Process.link
        wanted = settings.in_process
        self._abortable = self._link is not None and (
            not is_asynchronous(settings.backend) if wanted is None else wanted
        )
        if Process.calls == 0:
            Process.link, Process.holdings = self._link, holdings
            atexit.register(_close_at_exit, os.getpid())
        Process.calls += 1

    def run(self, train: functools.partial[Result]) -> Result:
        link = self._link
        with self._reporting(lambda: self._holdings.calls > 0):
            if link is None:
                return self._run_generation(Process.orders.for_later_call(), train)
            while True:
                orders = Process.orders = link.join(after=Process.orders.generation)
                try:
                    return self._run_generation(orders, train)
                except Interrupted:
                    outcome: dict[str, object] = {}
                except Exception as error:
                    # Leaving withdraws this rank's offers, so that no peer's state is trusted.
                    unsound = isinstance(error, RecoveryError) and link.stage != "restoring"
                    parks = self._abortable and (orders.live or link.offers_to_park)
                    if unsound or isinstance(error, Diverged) or _is_final(error) or not parks:
                        raise
                    outcome = {} if orders.halted else _explain(error)
                self._park(link, orders, outcome)

    @contextlib.contextmanager
    def light(self) -> Iterator[Loop]:
        """The block of one loop of a script that has no recoverable function."""
        link, has_returned = self._link, False
        with self._reporting(lambda: has_returned):
            if link is not None:
                Process.orders = link.join(after=0)
            orders = Process.orders if link is not None else Process.orders.for_later_call()
            with self._entered(orders, None) as loop:
                yield loop
            has_returned = not loop.is_abandoned

    @contextlib.contextmanager
    def _reporting(self, has_returned: Callable[[], bool]) -> Iterator[None]:
        """However the block ends, finish the files and tell the agent."""
        if self._link is not None:
            self._link.before_dying = self._saver.finish_files
        try:
            yield
        except Exception as error:
            if _is_final(error):
                _rank.report_error(error, final=True)
            # A rank that leaves instead of parking is ended before Python could print why.
            if Process.orders.halted:
                traceback.print_exception(type(error), error, error.__traceback__)
            raise
        finally:
            self._saver.finish()
            if self._link is not None:
                self._link.leave(has_returned())

    def _run_generation(self, orders: Orders, train: functools.partial[Result]) -> Result:
        with self._entered(orders, train.func):
            return train()

    @contextlib.contextmanager
    def _entered(self, orders: Orders, train: Callable[..., object] | None) -> Iterator[Loop]:
        link, group = self._link, self._form(orders)
        if link is not None:
            link.report(stage="restoring")

        def connect() -> agent.Agent | None:
            # Only the first state is restored from a snapshot, so only it is worth one.
            connection = (
                agent.connect() if Process.link and self._holdings is Process.holdings else None
            )
            return agent.Agent(connection, orders.generation, group.rank) if connection else None

        progress.mute()
        self._saver.begin_generation(group, orders, Process.link)
        restored = restoring.restore(self._holdings, group, orders, self._saver.directory, connect)
        loop = Loop(self._holdings, self._saver, group, orders, link, self._abortable, train)
        with contextlib.closing(loop):
            Process.loop = loop
            try:
                loop.begin(restored, connect)
                yield loop
                loop.end()
            finally:
                Process.loop = None
        if link is not None and link.offers_to_park:
            # Until every rank has finished, any of them may be needed to restore another.
            link.report(stage="done")
            link.wait(lambda: orders.released or orders.halted)
            group.check()
        self._saver.end_call()
        self._holdings.calls += 1
        self._holdings.epoch_loops = loop.epoch_loops

    def _form(self, orders: Orders) -> Group:
        if Process.group is not None and (dist.is_initialized() or self._settings.is_light):
            return Process.group
        if self._settings.is_light:
            Process.group = Group.of_script(orders)
            return Process.group
        if Process.group is not None:
            Process.group.close()
        os.environ.update(orders.variables)
        group = Process.group = Group(orders, self._settings.backend, self._settings.timeout)
        if self._link is not None:
            self._link.on_halt = group.abort
        group.check()
        group.form(self._abortable, weights.named(self._holdings.parts).values())
        return group

    def _park(self, link: Link, orders: Orders, outcome: dict[str, object]) -> None:
        group, boundaries, Process.group = Process.group, self._holdings.boundaries, None
        assert group is not None
        # Peers that are waiting for this rank fail at once, instead of timing out.
        group.abort()
        # The usual keeper may be on the node that has failed, and a dump needs every record.
        with contextlib.closing(Keeper(orders.own_keeper, orders.signing_key())) as keeper:
            for boundary in boundaries.kept:
                keeper.put(
                    group.rank, boundary.slot, boundary.record, wait=boundary is boundaries.kept[-1]
                )
        link.report(stage="parked", holds=max(boundaries.held(), default=None), **outcome)
        group.close()
        while True:
            link.wait(lambda: link.orders is not orders or orders.dump)
            if link.orders is not orders:
                return
            self._saver.dump(orders, link)


def _is_final(error: Exception) -> bool:
    return isinstance(error, RecoveryError) and error.is_final


def _explain(error: Exception) -> dict[str, object]:
    """What to tell the agent of the error that a rank parks on."""
    if isinstance(error, RecoveryError):
        return {"error": str(error)}
    # That a peer has gone is not worth a traceback from every rank.
    if not is_peer_lost(error):
        traceback.print_exception(type(error), error, error.__traceback__)
    _rank.report_error(error)
    return {"failed": True}


def _close_at_exit(pid: int) -> None:
    """Destroy the group at exit. gloo's threads would be torn down while they run, which can abort the process."""
    if os.getpid() == pid and Process.group is not None and dist.is_initialized():
        dist.destroy_process_group()
