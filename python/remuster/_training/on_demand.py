"""SIGUSR1: whichever ranks get it, and whenever, all write a checkpoint of the same step.

A thread in each rank waits at the store for one of them to ask. Each then promises not to pass its
next boundary, and the highest promise is the step. So a step needs no message of its own.
"""

from __future__ import annotations

import contextlib
import itertools
import signal
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from remuster._training.group import Group
    from remuster._training.store import Client

# A rank gives this answer once it has left the training function, and it then becomes the verdict.
GONE = -1
STORE_TIMEOUT_S = 5


def catch() -> None:
    """Handle SIGUSR1, unless the script has its own use for the signal."""
    main = threading.current_thread() is threading.main_thread()
    if main and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
        signal.signal(signal.SIGUSR1, handle)
        # Native code may not expect its system calls to be interrupted.
        signal.siginterrupt(signal.SIGUSR1, False)


def script_handles_notice() -> bool:
    """Whether the script has a handler of its own for a signal by which it is told to leave."""
    handlers = map(signal.getsignal, (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2))
    modules = (getattr(h, "__module__", None) or "" for h in handlers if callable(h))
    return any(not module.startswith("remuster.") for module in modules)


def handle(_number: int, _frame: object) -> None:
    Request.is_wanted = True
    if Request.current is not None:
        Request.current.ask()


class Request:
    """Agrees on the step of a checkpoint that SIGUSR1 has asked for.

    Each entry of the training function has one. All ranks must create theirs at the same point.
    """

    # The signal has come, in this generation or an earlier one, and no checkpoint has been written since.
    is_wanted = False
    current: Request | None = None

    def __init__(self, group: Group, position: Callable[[], int]) -> None:
        self._group = group
        self._position = position
        self._changed = threading.Condition()
        # The rounds that have led to a checkpoint, and those that this rank has answered.
        self._served = self._answered = 0
        self._promise: int | None = None
        self._verdict: int | None = None
        self._client: Client | None = None
        self._closed = False
        if group.size > 1:
            self._connect = group.connector()
            threading.Thread(target=self._answer, name="remuster-sigusr1", daemon=True).start()
        Request.current = self
        if Request.is_wanted:
            self.ask()

    def ask(self) -> None:
        if self._group.size == 1:
            self._promise = self._verdict = 0
        else:
            key = f"{self._served}/asked"
            threading.Thread(target=self._post, args=(key, 0), daemon=True).start()

    def may_be_due(self, step: int) -> bool:
        promise = self._promise
        return promise is not None and step >= promise

    def is_due(self, step: int) -> bool:
        """Whether to write a checkpoint at this boundary. This may wait for the ranks to agree."""
        if not self.may_be_due(step):
            return False
        with self._changed:
            self._changed.wait_for(lambda: self._verdict is not None or not self.may_be_due(step))
            if self._verdict is None or step < self._verdict:
                return False
            self._served += 1
            Request.is_wanted = False
            self._promise = self._verdict = None
            self._changed.notify_all()
        return True

    def close(self) -> None:
        Request.current = None
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        group = self._group
        if self._client is not None:
            self._client.abort()
        # A peer that is one step behind would otherwise wait for this rank's answer.
        if group.size > 1 and not group.aborted:
            self._post(f"{self._answered}/{group.rank}", GONE)

    def _post(self, key: str, value: int) -> None:
        with contextlib.suppress(OSError), contextlib.closing(self._connect()) as client:
            client.set_timeout(STORE_TIMEOUT_S)
            client.set(key, b"%d" % value)
            client.flush()

    def _answer(self) -> None:
        try:
            with contextlib.suppress(OSError), contextlib.closing(self._connect()) as client:
                self._client = self._group.adopt(client)
                for number in itertools.count():
                    if self._closed or not self._agree(client, number):
                        return
        finally:
            with self._changed:
                if self._verdict is None:
                    self._promise = None
                self._changed.notify_all()

    def _agree(self, client: Client, number: int) -> bool:
        """Run one round, in which rank 0's answer is the verdict. Return whether more rounds can follow."""
        rank, size = self._group.rank, self._group.size
        client.get(f"{number}/asked")
        # The main thread counts a step and then reads the promise, so the promise is set before the step is
        # read.
        self._promise = 0
        with self._changed:
            answer = self._promise = self._position() + 1
            self._changed.notify_all()
        if rank == 0:
            answers = [answer, *(int(client.get(f"{number}/{peer}")) for peer in range(1, size))]
            answer = GONE if GONE in answers else max(answers)
        with self._changed:
            if self._closed:
                return False
            client.set(f"{number}/{rank}", b"%d" % answer)
            self._answered += 1
        verdict = answer if rank == 0 else int(client.get(f"{number}/0"))
        if verdict == GONE:
            return False
        with self._changed:
            self._verdict = verdict
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._served > number or self._closed)
        return True
