"""`State` and `recoverable`."""

from __future__ import annotations

import contextlib
import difflib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from remuster._training import on_demand, parts, progress, session
from remuster._training.batches import Batches
from remuster._training.holdings import Holdings
from remuster._training.loop import Loop
from remuster._training.saving import Saver

if TYPE_CHECKING:
    from typing_extensions import ParamSpec

    Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

OPTIONS = ["checkpoint_dir", "checkpoint_every", "keep", "undo", "replicated"]


class State:
    """All that training must carry through a fault, and the number of steps that it has made.

    Each other keyword names an object with `state_dict` and `load_state_dict`, a `dict`, a tensor
    or a `torch.Generator`. The global generators of Python, NumPy and torch are always included.

    Args:
        checkpoint_dir: Where checkpoints are written and looked for. With none, there are none.
        checkpoint_every: The steps between two. With None, one is written only at the end of the
            loop, on `save` or SIGUSR1, and by the `dump` strategy.
        keep: How many checkpoints are kept.
        undo: Whether each rank keeps copies of its last two steps' state, with which a step that
            a peer did not finish can be undone. By default it does for a state of up to 32 MiB.
        replicated: False if the ranks' weights may come to differ.
    """

    def __init__(
        self,
        *,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = 100,
        keep: int = 3,
        undo: bool | None = None,
        replicated: bool = True,
        **objects: Any,
    ) -> None:
        if checkpoint_every is not None:
            require_count("checkpoint_every", checkpoint_every)
        require_count("keep", keep)
        if undo not in (None, True, False) or replicated not in (True, False):
            raise TypeError(
                f"undo and replicated are True or False, not {undo!r} and {replicated!r}"
            )
        if "://" in str(checkpoint_dir):
            raise ValueError(f"checkpoint_dir must be a path; mount {checkpoint_dir} and name that")
        for name, value in objects.items():
            meant = difflib.get_close_matches(name, OPTIONS, n=1, cutoff=0.5)
            if meant and isinstance(value, (int, str, os.PathLike, type(None))):
                raise TypeError(f"State has no option `{name}`; did you mean `{meant[0]}`?")
        directory = None if checkpoint_dir is None else Path(checkpoint_dir).expanduser().absolute()
        self._holdings = Holdings(replicated, undo)
        self._saver = Saver(self._holdings, directory, checkpoint_every, keep)
        self._batches = Batches()
        # Between `begin` and `end`, what ends the loop, and its steps.
        self._open: tuple[contextlib.ExitStack, Iterator[int]] | None = None
        self.register(**objects)
        if directory is not None:
            on_demand.catch()

    @property
    def step(self) -> int:
        """The number of finished steps, which within a step is that step's index."""
        return self._holdings.step

    def register(self, **objects: Any) -> None:
        """Add objects. Those that are built within the training function are restored here."""
        if "step" in objects:
            raise ValueError("`step` is the name of the state's own count; choose another")
        wrapped = {name: parts.wrap(name, target) for name, target in objects.items()}
        loop = self._current_loop()
        if loop is not None:
            loop.register(wrapped)
        else:
            self._holdings.register(wrapped)

    def steps(self, total: int, start: int = 0) -> Iterator[int]:
        """Count from `step` up to `total`. A step is finished when the next is asked for.

        `start` is the first step if there is nothing to restore, for a script that has loaded a checkpoint of its own.
        """
        total, start = _total("steps", total), _total("steps", start)
        return self._in_loop(lambda loop: self._from(start, loop).steps(total))

    def epochs(self, total: int) -> Iterator[int]:
        """Count up to `total` around loops of `steps` or `batches`, and resume in the epoch that was under way."""
        total = _total("epochs", total)
        return self._in_loop(lambda loop: loop.epochs(total))

    def batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Make one pass over `loader`, with a step for each batch, and resume at the batch where it was."""
        if not isinstance(loader, Sized):
            raise TypeError(
                "batches() takes a loader that has a length; for a stream, loop over state.steps"
            )

        def iterate(loop: Loop) -> Iterator[Any]:
            self.register(**{"the batches": self._batches})
            return self._batches.iterate(loop, loader)

        return self._in_loop(iterate)

    def begin(self, start: int = 0) -> int:
        """Restore the state, and return the first step to make. With `end_step` and `end`, this is `steps` for a
        loop that belongs to a framework."""
        if self._open is not None:
            raise RuntimeError("state.begin() has been called already; call state.end() first")
        with contextlib.ExitStack() as stack:
            loop = self._current_loop() or stack.enter_context(self._light_session())
            steps = self._from(_total("steps", start), loop).steps(sys.maxsize)
            step = next(steps)
            self._open = (stack.pop_all(), steps)
        return step

    def end_step(self) -> int:
        """Finish the present step, and return the next."""
        if self._open is None:
            raise RuntimeError("call state.begin() before state.end_step()")
        return next(self._open[1])

    def end(self) -> None:
        """Call this after the last `end_step`. It writes the last checkpoint."""
        opened, self._open = self._open, None
        if opened is not None:
            opened[0].close()

    def save(self) -> None:
        """Write a checkpoint when the present step is finished. All ranks must call this."""
        if not self._saver.enabled:
            raise ValueError("this State has nowhere to save; give it a checkpoint_dir")
        if self._current_loop() is None:
            raise RuntimeError(
                "state.save() must be called within the state's loop or its recoverable function"
            )
        self._saver.requested = True

    def _current_loop(self) -> Loop | None:
        loop = session.current_loop()
        return loop if loop is not None and loop.holdings is self._holdings else None

    def _from(self, start: int, loop: Loop) -> Loop:
        if self._holdings.restored is None and self._holdings.step < start:
            self._holdings.step = start
            progress.take_over(start)
        return loop

    def _in_loop(self, iterate: Callable[[Loop], Iterator[Any]]) -> Iterator[Any]:
        loop = self._current_loop()
        return self._in_light_session(iterate) if loop is None else iterate(loop)

    def _in_light_session(self, iterate: Callable[[Loop], Iterator[Any]]) -> Iterator[Any]:
        with self._light_session() as loop:
            try:
                yield from iterate(loop)
            except GeneratorExit:
                loop.is_abandoned = True

    def _light_session(self) -> contextlib.AbstractContextManager[Loop]:
        settings = session.Settings(None, None, in_process=False, is_light=True)
        return session.Session(self._holdings, self._saver, settings).light()


def recoverable(
    state: State,
    backend: str | None = None,
    *,
    timeout: timedelta | None = None,
    in_process: bool | None = None,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Make a training function be entered with a process group formed and `state` restored.

    Under `remuster run` it is entered again, in the same process, after each recovery.

    Args:
        backend: As for `init_process_group`; by default NCCL if there is a GPU, and otherwise gloo.
        timeout: As for `init_process_group`.
        in_process: Whether survivors stay alive through a fault. By default they do with gloo.
    """
    if not isinstance(state, State):
        raise TypeError("write @remuster.recoverable(state), where state is a remuster.State")
    settings = session.Settings(backend, timeout, in_process)

    def decorate(train: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(train)
        def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
            call = functools.partial(train, *arguments, **options)
            return session.Session(state._holdings, state._saver, settings).run(call)

        return run

    return decorate


def _total(method: str, total: int) -> int:
    if not hasattr(total, "__index__"):
        raise TypeError(f"{method}() takes the number of {method} as an int, not {total!r}")
    if total < 0:
        raise ValueError(f"{method}() takes a number of 0 or more, not {total}")
    return int(total)


def require_count(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}")
