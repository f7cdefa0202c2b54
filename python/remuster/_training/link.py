"""A rank's connection to its agent. Orders come in on a thread and reports go out, as lines of JSON."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import socket
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from remuster import _rank
from remuster._training import on_demand
from remuster._training.records import signing_key_of

PROBLEMS_MAX = 8
EVIDENCE_CHARACTERS_MAX = 500
# The parts of a report that outlast a generation.
LASTING = ("offers", "saved", "problems")


@dataclass
class Orders:
    """All that the agent has said about one generation. The fields are those of its `training.rs`."""

    generation: int = 0
    job: str = ""
    key: str = ""
    # Survivors of the last generation are here, and the state is to come from one of them.
    live: bool = False
    # The highest step of which this job is known to have written a checkpoint.
    checkpointed: int | None = None
    keeper: dict[str, Any] = field(default_factory=dict)
    own_keeper: dict[str, Any] = field(default_factory=dict)
    sources: list[dict[str, Any]] = field(default_factory=list)
    snapshots: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    # These orders are made up for a call of the training function in which the agent has no part.
    later: bool = False

    halted: bool = False
    # A pause has been asked for. This rank will not pass the boundary that it has promised until
    # it knows the one at which all are to stop.
    pausing: bool = False
    promise: int = 0
    pause_at: int | None = None
    fallback_keeper: dict[str, Any] | None = None
    dump: dict[str, Any] | None = None
    released: bool = False

    def signing_key(self) -> bytes:
        return signing_key_of(self.key, self.generation)

    def holds(self, step: int) -> bool:
        """Whether the rank is to wait at this boundary."""
        here = self.pausing and step >= max(self.promise, self.pause_at or 0)
        return (here or bool(self.snapshots.get("only_saves"))) and not self.halted

    def for_later_call(self) -> Orders:
        return replace(self, later=True, live=False, checkpointed=None, variables={})


class Link:
    def __init__(self, connection: socket.socket, position: Callable[[], int]) -> None:
        self.orders = Orders()
        # The process is being ended, and has nothing more to recover.
        self.stopped = False
        self.on_halt: Callable[[], None] = lambda: None
        self.before_dying: Callable[[], None] = lambda: None
        self._connection = connection
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        # It is 0 if the agent is outside this process's pid namespace.
        self.agent_pid: int = struct.unpack("3i", credentials)[0]
        self._position = position
        self._changed = threading.Condition()
        self._report: dict[str, Any] = {"generation": 0, "stage": "parked"}
        self._catches_term = False
        self.report()
        threading.Thread(target=self._listen, name="remuster", daemon=True).start()
        os.register_at_fork(after_in_child=self._disown)

    @classmethod
    def open(cls, position: Callable[[], int]) -> Link | None:
        """None unless this is the main process of a rank of `remuster run`."""
        page = _rank.page
        if page is None or page[_rank.PID] != os.getpid():
            return None
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)
        connection.connect(f"\0remuster-ranks-{page[_rank.AGENT]:016x}")
        return cls(connection, position)

    def report(self, **changes: Any) -> None:
        with self._changed, contextlib.suppress(OSError):
            self._report.update(changes)
            self._connection.sendall(json.dumps(self._report).encode() + b"\n")

    def report_problem(self, kind: str, evidence: str) -> None:
        """Have the controller record an incident that needs no recovery."""
        evidence = " ".join(evidence.split())[:EVIDENCE_CHARACTERS_MAX]
        evidence = _rank.readable(evidence)
        with self._changed:
            earlier = self._report.get("problems", [])
            number = earlier[-1]["number"] + 1 if earlier else 1
            problem = {"number": number, "kind": kind, "evidence": evidence}
            self.report(problems=[*earlier, problem][-PROBLEMS_MAX:])

    @property
    def stage(self) -> str:
        return str(self._report["stage"])

    @property
    def inexact(self) -> list[str]:
        return list(self._report.get("inexact", ()))

    @property
    def offers_to_park(self) -> bool:
        return "retry" in self._report.get("offers", ())

    def join(self, after: int) -> Orders:
        """Wait for a later generation, and begin it."""
        self.wait(lambda: self.orders.generation > after)
        with self._changed:
            self.report(stage="forming")
            return self.orders

    def offer(self, strategies: list[str]) -> None:
        if "dump" in strategies:
            self._catch_term()
        if self._report.get("offers") != strategies:
            self.report(offers=strategies)

    def pause(
        self, orders: Orders, step: int, secure: Callable[[], bool], dump: Callable[[], None]
    ) -> None:
        """Wait at a boundary for as long as the orders say. `secure` takes a snapshot of it, and says if it could."""
        only_saves = orders.snapshots["only_saves"]
        self.wait(lambda: only_saves or orders.pause_at is not None or not orders.holds(step))
        if not orders.holds(step):
            return
        self.report(stage="paused", holds=step, takes_snapshots=not only_saves and secure())
        while orders.holds(step):
            self.wait(lambda: orders.dump or not orders.holds(step))
            if orders.dump and not orders.halted:
                dump()
        if not orders.halted:
            self.report(stage="training", holds=None, error=None)

    def is_handler(self, handler: object) -> bool:
        return handler == self._note_term

    def leave(self, has_returned: bool) -> None:
        self._release_term()
        self.before_dying = self.on_halt = lambda: None
        self.report(
            stage="left", offers=[], holds=None, takes_snapshots=False, has_returned=has_returned
        )

    def wait(self, condition: Callable[[], object]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.stopped or condition())
        if self.stopped:
            raise SystemExit(128 + signal.SIGTERM)

    def _catch_term(self) -> None:
        """SIGTERM becomes a notice to the agent, unless the script has its own use for it."""
        main = threading.current_thread() is threading.main_thread()
        if main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._note_term)
            self._catches_term = True

    def _release_term(self) -> None:
        if self._catches_term and signal.getsignal(signal.SIGTERM) == self._note_term:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._catches_term = False

    def _note_term(self, _number: int, _frame: object) -> None:
        # This may have interrupted a report, which must not be cut in two.
        threading.Thread(target=self.report, kwargs={"notified": True}, daemon=True).start()

    def _disown(self) -> None:
        self._release_term()
        if self._connection.fileno() >= 0:
            os.close(self._connection.detach())

    def _listen(self) -> None:
        with contextlib.suppress(OSError), self._connection.makefile("rb") as lines:
            for line in lines:
                order = json.loads(line)
                with self._changed:
                    self._obey(order.pop("order"), order)
                    self._changed.notify_all()
        self._stop(signal.SIGTERM)

    def _obey(self, name: str, order: dict[str, Any]) -> None:
        orders = self.orders
        if name == "join":
            self.orders = Orders(**order)
            kept = {key: value for key, value in self._report.items() if key in LASTING}
            self._report = {"generation": self.orders.generation, "stage": "forming", **kept}
        elif name == "halt":
            orders.halted = True
            self.on_halt()
        elif name == "pause":
            if order["at"] is None or not orders.pausing:
                # The main thread counts a step and then reads these fields, so they are set before the step is
                # read.
                orders.promise, orders.pause_at, orders.pausing = 0, None, True
                orders.promise = self._position() + 1
                self.report(heard=order["number"], promise=orders.promise)
            orders.pause_at, orders.fallback_keeper = order["at"], order["fallback_keeper"]
        elif name == "proceed":
            orders.pausing = False
        elif name == "dump":
            orders.dump = order
        elif name == "release":
            orders.released, orders.pausing = True, False
        elif name == "stop":
            self._stop(order["signal"])

    def _stop(self, number: int) -> None:
        # Slurm ends a job that is out of time with SIGUSR1, which must then kill rather than ask for a
        # checkpoint.
        own = {signal.SIGTERM: self._note_term, signal.SIGUSR1: on_demand.handle}
        if number in own and signal.getsignal(number) == own[signal.Signals(number)]:
            self.before_dying()
            # Python lets only the main thread reset a handler, and that thread may be stuck in a collective.
            ctypes.CDLL(None).signal(number, ctypes.c_void_p(0))
            os.kill(os.getpid(), number)
        with self._changed:
            self.stopped = True
            self._changed.notify_all()
