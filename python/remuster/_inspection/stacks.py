"""The stacks of a rank's threads, in the form in which `faulthandler` writes one."""

from __future__ import annotations

import os
import sys
import threading

from remuster import _rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

FRAMES_MAX = 100
# A thread that waits for its peers or its GPU is most often in one of these calls, which have no frame.
SYNCHRONIZING_CALLS = (".item(", ".wait(", "synchronize(", ".cpu(", ".tolist(", ".numpy(")


def _main_and_backward() -> list[FrameType]:
    """The main thread's innermost frame, after that of the thread that runs its backward pass, as on a GPU."""
    frames = sys._current_frames()
    main = frames.get(threading.main_thread().ident or 0)
    if main is None or "/torch/autograd/" not in main.f_code.co_filename:
        return [main] if main else []
    native = [frame for ident, frame in frames.items() if _is_native(ident)]
    return [*native[:1], main]


def _is_native(ident: int) -> bool:
    """Whether the thread was started by a library's own code, and only now runs Python."""
    thread = threading._active.get(ident)  # type: ignore[attr-defined]
    is_unknown = thread is None or isinstance(thread, threading._DummyThread)
    return is_unknown and ident != threading.get_ident()


class Position:
    """Tells whether the main thread has moved on.

    Its frames alone cannot: another thread gets to look mostly while the main one is in a loop's longest native
    call. So Python is asked to raise a semaphore when the main thread next runs an instruction.
    """

    def __init__(self) -> None:
        import ctypes

        self._api, self._libc = ctypes.pythonapi, ctypes.PyDLL(None)
        self._semaphore = (ctypes.c_uint64 * 8)()
        # The call may still be pending while the interpreter is taken apart.
        self._api.Py_IncRef(ctypes.py_object(self._semaphore))
        self._libc.sem_init(self._semaphore, 0, 0)
        self._moves = 0
        self._is_pending = False

    def read(self) -> object:
        """A value that changes when the main thread moves on."""
        if not self._is_pending or self._libc.sem_trywait(self._semaphore) == 0:
            self._moves += 1
            add = self._api["Py_AddPendingCall"]
            self._is_pending = add(self._libc.sem_post, self._semaphore) == 0
        return self._moves, [(id(frame), frame.f_lasti) for frame in _main_and_backward()]


def is_main_running() -> bool:
    with open(f"/proc/self/task/{os.getpid()}/stat", "rb") as stat:
        return stat.read().rpartition(b")")[2].split()[0] == b"R"


def _format(frame: FrameType | None) -> str:
    lines: list[str] = []
    while frame is not None and len(lines) < FRAMES_MAX:
        code = frame.f_code
        lines.append(
            f'  File "{_rank.readable(code.co_filename)}", line {frame.f_lineno} in {code.co_name}\n'
        )
        frame = frame.f_back
    return "".join(lines)


def describe(outlived_error: int) -> dict[str, Any]:
    import linecache

    own, main = _main_and_backward(), threading.main_thread().ident
    line = linecache.getline(own[0].f_code.co_filename, own[0].f_lineno or 0) if own else ""
    names = {thread.ident: _rank.readable(thread.name) for thread in threading.enumerate()}
    others = [
        {"name": names.get(ident, "native"), "stack": _format(frame)}
        for ident, frame in sys._current_frames().items()
        if ident not in (main, threading.get_ident()) and frame not in own
    ]
    handled: Any = getattr(sys, "_current_exceptions", dict)()
    error = handled.get(main)
    # Before Python 3.12 this is a tuple.
    error = error[1] if isinstance(error, tuple) else error
    is_new = isinstance(error, Exception) and id(error) != outlived_error
    return {
        "stack": "".join(map(_format, own)),
        "threads": others,
        "is_synchronizing": any(call in line for call in SYNCHRONIZING_CALLS),
        "handling": _rank.describe_error(error) if is_new else "",
    }
