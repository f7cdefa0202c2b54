"""A thread that tells the agent where a rank is, even while its main thread is stuck.

| Module | Tells |
|---|---|
| `stacks` | where each thread is, and whether the main one waits |
| `collectives` | which collectives the rank has issued and completed, from PyTorch's flight recorder |
| `numerics` | since when the rank's own loss or gradients have not been finite |

The fork server loads these before any library, so they import what they need only when they are used.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
from _thread import allocate_lock, get_native_id, start_new_thread
from time import monotonic_ns, sleep

from remuster import _rank
from remuster._inspection import stacks
from remuster._inspection.collectives import FlightRecorder
from remuster._inspection.numerics import Numerics

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# The agent sends this to the thread alone. Any other thread would ignore it.
ASK_SIGNAL = _signal.SIGURG
LOOK_EVERY_S = 2
# A thread that is at one instruction in this many samples in a row is taken to stand still.
SAMPLES, SAMPLE_EVERY_S = 4, 0.003
# The value of `ANSWERED` for the report that a rank leaves when it exits with an error.
LAST_REPORT = (1 << 64) - 1


class Inspector:
    def __init__(self, page: memoryview) -> None:
        self.numerics = Numerics(page)
        # The id of an exception that was being handled during a step, and so is not why the steps have ended.
        self.outlived_error = 0
        self._page = page
        self._recorder = FlightRecorder()
        self._pid = 0
        self._beat_ns = 0
        self._main: stacks.Position | None = None
        self._position: object = None
        self._still_since_ns = 0

    def start(self) -> None:
        """Start the thread, unless this process has it or is only a helper of the rank."""
        if self._pid == os.getpid() or self._page[_rank.PID] != os.getpid():
            return
        self._pid, self._lock, self._main = os.getpid(), allocate_lock(), None
        # The thread inherits this mask, so that the script's signals still interrupt the script.
        before = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            # Unlike those of `threading`, this thread is not among the script's.
            start_new_thread(self._serve, ())
        except RuntimeError:
            self._pid = -1  # The agent then gets the main thread's stack by a signal.
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, before)

    def close(self, has_failed: bool) -> None:
        """Keep the thread out of PyTorch, which the interpreter is about to take apart."""
        if self._pid == os.getpid() and self._lock.acquire(timeout=1):
            self._pid = -1
            if has_failed:
                self._attempt(self._report, LAST_REPORT)
            # The agent waits for an answer only while there is an inspector.
            self._page[_rank.INSPECTOR] = self._page[_rank.PEERS_AWAITED_NS] = 0

    def _serve(self) -> None:
        self._page[_rank.INSPECTOR] = get_native_id()
        while True:
            _signal.sigtimedwait([ASK_SIGNAL], LOOK_EVERY_S)
            with self._lock:
                asked = self._page[_rank.ASKED]
                if asked != self._page[_rank.ANSWERED]:
                    self._attempt(self._report, asked)
                else:
                    self._attempt(self._look)

    def _attempt(self, action: Callable[..., object], *arguments: int) -> None:
        try:
            action(*arguments)
        except Exception:
            # No change in PyTorch may harm the job. The agent goes by the stack alone.
            self._page[_rank.PEERS_AWAITED_NS] = 0

    def _look(self) -> None:
        """Note since when the rank has stood still with a collective outstanding. This is cheap."""
        page = self._page
        beat_ns, self._beat_ns = self._beat_ns, page[_rank.LAST_BEAT_NS]
        if beat_ns != self._beat_ns:
            self._position = None
        is_waiting = beat_ns == self._beat_ns and self._is_still() and self._recorder.has_pending()
        page[_rank.PEERS_AWAITED_NS] = self._still_since_ns if is_waiting else 0

    def _is_still(self) -> bool:
        self._main = self._main or stacks.Position()
        before, self._position = self._position, (self._main.read(), self._recorder.counts())
        if before != self._position:
            self._still_since_ns = monotonic_ns()
        return before == self._position

    def _report(self, number: int) -> None:
        import json

        is_last, is_still, is_running = number == LAST_REPORT, True, True
        self._is_still()
        for _ in range(0 if is_last else SAMPLES):
            sleep(SAMPLE_EVERY_S)
            is_still &= self._is_still()
            is_running &= stacks.is_main_running()
        report: dict[str, Any] = {
            **stacks.describe(self.outlived_error),
            **self.numerics.describe(),
            "groups": self._recorder.groups(),
            "is_still": is_still,
            "is_running": is_running,
            "is_leaving": is_last,
        }
        text = json.dumps(report).encode()
        if len(text) > _rank.REPORT_BYTES_MAX:
            text = json.dumps({**report, "threads": report["threads"][:8]}).encode()
        if len(text) <= _rank.REPORT_BYTES_MAX:
            self._page.cast("B")[_rank.REPORT_OFFSET : _rank.REPORT_OFFSET + len(text)] = text
            self._page[_rank.REPORT_BYTES], self._page[_rank.ANSWERED] = len(text), number
