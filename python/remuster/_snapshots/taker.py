"""Takes snapshots at step boundaries, and copies each while the next step runs.

Weights and optimizer state do not change between a boundary and the optimizer's next update. So a thread copies
them meanwhile, and the update waits for it. If a script does change them earlier, the copy differs from samples
that were taken at the boundary. It is then dropped, and from there on the script waits at the boundary.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, cast

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from remuster import _rank, _torch
from remuster._snapshots import pacing
from remuster._snapshots.agent import Agent
from remuster._snapshots.copier import Copier
from remuster._snapshots.layout import Capture
from remuster._snapshots.samples import Samples, sample_views
from remuster._training.errors import warn

# With `auto`, a step waits at least this long for a buffer, which covers a busy machine's scheduling.
PATIENCE_MIN_S = 0.05
# How long it waits if the user has chosen the interval, or the ranks are about to stop.
PATIENCE_MAX_S = 10
# On a GPU, one capture in this many waits for the device first, so that its own time can be measured.
TIMED_EVERY = 16
WAITING, COPYING, COPIED, ABANDONED = "waiting", "copying", "copied", "abandoned"


@dataclass
class Task:
    id: dict[str, int]
    capture: Capture
    versions: list[int]
    samples: Samples
    # On a GPU, the point in the rank's stream at which the step had ended.
    event: Any
    stage: str = WAITING
    # The processor time that the copy has taken, once it has been committed.
    cpu_s: float | None = None


class Taker:
    """Serves one generation. Only the training thread may call it."""

    def __init__(
        self, agent: Agent, schedule: Any, is_sound: Callable[[], bool] = lambda: True
    ) -> None:
        """`is_sound` says whether every collective so far has really run."""
        self.is_off = False
        self._agent = agent
        self._is_sound = is_sound
        self._is_auto = schedule == "auto"
        self._every: int = 1 if self._is_auto else schedule["every"]
        self._pacing, self._affordable = pacing.Pacing(), 1
        self._boundaries, self._step = 0, -1
        self._has_updated = self._may_overlap = self._changes_early = False
        # How long the training thread takes to begin a snapshot, and the stream on which it last did.
        self._capture_s = 0.0
        self._stream: Any = None
        self._task: Task | None = None
        # The first snapshot, until the update after it.
        self._first: Task | None = None
        self._begun = 0
        self._last_id: dict[str, int] | None = None
        self._taken_at = time.perf_counter()
        self._is_busy = self._has_abandoned = False
        self._changed = threading.Condition()
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._copier = Copier(agent)
        self._thread: threading.Thread | None = None
        self._hook = register_optimizer_step_pre_hook(_rank.untraced(self._before_step))
        self._graph = cast(Any, torch.cuda.CUDAGraph)
        self._capture_begin = self._graph.capture_begin
        self._graph.capture_begin = lambda *args, **kwargs: self._begin_graph(*args, **kwargs)

    def pass_boundary(self, call: int, step: int, capture: Callable[[], Capture]) -> None:
        """Call this at each boundary. The first gets no snapshot, since its state is not new."""
        self.note_boundary(step)
        if self._boundaries > 1 and step % self._every == 0:
            self.take(call, step, capture)

    def note_boundary(self, step: int) -> None:
        if step != self._step and not self.is_off:
            self._first = None
            self.finish()
            self._pacing.note_boundary(step)
            self._step, self._boundaries = step, self._boundaries + 1
            # A step that calls no optimizer gives no sign before it changes the weights.
            self._may_overlap, self._has_updated = self._has_updated, False

    def interval(self) -> int:
        """The number of steps between two snapshots that this rank asks for."""
        return self._affordable if self._is_auto else self._every

    def note_peers(self, can_restore: bool) -> None:
        """Say whether a peer's live state can restore this rank."""
        self._pacing.budget = pacing.BUDGET_BESIDE_PEERS if can_restore else pacing.BUDGET

    def add_stall(self, seconds: float) -> None:
        self._pacing.add_stall(seconds)

    def take(
        self, call: int, step: int, capture: Callable[[], Capture], is_due: bool = False
    ) -> Task | None:
        """Begin a snapshot of the present boundary. One that `is_due` waits for the last to be out of the way."""
        wanted = self._id(call, step)
        if self.is_off or wanted == self._last_id:
            return None
        began = time.perf_counter()
        # A thread that has finished its copy is about to be free. One that waits for a buffer may be long.
        if not self._is_idle(0 if self._has_abandoned and not is_due else self._patience()):
            return None
        self._add_wait(began)
        # Reading a small tensor waits for the GPU. That costs nothing, since the GPU works meanwhile.
        if self._stream is not None and self._begun % TIMED_EVERY == 1:
            self._stream.synchronize()
        is_timed, began = self._is_device_idle(), time.perf_counter()
        try:
            task = self._begin(wanted, capture())
        except Exception as error:
            self._give_up(error)
            return None
        self._capture_s = time.perf_counter() - began if is_timed else self._capture_s
        self._pacing.add_stall(self._capture_s)
        # A script that always changes its weights early is found out at once, and so loses no snapshot.
        self._first = task if self._begun == 1 else None
        if self._changes_early or self._first or not self._may_overlap:
            self.finish()
        return task

    def take_now(
        self, call: int, step: int, capture: Callable[[], Capture]
    ) -> tuple[dict[str, int], Capture] | None:
        """Write this rank's piece of the present boundary before returning. Returns None if that was not possible."""
        self.note_boundary(step)
        task = self.take(call, step, capture, is_due=True)
        self.finish(is_typical=False)
        return None if task is None or task.cpu_s is None else (task.id, task.capture)

    def secure(self, call: int, step: int, capture: Callable[[], Capture]) -> bool:
        """Make sure of a snapshot of the present boundary, with its replica. Returns whether there is one."""
        wanted = self._id(call, step)
        was_auto, self._is_auto = self._is_auto, False
        self.note_boundary(step)
        self.take(call, step, capture, is_due=True)
        self.finish()
        self._is_auto, answer = was_auto, {}
        if not self.is_off and self._is_idle(PATIENCE_MAX_S):
            self._submit(lambda: answer.update(self._agent.ask("settle", id=wanted)))
            self._is_idle(PATIENCE_MAX_S)
        return bool(answer.get("is_safe"))

    def finish(self, is_typical: bool = True) -> None:
        """Return once the state may change. A copy that could not begin in time is given up.

        Only a wait that `is_typical` counts towards the cost of a snapshot.
        """
        task, self._task = self._task, None
        if task is None:
            return
        began = time.perf_counter()
        with self._changed:
            if not self._changed.wait_for(lambda: task.stage != WAITING, self._patience()):
                task.stage = ABANDONED
            self._has_abandoned = task.stage == ABANDONED
            self._changed.wait_for(lambda: task.stage != COPYING)
        if is_typical:
            self._add_wait(began)
        if task.cpu_s is not None:
            self._pacing.end_snapshot(task.cpu_s)
            self._affordable, self._taken_at = self._pacing.every(), time.perf_counter()

    def close(self) -> None:
        self._hook.remove()
        self._graph.capture_begin = self._capture_begin
        self.is_off = True
        with self._changed:
            task, self._task = self._task, None
            if task is not None and task.stage == WAITING:
                task.stage = ABANDONED
            self._changed.wait_for(lambda: task is None or task.stage != COPYING)
        self._queue.put(None)
        self._agent.close()
        if self._thread is not None:
            # A thread that is still within torch when the interpreter ends aborts the process.
            self._thread.join(PATIENCE_MAX_S)

    def _begin_graph(self, *args: Any, **kwargs: Any) -> None:
        """While a CUDA graph is being captured, no thread may wait for the device or pin memory."""
        self._first = None
        self.finish()
        self._is_idle(PATIENCE_MAX_S)
        self._capture_begin(*args, **kwargs)

    def _id(self, call: int, step: int) -> dict[str, int]:
        return {"generation": self._agent.generation, "call": call, "step": step}

    def _add_wait(self, began: float) -> None:
        """A wait has cost nothing if the GPU still has work queued after it."""
        if self._is_device_idle():
            self._pacing.add_stall(time.perf_counter() - began)

    def _is_device_idle(self) -> bool:
        return self._stream is None or bool(self._stream.query())

    def _patience(self) -> float:
        saved_up = self._pacing.budget * (time.perf_counter() - self._taken_at)
        return (
            min(max(saved_up, PATIENCE_MIN_S), PATIENCE_MAX_S) if self._is_auto else PATIENCE_MAX_S
        )

    def _is_idle(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._is_busy, timeout)

    def _begin(self, snapshot_id: dict[str, int], capture: Capture) -> Task:
        samples = Samples(sample_views(capture.tensors))
        device = next((tensor.device for tensor in capture.tensors if tensor.is_cuda), None)
        self._stream = device and torch.cuda.current_stream(device)
        event = self._stream and self._stream.record_event()
        task = self._task = Task(snapshot_id, capture, capture.versions(), samples, event)
        self._last_id, self._begun = snapshot_id, self._begun + 1
        self._submit(lambda: self._take(task, device))
        return task

    def _before_step(
        self, _optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return self._before_update()

        # Lightning runs the forward and the backward pass within the optimizer's step.
        def then_update() -> Any:
            loss = closure()
            self._before_update()
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": then_update}
        return (args[0], then_update, *args[2:]), kwargs

    def _before_update(self) -> None:
        self._has_updated = True
        self.finish()
        first, self._first = self._first, None
        if first is not None:
            now = Samples(sample_views(first.capture.tensors))
            self._changes_early |= now.by_tensor() != first.samples.by_tensor()

    def _give_up(self, error: Exception) -> None:
        self.is_off = True
        # An agent hangs up when the generation is over, which is no news.
        if not isinstance(error, ConnectionError):
            warn(f"rank {os.environ.get('RANK', '0')} takes no snapshots: {error}")

    def _submit(self, work: Callable[[], None]) -> None:
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._run, name="remuster-snapshots", daemon=True
            )
            self._thread.start()
        self._is_busy = True
        self._queue.put(work)

    # The methods from here on run on the thread.

    def _run(self) -> None:
        while (work := self._queue.get()) is not None:
            try:
                work()
            except Exception as error:
                if not self.is_off:
                    self._give_up(error)
            del work
            if self.is_off:
                self._copier.close()
            with self._changed:
                self._is_busy = False
                self._changed.notify_all()
        self._copier.close()

    def _take(self, task: Task, device: torch.device | None) -> None:
        began, piece = time.thread_time(), None
        try:
            answer = self._agent.ask("begin", id=task.id)
            self._every = answer.get("every", self._every)
            with self._copier.on(device, task.event):
                mapping = self._copier.prepare(answer, task.capture) if "buffer" in answer else None
                self.is_off |= self._copier.is_refused or "is_off" in answer
                with self._changed:
                    is_wanted = task.stage == WAITING and mapping is not None
                    task.stage = COPYING if is_wanted else task.stage
                if mapping is not None and is_wanted:
                    piece = self._copier.copy(mapping, task.capture, task.samples)
                    if piece is None or task.capture.versions() != task.versions:
                        piece, self._changes_early = None, True
            # An aborted collective leaves garbage and raises nothing. The device has caught up by now.
            if piece is not None and self._is_sound() and _torch.nccl_error() is None:
                self._agent.ask("commit", id=task.id, piece={**piece, "every": self._affordable})
                task.cpu_s = time.thread_time() - began
            elif not self.is_off:
                self._agent.ask("skip", id=task.id)
        finally:
            with self._changed:
                task.stage = COPIED
                self._changed.notify_all()
