"""One call of a framework's loop: takes its snapshots, pauses and saves it, and restores it in a later attempt."""

from __future__ import annotations

import atexit
import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

from remuster import _rank, _torch
from remuster._frameworks import identity, resumption
from remuster._frameworks.index import Entry, Index
from remuster._frameworks.resumption import Resumption
from remuster._frameworks.state import State
from remuster._snapshots import agent
from remuster._snapshots.layout import Capture
from remuster._snapshots.reading import Snapshot, Unavailable
from remuster._snapshots.taker import Taker
from remuster._training import generators, packing, progress, weights
from remuster._training.buckets import GradientOrder
from remuster._training.errors import RecoveryError, warn
from remuster._training.link import Link, Orders
from remuster._training.loaders import Loaders


class Adapter(Protocol):
    """What a run needs of a framework."""

    loaders: Loaders

    def survey(self) -> tuple[State, Any]:
        """The state, and the model as it is wrapped for training."""

    def position(self) -> dict[str, Any]:
        """The framework's own counters and histories."""

    def seek(self, position: dict[str, Any], loaders: dict[str, Any], world_size: int) -> list[str]:
        """Take up what `position` gave with `world_size` ranks, and the loaders. Returns what is not exact."""

    def save(self, has_failed: bool) -> None:
        """Write a checkpoint where the script would look for one. All ranks call this."""

    def inspect(self, entry: Entry) -> str:
        """What this rank finds of a checkpoint: one of the findings in `resumption`."""


A = TypeVar("A", bound=Adapter)


class Process:
    """The state that exists once in each process."""

    is_running = False
    link: Link | None = None
    orders = Orders()
    # The snapshot to restore, until the call that it belongs to has come.
    snapshot: Snapshot | None = None
    # The steps of the calls that have returned, and those up to the present boundary.
    steps_before = steps = 0
    has_counted = False
    # Whether the latest call has returned.
    has_returned = False
    indexes: tuple[Index, ...] = ()


