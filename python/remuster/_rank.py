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
ENDED_NS, IN_EXIT_HANDLERS, HANDLED_UNTIL_NS = range(24, 27)
INSPECTOR, ASKED, ANSWERED, REPORT_BYTES, PEERS_AWAITED_NS = range(27, 32)
# The path of the newest checkpoint follows those fields, and then the inspector's report.
PATH_OFFSET = 256
REPORT_OFFSET = PATH_OFFSET + 4096
REPORT_BYTES_MAX = 256 << 10
PAGE_BYTES = REPORT_OFFSET + REPORT_BYTES_MAX
# A real-time signal that no common library claims.
STACK_SIGNAL = 57
# Marks where a text is shortened, so that the agent can drop what is left of a secret there.
CUT = "\0"

# These are set by `attach`.
page: memoryview | None = None
journal: Journal | None = None
_page_path = ""


def attach(page_path: str, journal_path: str, shelf: Shelf | None = None) -> None:
    """Start reporting to the agent. Stacks are appended to the page's file."""
    global page, journal, _page_path
    from remuster import _ending, _inspection, _launchers, _resuming, _saves, _steps

    try:
        fd = os.open(page_path, os.O_RDWR | os.O_APPEND)
    except OSError:
        return  # This is another user or a container, so the agent goes by the rank's output.
    page, _page_path = memoryview(mmap.mmap(fd, PAGE_BYTES)).cast("Q"), page_path
    page[PID], page[RAISED_NS], page[FINAL], page[WRITING] = os.getpid(), 0, 0, 0
    page[ENDED_NS] = page[IN_EXIT_HANDLERS] = page[INSPECTOR] = page[PEERS_AWAITED_NS] = 0
    page[ASKED] = page[ANSWERED] = 0
    if _script_mentions_torch():
        page[USES_TORCH] = 1

    # A signal handler cannot safely read the stacks of other threads, which matters little in a crash.
    faulthandler.register(STACK_SIGNAL, fd, all_threads=False)
    if not faulthandler.is_enabled():
        faulthandler.enable(fd, all_threads=True)

    inspector = _inspection.Inspector(page)
    _ending.Ending(page, inspector).install()
    _saves.install()
    _saves.guard = guard = _resuming.Guard(page)
    counter = _steps.StepCounter(page, inspector, guard.after_step)
    counter.install()
    journal = Journal.open(journal_path)
    _launchers.LauncherWatch(page[AGENT]).install()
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
            file.write(describe_error(error).encode())
            file.truncate()
    except Exception:
        return
    page[RAISED_NS] = time.monotonic_ns()


def describe_error(error: BaseException | None) -> str:
    import traceback

    chain: list[str] = []
    while error is not None and len(chain) < 4:
        frames = "".join(traceback.format_tb(error.__traceback__, limit=-25))
        frames = frames if len(frames) < 6000 else f"  {CUT}{frames[-6000:]}"
        message = "".join(traceback.format_exception_only(type(error), error)).replace(CUT, "")
        # A DataLoader's message ends with its worker's own error.
        message = message if len(message) < 4000 else f"{message[:2000]}{CUT}{message[-2000:]}"
        chain.insert(0, f"Traceback (most recent call last):\n{frames}{message}")
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    between = "\nDuring handling of the above exception, another exception occurred:\n\n"
    return readable(between.join(chain))


def readable(text: str) -> str:
    """Replace what a path or a message holds that is not Unicode, which the agent would reject."""
    return text.encode(errors="replace").decode()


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


def eager_only(hook: Callable[[Any], None]) -> Callable[[Any], None]:
    """Leave a gradient's `hook` out of a compiled backward pass, whose graph it would break."""
    plain, is_compiling = untraced(hook), sys.modules["torch"].compiler.is_compiling
    return lambda value: None if is_compiling() else plain(value)


def untraced(hook: Callable[..., Any]) -> Any:
    """Keep `torch.compile` from tracing `hook`."""
    disable = getattr(sys.modules["torch"], "_disable_dynamo", lambda plain: plain)
    # torch keeps a note on the function, which a bound method cannot hold.
    return disable(lambda *args: hook(*args))
