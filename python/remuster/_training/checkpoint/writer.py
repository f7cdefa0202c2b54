"""Writes checkpoints on a thread, one after another."""

from __future__ import annotations

import shutil
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from remuster._training.checkpoint import directory, layouts
from remuster._training.errors import Diverged, RecoveryError
from remuster._training.records import Record
from remuster._training.store import Council


@dataclass
class Draft:
    """One rank's part of a checkpoint."""

    step: int
    layout: str
    # None on a rank that writes no file, and on rank 0 if it skips this checkpoint.
    state: dict[str, Any] | None
    record: Record
    digest: int
    council: Council
    side_group: Any
    on_progress: Callable[[], None]


class Writer:
    def __init__(self, files: directory.Directory) -> None:
        self.files = files
        self.on_saved: Callable[[int], None] = lambda _step: None
        # Held while files are being written that need nothing more from any peer.
        self.finishing = threading.Lock()
        self._queue: SimpleQueue[tuple[Callable[[], None], Future[None]]] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(self, work: Callable[[], None]) -> Future[None]:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="remuster-writer", daemon=True)
            self._thread.start()
        future: Future[None] = Future()
        self._queue.put((work, future))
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

    def write(self, draft: Draft) -> None:
        """All ranks call this."""
        if draft.layout != layouts.REPLICATED:
            return self._write_together(draft)
        brought = draft.council.gather((draft.record, draft.digest))
        if len({digest for _, digest in brought}) > 1:
            raise Diverged.at(draft.step)
        if draft.state is not None:
            self.write_alone(draft.step, draft.state, [r for r, _ in brought], draft.on_progress)

    def write_alone(
        self,
        step: int,
        state: dict[str, Any],
        records: list[Record | None],
        on_progress: Callable[[], None],
    ) -> None:
        with self.finishing:
            path = self.files.begin(step)
            try:
                files = layouts.write(
                    path, layouts.REPLICATED, {"step": step, **state}, 0, None, on_progress
                )
                self._commit(path, step, layouts.REPLICATED, files, records)
            finally:
                shutil.rmtree(path, ignore_errors=True)

    def _write_together(self, draft: Draft) -> None:
        """A rank that fails says so, since its peers would otherwise wait for it."""
        step, council = draft.step, draft.council
        path = _unwrap(council.decide(None, lambda _: _attempt(lambda: self.files.begin(step))))
        state = {"step": step, **(draft.state or {})}
        own = _attempt(
            lambda: layouts.write(
                path, draft.layout, state, council.rank, draft.side_group, draft.on_progress
            )
        )

        def commit(brought: list[tuple[Record, Any]]) -> None:
            try:
                files = {k: v for _, written in brought for k, v in _unwrap(written).items()}
                with self.finishing:
                    self._commit(path, step, draft.layout, files, [r for r, _ in brought])
            finally:
                shutil.rmtree(path, ignore_errors=True)

        _unwrap(council.decide((draft.record, own), lambda all: _attempt(lambda: commit(all))))

    def _commit(
        self,
        path: Path,
        step: int,
        layout: str,
        files: directory.Files,
        records: list[Record | None],
    ) -> None:
        encoded = [record and record.encode() for record in records]
        files |= directory.write(path / layouts.RECORDS_FILE, lambda f: torch.save(encoded, f))
        self.files.commit(directory.Manifest(path, step, len(records), layout, files))
        self.on_saved(step)


def _attempt(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Exception as error:
        return RecoveryError(str(error))


def _unwrap(outcome: Any) -> Any:
    if isinstance(outcome, RecoveryError):
        raise outcome
    return outcome