def bind(train: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
    return inspect.signature(train).bind(*args, **kwargs)


def adapter_for(
    framework: str, objection: Callable[[], str | None], make: Callable[[], A]
) -> A | None:
    """The adapter for a call, if it may have one. `objection` gives the reason not to, or "" for one that needs
    no notice."""
    session = sys.modules.get("remuster._training.session")
    if Process.is_running or (session is not None and session.current_loop() is not None):
        return None
    # A child of the rank's process has a part of its own.
    if _rank.page is not None and _rank.page[_rank.PID] != os.getpid():
        return None
    try:
        why = _torch.missing() or objection()
        if why is None:
            return make()
    except Exception as error:
        why = f"its trainer, model or data could not be read ({type(error).__name__}: {error})"
    if why and os.environ.get("RANK", "0") == "0":
        warn(f"{framework} runs without snapshots, since {why}")
    return None


class _Routed:
    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._place, self._around, self._original = (owner, name), around, getattr(owner, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A script that pickles or copies the owner gets one with its own method."""
        return getattr, self._place


@contextlib.contextmanager
def patched(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Route calls of a method of one object through `around(original, ...)`."""
    own = vars(owner).get(name)
    vars(owner)[name] = _Routed(owner, name, around)
    try:
        yield
    finally:
        vars(owner).pop(name, None)
        vars(owner).update({name: own} if own is not None else {})


class Run:
    def __init__(
        self, adapter: Adapter, root: str | None, call: identity.Identity, has_snapshots: bool
    ) -> None:
        """`root` is the directory for the index of checkpoints. Without `has_snapshots`, an engine owns the state."""
        self.rank = int(os.environ.get("RANK", "0"))
        self.world_size = int(os.environ.get("WORLD_SIZE", "1"))
        self.is_later_attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")) > 0
        self.resumption: Resumption | None = None
        self.torn: list[str] = []
        self._adapter, self._call, self._root = adapter, call, root
        self._has_snapshots = has_snapshots
        self._index: Index | None = None
        self._taker: Taker | None = None
        self._state: State | None = None
        self._order = GradientOrder(None)
        self._step: int | None = None
        # The checkpoints that have been written since the last boundary.
        self._written: list[Entry] = []

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        if self._call.ordinal == 0:
            _join(self.rank)
        link, has_returned = Process.link, False
        job = Process.orders.job or os.environ.get("TORCHELASTIC_RUN_ID", "none").replace("/", "-")
        if self._root is not None:
            self._index = Index(self._root, job, self.rank)
            if not (link or self.is_later_attempt or Process.indexes):
                # Another launcher may give every job the same id.
                self._index.remove()
            Process.indexes += (self._index,)
        if link is not None:
            link.offer(["dump"] if self._index is not None else [])
            link.report(stage="restoring", has_returned=False)
        Process.is_running = True
        try:
            with self._adapter.loaders.watching():
                yield
            has_returned = True
        finally:
            Process.is_running, Process.steps_before = False, Process.steps
            self._close(has_returned)

    def _close(self, has_returned: bool) -> None:
        Process.has_returned = has_returned
        self._order.close()
        progress.hand_back()
        if self._taker is not None:
            self._taker.close()
        if Process.link is not None:
            Process.link.leave(has_returned)
        if self._index is not None and has_returned:
            with contextlib.suppress(OSError):
                self._index.note_return(self._call.key())

    def choose(self) -> Resumption | None:
        """Decide what to go on from. All ranks call this, once they have their process group."""
        if not self.is_later_attempt:
            return None
        everything = self._index.entries() if self._index is not None else []
        entries = [entry for entry in everything if entry.call == self._call.key()]
        snapshot = self._claim_snapshot()
        chosen, self.torn = resumption.choose(
            snapshot, self._index, entries, self._adapter.inspect, self.rank
        )
        if snapshot is not None and (chosen is None or chosen.snapshot is None):
            snapshot.release()
        # A call that runs again on the way to a later one has not started the job over.
        is_on_its_way = Process.snapshot is not None or len(everything) > len(entries)
        if chosen is not None or is_on_its_way or self.torn:
            progress.note_resumed()
        self.resumption = chosen
        return chosen

    def _claim_snapshot(self) -> Snapshot | None:
        snapshot, own = Process.snapshot, self._call
        if snapshot is None:
            return None
        theirs, root = identity.Identity(*snapshot.header["call"]), snapshot.header["root"]
        # The script may name a new directory at each start.
        has_moved = (theirs.ordinal, theirs.work) == (own.ordinal, own.work) and not (
            root and Index(root, Process.orders.job, self.rank).has_returned(theirs.key())
        )
        is_own = theirs.key() == own.key() or has_moved
        if is_own or theirs.ordinal <= own.ordinal:
            Process.snapshot = None
        if not is_own and Process.snapshot is None:
            snapshot.release()
            if self.rank == 0:
                warn(
                    "the snapshot is not restored: it is of a call to train with other settings, model or data"
                )
        return snapshot if is_own else None

    def survey(self) -> State:
        """Call this once the framework has begun to train, before the hooks of its first epoch."""
        chosen = self.resumption
        try:
            if self._state is None:
                self._state, wrapper = self._adapter.survey()
                self._order = GradientOrder(wrapper)
        except Exception as error:
            if chosen is not None and chosen.record is not None:
                raise
            self._state, self._has_snapshots = State(), False
            self._detach(error)
        return self._state

    def restore(self) -> None:
        """Call this at the first boundary, before `pass_boundary`. Later calls do nothing."""
        if self._step is not None:
            return
        chosen, link = self.resumption, Process.link
        state = self.survey()
        inexact = [] if chosen is None else self._apply(chosen, state)
        connection = agent.connect() if self._has_snapshots and Process.snapshot is None else None
        if connection is not None:
            orders = Process.orders
            self._taker = Taker(
                agent.Agent(connection, orders.generation, self.rank), orders.snapshots["schedule"]
            )
        if link is not None:
            link.report(stage="training", takes_snapshots=self._taker is not None)
            if chosen is not None:
                link.report(restored_from=chosen.origin(), inexact=inexact)
        if chosen is not None and self.rank == 0:
            source = chosen.path or "a snapshot"
            sys.stderr.write(f"remuster: resuming at step {chosen.step}, from {source}\n")
            for note in inexact if link is None else ():
                warn(f"not exact: {note}")

    def _apply(self, chosen: Resumption, state: State) -> list[str]:
        inexact, record, snapshot = list(chosen.inexact), chosen.record, chosen.snapshot
        if chosen.world_size != self.world_size:
            inexact.append(
                f"the job went from {chosen.world_size} to {self.world_size} ranks, which changes its batches and sums"
            )
        if record is None:
            return inexact
        try:
            inexact += self._order.restore(record["order"])
            inexact += state.restore(record["state"], snapshot, record["position"]["is_last"])
            inexact += self._adapter.seek(record["position"], record["loaders"], chosen.world_size)
        except (ValueError, KeyError, IndexError) as error:
            text = (
                f"the state of step {chosen.step} does not fit what the script has built: {error}"
            )
            if Process.link is not None:
                Process.link.report(error=text)
            raise RecoveryError(text) from error
        generators.restore(record["generators"])
        if snapshot is not None:
            if not snapshot.is_own:
                generators.seed(record["generators"]["torch"], self.rank)
            snapshot.release()
        return inexact

    def pass_boundary(self, step: int, is_last: bool = False) -> None:
        """Call this before each step, and with `is_last` once no step is left. All ranks do so alike."""
        self.count(step)
        Process.steps = Process.steps_before + step
        self._order.settle()
        self._complete_entries(step, is_last)
        if is_last:
            # A fault in what the script does after training must not send it back into training.
            if self._taker is not None and not _is_signalled():
                self._taker.take_now(self._call.ordinal, step, lambda: self._capture(is_last=True))
            return
        if Process.link is not None and Process.orders.holds(Process.steps):
            Process.link.pause(
                Process.orders, Process.steps, lambda: self._secure(step), lambda: self._dump(step)
            )
        if self._taker is not None:
            self._taker.pass_boundary(self._call.ordinal, step, self._capture)

    def count(self, step: int) -> None:
        """Tell the agent of a finished step, which may be long before the next boundary."""
        if self._step is None:
            progress.take_over(Process.steps_before + step, keeps_count=Process.has_counted)
            Process.has_counted = True
        elif step > self._step:
            progress.count_step(step - self._step)
        self._step = step

    def _record(self, is_last: bool = False) -> tuple[bytes, dict[str, Any]]:
        assert self._state is not None
        state, large = self._state.record()
        record = {
            "state": state,
            "position": {**self._adapter.position(), "is_last": is_last},
            "loaders": self._adapter.loaders.capture(),
            "generators": generators.capture(),
            "order": self._order.order,
        }
        return packing.dumps(record, lambda _tensor: True)[0], large

    def _capture(self, is_last: bool = False) -> Capture:
        assert self._state is not None
        collectives = _torch.count_collectives()
        record, large = self._record(is_last)
        # A rank that is busy skips a snapshot, and its peers would then wait for it in that collective.
        if _torch.count_collectives() != collectives:
            raise RecoveryError("a `state_dict` of the script's runs a collective")
        header = {"call": tuple(self._call), "root": self._root, "record": record}
        capture = Capture(header, can_be_saved=self._index is not None)
        self._state.add_to(capture, large)
        return capture

    def _secure(self, step: int) -> bool:
        return self._taker is not None and self._taker.secure(
            self._call.ordinal, step, self._capture
        )

    @contextlib.contextmanager
    def saving(self, path: str, step: int) -> Iterator[None]:
        """The block in which the framework writes a checkpoint that training can go on from."""
        entry = Entry(self._call.key(), os.path.abspath(path), step, self.world_size)
        # If the disk is full, the framework's own error is the one to see.
        with contextlib.suppress(OSError):
            entry = self._index.begin(entry) if self._index is not None else entry
        yield
        self._written.append(entry)
        if Process.link is not None:
            Process.link.report(saved=step)

    def _complete_entries(self, step: int, is_last: bool = False) -> None:
        written, self._written = [entry for entry in self._written if entry.step == step], []
        is_interrupted = is_last and _is_signalled()
        if written and self._index is not None and self._state is not None and not is_interrupted:
            try:
                record = self._record(is_last)[0]
                for entry in written:
                    self._index.write(entry._replace(record=record))
            except Exception as error:
                self._detach(error)

    def _dump(self, step: int) -> None:
        orders, link = Process.orders, Process.link
        order, orders.dump = orders.dump, None
        if order is None or link is None or self._state is None or self._index is None:
            return
        error = None
        only_saves = orders.snapshots["only_saves"]
        try:
            if only_saves and (self.resumption is None or self.resumption.snapshot is None):
                raise RecoveryError(
                    "the script has begun another call to train than the snapshot's"
                )
            own = [e for e in self._index.entries() if (e.call, e.step) == (self._call.key(), step)]
            is_saved = any(e.record and self._adapter.inspect(e) == resumption.WHOLE for e in own)
            ruined = [
                name
                for name, what in weights.not_finite(self._state.weights()).items()
                if what == "NaN" or only_saves
            ]
            findings = resumption.gather((is_saved, ruined[:1]))
            if names := [name for _, names in findings for name in names]:
                raise RecoveryError(f"`{names[0]}` is not finite at step {step}")
            if not all(is_saved for is_saved, _ in findings):
                with _rank.writing():
                    self._adapter.save(has_failed=only_saves)
                    self._complete_entries(step)
            link.report(saved=step, steps_lost=0)
        except Exception as failure:
            error = str(failure)
        link.report(dumped=order["number"], error=error)

    def _detach(self, error: Exception) -> None:
        self._index = None
        if Process.link is not None:
            Process.link.offer([])
        warn(f"rank {self.rank} cannot keep its training state: {type(error).__name__}: {error}")


def _is_signalled() -> bool:
    """A script that has stopped because of a signal has not finished."""
    return _rank.page is not None and bool(_rank.page[_rank.SIGNAL])


def _join(rank: int) -> None:
    atexit.register(_remove_indexes, os.getpid())
    connection = agent.connect()
    link = Process.link = Link.open(lambda: Process.steps) if connection is not None else None
    if link is None or connection is None:
        return
    orders = Process.orders = link.join(after=0)
    if not orders.snapshots["restores"]:
        return connection.close()
    try:
        snapshot = Snapshot(agent.Agent(connection, orders.generation, rank), rank)
    except Unavailable as error:
        return warn(f"rank {rank} cannot restore its snapshot: {error}")
    if "call" in snapshot.header:
        Process.snapshot = snapshot


def _remove_indexes(pid: int) -> None:
    """Forget the job's checkpoints, unless a later attempt may need them."""
    page, link = _rank.page, Process.link
    has_failed = hasattr(sys, "last_value") or not Process.has_returned
    is_clean = page is None or (page[_rank.EXITING] and not _is_signalled())
    if os.getpid() == pid and is_clean and not (has_failed or (link is not None and link.stopped)):
        for index in Process.indexes:
            index.remove()
