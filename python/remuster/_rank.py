"""Lets the agent see a rank's steps and stack, with no change to the script.

This loads before every script, so it imports next to nothing.
"""

from __future__ import annotations

import faulthandler
import mmap
import os
import sys
import time

from remuster._imports import ImportWatch, Journal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager
    from typing import Any

    from remuster._warm.shelf import Shelf

# The indices of the 64-bit fields in the page shared with the agent. Its `page.rs` must match.
PID, USES_TORCH, EXITING, STEPS, RESUMED_FROM, FIRST_BEAT_NS, LAST_BEAT_NS = range(7)
OWN_NS, OWN_TIME_WANTED, RAISED_NS, AGENT = range(7, 11)
FINAL, SIGNAL, SIGNAL_NS, WRITING, WROTE_NS = range(11, 16)
MUST_RESUME, RESUMED, WAITING_NS, SAVED_NS, FIRST_SAVED_NS, SAVED_WHOLE = range(16, 22)
SAVED_BEFORE_STEPS, SIGNAL_STEPS = range(22, 24)
# The path of the newest checkpoint follows those fields.
PATH_OFFSET = 192
PAGE_BYTES = PATH_OFFSET + 4096
# A real-time signal that no common library claims.
STACK_SIGNAL = 57

# These are set by `attach`.
page: memoryview | None = None
journal: Journal | None = None
_page_path = ""


def attach(page_path: str, journal_path: str, shelf: Shelf | None = None) -> None:
    """Start reporting to the agent. Stacks are appended to the page's file."""
    global page, journal, _page_path
    from remuster import _ending, _resuming, _saves

    try:
        fd = os.open(page_path, os.O_RDWR | os.O_APPEND)
    except OSError:
        return  # This is another user or a container, so the agent goes by the rank's output.
    page, _page_path = memoryview(mmap.mmap(fd, PAGE_BYTES)).cast("Q"), page_path
    page[PID], page[RAISED_NS], page[FINAL], page[WRITING] = os.getpid(), 0, 0, 0
    if _script_mentions_torch():
        page[USES_TORCH] = 1

    # Other threads' stacks cannot be read safely while they run.
    faulthandler.register(STACK_SIGNAL, fd, all_threads=False)
    if not faulthandler.is_enabled():
        faulthandler.enable(fd, all_threads=False)

    _ending.Ending(page).install()
    _saves.install()
    _saves.guard = guard = _resuming.Guard(page)
    counter = StepCounter(page, guard.after_step)
    counter.install()
    journal = Journal.open(journal_path)
    sys.meta_path.insert(0, ImportWatch(journal, shelf, counter.install))


def writing() -> AbstractContextManager[None]:
    """A block that writes a checkpoint, which a rank that is told to stop gets to finish."""
    from remuster._saves import Writing

    return Writing()


def report_error(error: BaseException, final: bool = False) -> None:
    """Write the traceback to the page's file for the agent. A `final` error is one that no restart can fix."""
    if page is None or page[PID] != os.getpid():
        return
    page[FINAL] |= final
    if page[RAISED_NS]:
        return
    try:
        with open(_page_path, "r+b") as file:
            file.seek(PAGE_BYTES)
            file.write(_describe(error).encode(errors="replace"))
            file.truncate()
    except Exception:
        return
    page[RAISED_NS] = time.monotonic_ns()


def _describe(error: BaseException | None) -> str:
    import traceback

    chain: list[str] = []
    while error is not None and len(chain) < 4:
        frames = "".join(traceback.format_tb(error.__traceback__, limit=-25))[-6000:]
        message = "".join(traceback.format_exception_only(type(error), error))[:2000]
        chain.insert(0, f"Traceback (most recent call last):\n{frames}{message}")
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return "\nDuring handling of the above exception, another exception occurred:\n\n".join(chain)


def _script_mentions_torch() -> bool:
    """Whether the script imports torch. If so, what it prints before that import is not progress."""
    try:
        if not os.path.isfile(sys.argv[0]):
            return False
        with open(sys.argv[0], "rb") as script:
            source = script.read(1 << 20)
    except (OSError, IndexError):
        return False
    return b"import torch" in source or b"from torch" in source


class StepCounter:
    """Records a heartbeat at every optimizer's step, and counts the steps of the first optimizer."""

    # True while the training API counts the steps. This class then only times the rank's own work.
    muted = False

    def __init__(self, page: memoryview, on_step: Callable[[Any], None]) -> None:
        self._page = page
        self._on_step = on_step
        self._installed = False
        self._counted: int | None = None
        self._step_ended_ns = self._gradients_ready_ns = 0

    def install(self) -> None:
        """Hook into torch, if it has been imported far enough."""
        if self._installed or "torch" not in sys.modules:
            return
        self._page[USES_TORCH] = 1
        optimizers = sys.modules.get("torch.optim.optimizer")
        register = getattr(optimizers, "register_optimizer_step_post_hook", None)
        if register is not None:
            self._installed = True
            register(untraced(lambda optimizer, _args, _kwargs: self._after_step(optimizer)))

    def _after_step(self, optimizer: Any) -> None:
        page = self._page
        now = time.monotonic_ns()
        if self._counted is None:
            self._counted = id(optimizer)
            page[PID] = os.getpid()
            if page[OWN_TIME_WANTED]:
                self._time_own_work(optimizer)
        counted = self._counted == id(optimizer)
        if counted:
            # The agent clears the page for a new generation, so a recovery is not counted as the rank's work.
            if page[FIRST_BEAT_NS]:
                page[OWN_NS] += max(self._gradients_ready_ns - self._step_ended_ns, 0)
            self._step_ended_ns = now
        if not self.muted:
            if not page[FIRST_BEAT_NS]:
                page[RESUMED_FROM] = steps_before(optimizer)
                page[FIRST_BEAT_NS] = now
            page[STEPS] += counted
            page[LAST_BEAT_NS] = now
        if counted:
            self._on_step(optimizer)

    def _time_own_work(self, optimizer: Any) -> None:
        """Note when the first parameter gets its gradient. It is the last to, and then DDP only waits for peers."""

        def note_ready(_parameter: object) -> None:
            self._gradients_ready_ns = time.monotonic_ns()

        try:
            first = next(
                p for group in optimizer.param_groups for p in group["params"] if p.requires_grad
            )
            first.register_post_accumulate_grad_hook(untraced(note_ready))
        except Exception:
            return  # Without this timing, no rank is reported as a straggler.


def untraced(hook: Callable[..., Any]) -> Any:
    """Keep `torch.compile` from tracing `hook`."""
    disable = getattr(sys.modules["torch"], "_disable_dynamo", lambda plain: plain)
    # torch keeps a note on the function, which a bound method cannot hold.
    return disable(lambda *args: hook(*args))


def steps_before(optimizer: Any) -> int:
    """The steps made before this one, from the count that Adam and similar optimizers keep, or else 0."""
    try:
        return min(max(int(next(iter(optimizer.state.values()))["step"]) - 1, 0), 1 << 53)
    except Exception:
        return 0
