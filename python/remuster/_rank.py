"""Lets the agent see a rank's steps and stack, with no change to the script.

This loads before every script, so it imports next to nothing.
"""

from __future__ import annotations

import atexit
import faulthandler
import mmap
import os
import sys
import time

from remuster._imports import ImportWatch, Journal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from remuster._warm.shelf import Shelf

# The words of the page that is shared with the agent, whose `page.rs` reads them.
PID, USES_TORCH, EXITING, STEPS, RESUMED_FROM, FIRST_BEAT_NS, LAST_BEAT_NS = range(7)
PAGE_BYTES = 64
# A real-time signal that no common library claims.
STACK_SIGNAL = 57


def attach(page_path: str, journal_path: str, shelf: Shelf | None = None) -> None:
    """Start reporting to the agent. Stacks are appended to the page's file."""
    try:
        fd = os.open(page_path, os.O_RDWR | os.O_APPEND)
    except OSError:
        return  # Another user or a container: the rank is judged by its output.
    page = memoryview(mmap.mmap(fd, PAGE_BYTES)).cast("Q")
    page[PID] = os.getpid()
    if _script_mentions_torch():
        page[USES_TORCH] = 1

    # Other threads' stacks cannot be read safely while they run.
    faulthandler.register(STACK_SIGNAL, fd, all_threads=False)
    if not faulthandler.is_enabled():
        faulthandler.enable(fd, all_threads=False)

    def mark_exit() -> None:
        if page[PID] == os.getpid():
            page[EXITING] = page[PID]

    atexit.register(mark_exit)
    counter = StepCounter(page)
    counter.install()
    sys.meta_path.insert(0, ImportWatch(Journal.open(journal_path), shelf, counter.install))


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

    def __init__(self, page: memoryview) -> None:
        self._page = page
        self._installed = False
        self._counted: int | None = None

    def install(self) -> None:
        """Hook into torch, if it has been imported far enough."""
        if self._installed or "torch" not in sys.modules:
            return
        self._page[USES_TORCH] = 1
        optimizers = sys.modules.get("torch.optim.optimizer")
        register = getattr(optimizers, "register_optimizer_step_post_hook", None)
        if register is not None:
            self._installed = True
            # A compiled optimizer must call this hook, not trace it.
            untraced = getattr(sys.modules["torch"], "_disable_dynamo", lambda hook: hook)
            register(untraced(lambda optimizer, _args, _kwargs: self._after_step(optimizer)))

    def _after_step(self, optimizer: Any) -> None:
        page = self._page
        now = time.monotonic_ns()
        if self._counted is None:
            self._counted = id(optimizer)
            page[PID] = os.getpid()
            if not page[FIRST_BEAT_NS]:
                page[RESUMED_FROM] = _steps_before(optimizer)
                page[FIRST_BEAT_NS] = now
        if self._counted == id(optimizer):
            page[STEPS] += 1
        page[LAST_BEAT_NS] = now


def _steps_before(optimizer: Any) -> int:
    """Adam and its kin count their steps, which tells where a restored run has resumed."""
    try:
        return min(max(int(next(iter(optimizer.state.values()))["step"]) - 1, 0), 1 << 53)
    except Exception:
        return 0
