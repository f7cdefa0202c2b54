"""Lets the agent see a rank's steps and stack, with no change to the script.

This loads before every script, so it imports next to nothing.
"""

from __future__ import annotations

import atexit
import faulthandler
import mmap
import os
import sys
import threading
import time

from remuster._imports import ImportWatch, Journal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from remuster._warm.shelf import Shelf

# The words of the page that is shared with the agent, whose `page.rs` reads them.
PID, USES_TORCH, EXITING, STEPS, RESUMED_FROM, FIRST_BEAT_NS, LAST_BEAT_NS = range(7)
OWN_NS, OWN_TIME_WANTED, RAISED_NS, AGENT = range(7, 11)
PAGE_BYTES = 88
# A real-time signal that no common library claims.
STACK_SIGNAL = 57

# Set in a process that has attached.
page: memoryview | None = None
journal: Journal | None = None
_page_path = ""


def attach(page_path: str, journal_path: str, shelf: Shelf | None = None) -> None:
    """Start reporting to the agent. Stacks are appended to the page's file."""
    global page, journal, _page_path
    try:
        fd = os.open(page_path, os.O_RDWR | os.O_APPEND)
    except OSError:
        return  # Another user or a container: the rank is judged by its output.
    page, _page_path = memoryview(mmap.mmap(fd, PAGE_BYTES)).cast("Q"), page_path
    page[PID], page[RAISED_NS] = os.getpid(), 0
    if _script_mentions_torch():
        page[USES_TORCH] = 1

    # Other threads' stacks cannot be read safely while they run.
    faulthandler.register(STACK_SIGNAL, fd, all_threads=False)
    if not faulthandler.is_enabled():
        faulthandler.enable(fd, all_threads=False)

    Ending(page).install()
    counter = StepCounter(page)
    counter.install()
    journal = Journal.open(journal_path)
    sys.meta_path.insert(0, ImportWatch(journal, shelf, counter.install))


class Ending:
    """Tells the agent that the script is over, and which exception ended it.

    Standard error cannot be trusted for that: scripts log errors that they handle, and libraries
    print tracebacks in styles of their own.
    """

    def __init__(self, page: memoryview) -> None:
        self._page = page

    def install(self) -> None:
        atexit.register(self._note_exit)
        # Python waits for threads before it runs `atexit`, and they may never end.
        getattr(threading, "_register_atexit", atexit.register)(self._note_error)

    def _note_exit(self) -> None:
        if self._page[PID] == os.getpid():
            self._page[EXITING] = os.getpid()

    def _note_error(self) -> None:
        error = getattr(sys, "last_value", None)
        if error is not None:
            report_error(error)


def report_error(error: BaseException) -> None:
    """Leave the traceback for the agent, in place of a stack."""
    if page is None or page[PID] != os.getpid() or page[RAISED_NS]:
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
    """What such a script prints before it imports torch is start-up, not progress."""
    try:
        if not os.path.isfile(sys.argv[0]):
            return False
        with open(sys.argv[0], "rb") as script:
            source = script.read(1 << 20)
    except (OSError, IndexError):
        return False
    return b"import torch" in source or b"from torch" in source


class StepCounter:
    """Beats on every optimizer's step, and counts the steps of the first."""

    # The training API is counting, so that only a rank's own time is left to take.
    muted = False

    def __init__(self, page: memoryview) -> None:
        self._page = page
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
            # The agent clears the page for a new epoch, and a recovery is not the rank's work.
            if page[FIRST_BEAT_NS]:
                page[OWN_NS] += max(self._gradients_ready_ns - self._step_ended_ns, 0)
            self._step_ended_ns = now
        if not self.muted:
            if not page[FIRST_BEAT_NS]:
                page[RESUMED_FROM] = _steps_before(optimizer)
                page[FIRST_BEAT_NS] = now
            page[STEPS] += counted
            page[LAST_BEAT_NS] = now

    def _time_own_work(self, optimizer: Any) -> None:
        """The first parameter gets its gradient last. From then on, DDP only waits for peers."""

        def note_ready(_parameter: object) -> None:
            self._gradients_ready_ns = time.monotonic_ns()

        try:
            first = next(
                p for group in optimizer.param_groups for p in group["params"] if p.requires_grad
            )
            first.register_post_accumulate_grad_hook(untraced(note_ready))
        except Exception:
            return  # No rank of this job will be called slow.


def untraced(hook: Callable[..., None]) -> Any:
    """Compiled code must call this hook, not trace it."""
    return getattr(sys.modules["torch"], "_disable_dynamo", lambda plain: plain)(hook)


def _steps_before(optimizer: Any) -> int:
    """Adam and its kin count their steps, which tells where a restored run has resumed."""
    try:
        return min(max(int(next(iter(optimizer.state.values()))["step"]) - 1, 0), 1 << 53)
    except Exception:
        return 0
