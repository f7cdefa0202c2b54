"""Writes checkpoints on a thread, one after another."""

from __future__ import annotations

import contextlib
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch

from remuster import _rank
from remuster._training.checkpoint import directory, layouts
from remuster._training.errors import Diverged, NotFinite, RecoveryError, Withheld, is_peer_lost
from remuster._training.records import Record
from remuster._training.store import StoreCollective

# The last checkpoint is retried after these pauses, since a network file system may be briefly away.
RETRY_PAUSES_S = (0.5, 2)


@dataclass
class Draft:
    """One rank's part of a checkpoint."""

    step: int
    layout: str
    # This is None on a rank that writes no file, and on rank 0 if it skips this checkpoint.
    state: dict[str, Any] | None
    # Which of this rank's weights is not finite.
    fault: str | None = None
    on_progress: Callable[[], None] = lambda: None
    side_group: Any = None
    # The script has left its loop early. Unless the checkpoint `is_resumable`, only other jobs may load it.
    is_after_loop: bool = False
    is_resumable: bool = True
    is_retried: bool = False


class Share(NamedTuple):
    """What each rank tells rank 0 of its part."""

    record: Record
    digest: int
    is_intact: bool


class Writer:
    def __init__(self, files: directory.Directory) -> None:
        self.files = files
        self.on_saved: Callable[[int], None] = lambda _step: None
        # This lock is held while files are written that need nothing more from any peer.
        self.finishing = threading.Lock()
        self._queue: SimpleQueue[tuple[Callable[[], None], Future[None]]] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(self, work: Callable[[], None]) -> Future[None]:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="remuster-writer", daemon=True)
            self._thread.start()
        future: Future[None] = Future()
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]

        def work_on_device() -> None:
            # Each thread starts on the first GPU, where this rank would get a context.
            if device is not None:
                torch.cuda.set_device(device)
            work()

        self._queue.put((work_on_device, future))
        return future

    def _run(self) -> None:
        while True:
            work, future = self._queue.get()
            try:
                work()
            except Exception as error:
                # A traceback would keep the staged copy alive.
                future.set_exception(error.with_traceback(None))
            else:
                future.set_result(None)
            del work

    def write(self, draft: Draft, share: Share, collective: StoreCollective) -> None:
        """All ranks call this."""
        if draft.layout != layouts.REPLICATED:
            return _persist(draft, lambda: self._write_together(draft, share, collective))
        shares = collective.gather(share)
        _check(shares)
        if draft.state is not None:
            _persist(draft, lambda: self.write_alone(draft, [own.record for own in shares]))

    def write_alone(self, draft: Draft, records: list[Record | None]) -> None:
        with self._finishing():
            path = self._begin(draft)
            if path is not None:
                try:
                    self._commit(path, draft, _write_files(path, draft, 0), records, draft.fault)
                finally:
                    shutil.rmtree(path, ignore_errors=True)

    def _write_together(self, draft: Draft, share: Share, collective: StoreCollective) -> None:
        """Have each rank write its own files. A rank that fails says so, or its peers would wait for it."""
        shares: list[Share] = []

        def begin(brought: list[Share]) -> Path | None:
            shares.extend(brought)
            _check(shares)
            return self._begin(draft)

        path = _unwrap(collective.decide(share, lambda all: _attempt(lambda: begin(all))))
        if path is None:
            return
        own = _attempt(lambda: _write_files(path, draft, collective.rank))

        def commit(brought: list[tuple[Any, str | None]]) -> None:
            try:
                files = {k: v for written, _ in brought for k, v in _unwrap(written).items()}
                fault = next((fault for _, fault in brought if fault), None)
                with self._finishing():
                    self._commit(path, draft, files, [own.record for own in shares], fault)
            finally:
                shutil.rmtree(path, ignore_errors=True)

        _unwrap(collective.decide((own, draft.fault), lambda all: _attempt(lambda: commit(all))))

    @contextlib.contextmanager
    def _finishing(self) -> Iterator[None]:
        with self.finishing, _rank.writing():
            yield

    def _begin(self, draft: Draft) -> Path | None:
        """Return the directory to write in, or None if the checkpoint exists already."""
        if draft.is_after_loop and self.files.has_whole(draft.step):
            return None
        return self.files.begin(draft.step)

    def _commit(
        self,
        path: Path,
        draft: Draft,
        files: directory.Files,
        records: list[Record | None],
        fault: str | None,
    ) -> None:
        encoded = [record and record.encode() for record in records]
        files |= directory.write(path / layouts.RECORDS_FILE, lambda f: torch.save(encoded, f))
        manifest = directory.Manifest(path, draft.step, len(records), draft.layout, files)
        if fault is not None:
            aside, kept = self.files.set_aside(manifest), self.files.steps()
            newest = f"{kept[0].name} stays the newest" if kept else "there is no earlier one"
            raise NotFinite(
                f"the weights are not finite at step {draft.step}: {fault}; that checkpoint is set "
                f"aside as {aside}, and {newest}"
            )
        if draft.is_resumable:
            self.files.commit(manifest)
            self.on_saved(draft.step)
        else:
            self.files.commit(manifest._replace(left_by=self.files.ownership.job_id))


def _write_files(path: Path, draft: Draft, rank: int) -> directory.Files:
    state = {"step": draft.step, **(draft.state or {})}
    return layouts.write(path, draft.layout, state, rank, draft.side_group, draft.on_progress)


def _check(shares: list[Share]) -> None:
    if not all(share.is_intact for share in shares):
        raise Withheld("the weights were changed after the loop had been left")
    steps = sorted({share.record.step for share in shares})
    if len(steps) > 1:
        raise RecoveryError(f"one rank is at step {steps[0]}, and another at step {steps[-1]}")
    if len({share.digest for share in shares}) > 1:
        raise Diverged.at(steps[0])


def _persist(draft: Draft, write: Callable[[], None]) -> None:
    for pause in RETRY_PAUSES_S if draft.is_retried else ():
        try:
            return write()
        except (NotFinite, Withheld):
            raise
        except (OSError, RecoveryError) as error:
            if is_peer_lost(error) or getattr(error, "is_final", False):
                raise
        draft.on_progress()
        time.sleep(pause)
    return write()


def _attempt(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Exception as error:
        is_own = isinstance(error, RecoveryError)
        return error.with_traceback(None) if is_own else RecoveryError(str(error))


def _unwrap(outcome: Any) -> Any:
    if isinstance(outcome, RecoveryError):
        raise outcome
    return outcome
