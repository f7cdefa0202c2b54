"""Counts a rank's steps, and times its own part of each."""

from __future__ import annotations

import os
import sys
import time

from remuster import _rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from remuster._inspection import Inspector


class StepCounter:
    """Records a heartbeat at every optimizer's step, and counts the steps of the first optimizer."""

    # True while the training API counts the steps. This class then only times the rank's own work.
    muted = False

    def __init__(
        self, page: memoryview, inspector: Inspector, on_step: Callable[[Any], None]
    ) -> None:
        self._page = page
        self._inspector = inspector
        self._on_step = on_step
        self._installed = False
        self._counted: int | None = None
        self._own_time: OwnTime | None = None
        # The CUDA graph whose capture began last.
        self._graph: Callable[[], Any] = lambda: None

    def install(self) -> None:
        """Hook into torch, if it has been imported far enough."""
        if self._installed or "torch" not in sys.modules:
            return
        self._page[_rank.USES_TORCH] = 1
        optimizers = sys.modules.get("torch.optim.optimizer")
        register = getattr(optimizers, "register_optimizer_step_post_hook", None)
        if register is not None:
            self._installed = True
            register(_rank.untraced(lambda optimizer, _args, _kwargs: self._after_step(optimizer)))
            self._watch_graphs()
            self._inspector.start()

    def _watch_graphs(self) -> None:
        """Count each replay of a CUDA graph that holds an optimizer's step, since it calls no hook."""
        import functools
        import weakref

        kind = getattr(sys.modules.get("torch.cuda.graphs"), "CUDAGraph", None)
        if kind is None:
            return
        plain_begin, plain_replay = kind.capture_begin, kind.replay

        @functools.wraps(plain_begin)
        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
            self._graph, graph._remuster_optimizers = weakref.ref(graph), []
            plain_begin(graph, *args, **kwargs)

        @functools.wraps(plain_replay)
        def replay(graph: Any) -> None:
            plain_replay(graph)
            for optimizer in getattr(graph, "_remuster_optimizers", ()):
                self._count(optimizer)

        kind.capture_begin, kind.replay = capture_begin, replay

    def _after_step(self, optimizer: Any) -> None:
        graph = self._graph()
        if graph is not None and sys.modules["torch"].cuda.is_current_stream_capturing():
            graph._remuster_optimizers.append(optimizer)
        elif self._page[_rank.FIRST_BEAT_NS] or not _only_allocates_state():
            self._count(optimizer)

    def _count(self, optimizer: Any) -> None:
        page, now = self._page, time.monotonic_ns()
        if self._counted is None:
            self._begin(optimizer)
        counted = self._counted == id(optimizer)
        if counted and self._own_time is not None:
            # The agent clears the page for a new generation, so a recovery is not counted as the rank's work.
            page[_rank.OWN_NS] += self._own_time.end_step(counts=bool(page[_rank.FIRST_BEAT_NS]))
        if not self.muted:
            if not page[_rank.FIRST_BEAT_NS]:
                page[_rank.RESUMED_FROM] = steps_before(optimizer)
                page[_rank.FIRST_BEAT_NS] = now
            page[_rank.STEPS] += counted
            page[_rank.LAST_BEAT_NS] = now
        self._inspector.outlived_error = id(sys.exc_info()[1])
        if counted:
            self._on_step(optimizer)

    def _begin(self, optimizer: Any) -> None:
        self._counted, self._page[_rank.PID] = id(optimizer), os.getpid()
        self._inspector.start()
        try:
            if os.environ.get("WORLD_SIZE", "1") != "1":
                self._inspector.numerics.install(optimizer)
            if self._page[_rank.OWN_TIME_WANTED]:
                self._own_time = OwnTime(optimizer)
        except Exception:
            return  # Without these, no rank is named for its gradients or as a straggler.


class OwnTime:
    """Times each step until the first parameter has its gradient. It is the last to, and then DDP only waits.

    On a GPU the time is the stream's. The CPU's would include the GPU's work only on a rank that waits for it,
    such as the one that logs the loss.
    """

    def __init__(self, optimizer: Any) -> None:
        first = next(
            p for group in optimizer.param_groups for p in group["params"] if p.requires_grad
        )
        self._device = first.device if first.is_cuda else None
        self._began: Any = None
        self._ready: Any = None
        # The spans that the GPU has yet to reach the end of.
        self._spans: list[tuple[Any, Any]] = []
        first.register_post_accumulate_grad_hook(_rank.eager_only(self._note_ready))

    def _now(self) -> Any:
        cuda = sys.modules["torch"].cuda
        if self._device is None:
            return time.monotonic_ns()
        if cuda.is_current_stream_capturing():
            return None
        event = cuda.Event(enable_timing=True)
        event.record(cuda.current_stream(self._device))
        return event

    def _note_ready(self, _parameter: object) -> None:
        self._ready = self._now()

    def end_step(self, counts: bool) -> int:
        """Returns the nanoseconds of own work that have become known."""
        if counts and self._began is not None and self._ready is not None:
            self._spans.append((self._began, self._ready))
        self._began, self._ready = self._now(), None
        total = 0
        while self._spans and (self._device is None or all(end.query() for end in self._spans[0])):
            began, ready = self._spans.pop(0)
            total += ready - began if self._device is None else began.elapsed_time(ready) * 1e6
        return max(int(total), 0)


def _only_allocates_state() -> bool:
    """Whether this is the step that `torch.distributed.checkpoint` makes before it loads an optimizer."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_init_optim_state":
        frame = frame.f_back
    return frame is not None


def steps_before(optimizer: Any) -> int:
    """The steps made before this one, from the count that Adam and similar optimizers keep, or else 0."""
    try:
        return min(max(int(next(iter(optimizer.state.values()))["step"]) - 1, 0), 1 << 53)
    except Exception:
        return 0
