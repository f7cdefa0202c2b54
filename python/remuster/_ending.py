"""Tells the agent why a script ended: it finished, it raised an error, or it obeyed a signal.

The exit status cannot say. A script may exit 0 because it was sent SIGTERM, and a library may
crash the interpreter after the script has finished. Nor can standard error: scripts log errors
that they handle, and libraries print tracebacks in styles of their own.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _sitebuiltins
import atexit
import os
import sys
import threading
import time

from remuster import _rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from remuster._inspection import Inspector

# A signal that a process sends to itself is handled well within this time.
OWN_SIGNAL_NS = 1_000_000_000
# A script that goes on for this long after it has printed a traceback has dealt with that error.
HANDLED_AFTER_NS = 2_000_000_000


def _uncaught() -> BaseException | None:
    """The exception that has ended the script. Debuggers and test runners leave others in the same place."""
    error: BaseException | None = getattr(sys, "last_value", None)
    outermost = error and error.__traceback__
    return None if outermost and outermost.tb_frame.f_back is not None else error


class Ending:
    def __init__(self, page: memoryview, inspector: Inspector) -> None:
        self._page = page
        self._inspector = inspector
        self._exits_in_handler = False
        self._exits_with_error = False
        self._own_signal_until_ns = 0

    def install(self) -> None:
        # Python waits for threads before it runs `atexit`, and they may never end.
        getattr(threading, "_register_atexit", atexit.register)(self._after_script)
        self._watch_exit()
        self._watch_handlers()
        self._watch_group_signals()

    def _is_own(self) -> bool:
        return self._page[_rank.PID] == os.getpid()

    def _after_script(self) -> None:
        error = _uncaught()
        if error is not None:
            _rank.report_error(error)
        if self._is_own() and error is not None:
            self._page[_rank.ENDED_NS] = time.monotonic_ns()
        elif self._is_own() and not self._exits_in_handler:
            self._page[_rank.HANDLED_UNTIL_NS] = max(time.monotonic_ns() - HANDLED_AFTER_NS, 0)
        # Handlers run in reverse order, so this one runs before a library's handler can crash.
        atexit.register(self._note_finish)

    def _note_finish(self) -> None:
        if not self._is_own():
            return
        if not self._exits_with_error:
            self._page[_rank.EXITING] = os.getpid()
        self._page[_rank.IN_EXIT_HANDLERS] = 1
        error, was_stopped = _uncaught(), self._page[_rank.SIGNAL] == _signal.SIGTERM
        self._inspector.close(bool(error or self._exits_with_error) and not was_stopped)
        if isinstance(error, Exception) and was_stopped:
            from remuster import _quick_exit

            _quick_exit.leave()

    def note_signal(self, number: int) -> None:
        is_from_outside = time.monotonic_ns() >= self._own_signal_until_ns
        if is_from_outside and self._is_own() and self._page[_rank.EXITING] != os.getpid():
            self._page[_rank.SIGNAL_STEPS] = self._page[_rank.STEPS]
            self._page[_rank.SIGNAL], self._page[_rank.SIGNAL_NS] = number, time.monotonic_ns()

    def _note_exit(self, status: object) -> None:
        if threading.current_thread() is threading.main_thread():
            self._exits_with_error = status not in (None, 0)
            self._exits_in_handler = sys.exc_info()[1] is not None
            if isinstance(sys.exc_info()[1], KeyboardInterrupt):
                self.note_signal(_signal.SIGINT)

    def _watch_exit(self) -> None:
        """Wrap `sys.exit` and `quit`, since Python gives no hook the status of a `SystemExit`."""
        plain_quit = _sitebuiltins.Quitter.__call__

        def exit(status: object = None, /) -> NoReturn:
            self._note_exit(status)
            raise SystemExit(status)

        def quit(quitter: _sitebuiltins.Quitter, code: Any = None) -> NoReturn:
            self._note_exit(code)
            plain_quit(quitter, code)

        _sitebuiltins.Quitter.__call__ = quit  # type: ignore[method-assign,assignment]
        exit.__module__, exit.__qualname__, exit.__doc__ = "sys", "exit", sys.exit.__doc__
        sys.exit = exit

    def _watch_group_signals(self) -> None:
        """Wrap `os.kill` and `os.killpg`, so that a script's signal to its own group is not seen as preemption."""
        plain_kill, plain_killpg = os.kill, os.killpg

        def note(group: int, number: int) -> None:
            if number and group in (0, os.getpgrp()):
                self._own_signal_until_ns = time.monotonic_ns() + OWN_SIGNAL_NS

        def kill(pid: int, number: int, /) -> None:
            if pid <= 0:
                note(-pid, number)
            plain_kill(pid, number)

        def killpg(group: int, number: int, /) -> None:
            note(group, number)
            plain_killpg(group, number)

        for function in (kill, killpg):
            function.__module__, function.__qualname__ = "os", function.__name__
            setattr(os, function.__name__, function)

    def _watch_handlers(self) -> None:
        """Wrap the functions behind the `signal` module, so that the script sees only its own handlers."""
        set_handler, get_handler = _signal.signal, _signal.getsignal

        def plain(handler: Any) -> Any:
            return handler.handler if isinstance(handler, _Noting) else handler

        def signal(number: int, handler: Any, /) -> Any:
            # The training API tells the agent by itself, and Python's own handler raises.
            module = getattr(handler, "__module__", None) or ""
            is_known = module.startswith("remuster.") or handler is _signal.default_int_handler
            if number in (_signal.SIGTERM, _signal.SIGINT) and callable(handler) and not is_known:
                handler = _Noting(handler, self.note_signal)
            return plain(set_handler(number, handler))

        def getsignal(number: int, /) -> Any:
            return plain(get_handler(number))

        _signal.signal, _signal.getsignal = signal, getsignal


class _Noting:
    """A script's signal handler, whose calls are noted."""

    def __init__(self, handler: Callable[[int, Any], object], note: Callable[[int], None]) -> None:
        self.handler = handler
        self._note = note

    def __call__(self, number: int, frame: object) -> object:
        self._note(number)
        return self.handler(number, frame)
