"""Sees a script's checkpoints being written and read, by wrapping the functions that do that.

The same table has the frameworks' methods that train.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import functools
import os
import sys
import threading
import time

from remuster import _frameworks, _rank
from remuster._imports import after_load, resolve

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from remuster._resuming import Guard

    Wrap = Callable[[Any], Any]

# A checkpoint is often several files and a rename, so a save lasts this long past a write, or
# until the next step. The agent's `rank.rs` has the same rule.
LINGER_NS = 500_000_000
# A script that saves again and again, with no step between, puts off a SIGTERM for this long.
LINGER_MAX_NS = 30_000_000_000

# A longer run of files, of which none is training state, is taken to be results rather than a checkpoint.
SERIES_MAX = 16

# This is set in a rank. In the fork server it is None, and the wrappers do nothing.
guard: Guard | None = None


class Series:
    """Counts the saves that have followed each other with no pause and no step between."""

    def __init__(self) -> None:
        self.ended_ns = 0
        self._length = 0

    def is_long(self) -> bool:
        """Count one more save, and return whether the series is too long to be a checkpoint."""
        has_stepped = _rank.page is not None and _rank.page[_rank.LAST_BEAT_NS] > self.ended_ns
        has_paused = time.monotonic_ns() > self.ended_ns + LINGER_NS
        self._length = 1 if has_stepped or has_paused else self._length + 1
        return self._length > SERIES_MAX


_series = Series()


class Writing:
    """Defers a SIGTERM that would kill the process until the file is complete.

    If the file may be a checkpoint, the agent is also told to delay its signal, which a handler would catch.
    """

    _lock = threading.RLock()

    def __init__(self, may_be_checkpoint: bool = True) -> None:
        page = _rank.page
        # A loader's workers share the page, and would lose each other's updates.
        self._is_counted = may_be_checkpoint and page is not None and page[_rank.PID] == os.getpid()
        self._is_terminated = False

    def __enter__(self) -> None:
        self._count(1)
        self._defers = _rank.page is not None and _would_die_of_term()
        if self._defers:
            _signal.signal(_signal.SIGTERM, self._defer)

    def __exit__(self, *_error: object) -> None:
        if self._defers and _signal.getsignal(_signal.SIGTERM) == self._defer:
            _signal.signal(_signal.SIGTERM, _signal.SIG_DFL)
        self._count(-1)
        _series.ended_ns = time.monotonic_ns()
        if self._is_terminated:
            os.kill(os.getpid(), _signal.SIGTERM)

    def _count(self, change: int) -> None:
        page = _rank.page
        if page is not None and self._is_counted:
            with self._lock:
                page[_rank.WROTE_NS] = time.monotonic_ns()
                page[_rank.WRITING] = max(page[_rank.WRITING] + change, 0)

    def _defer(self, _number: int, _frame: object) -> None:
        if self._is_counted:
            self._defers = False
            threading.Thread(target=_die_after_saving, name="remuster-sigterm").start()
        else:
            self._is_terminated = True


def _forget_lock() -> None:
    Writing._lock = threading.RLock()


def _would_die_of_term() -> bool:
    """Whether SIGTERM has no handler and this thread can set one. Only the kernel knows of native handlers."""
    if threading.current_thread() is not threading.main_thread():
        return False
    try:
        with open("/proc/self/status", "rb") as status:
            masks = [line.split()[1] for line in status if line.startswith((b"SigCgt", b"SigIgn"))]
    except OSError:
        return False
    return not any(int(mask, 16) >> (_signal.SIGTERM - 1) & 1 for mask in masks)


def _lingers(page: memoryview) -> bool:
    wrote_ns: int = page[_rank.WROTE_NS]
    return page[_rank.LAST_BEAT_NS] < wrote_ns and time.monotonic_ns() < wrote_ns + LINGER_NS


def _die_after_saving() -> None:
    import ctypes

    page = _rank.page
    assert page is not None
    deadline_ns = time.monotonic_ns() + LINGER_MAX_NS

    while page[_rank.WRITING] or (_lingers(page) and time.monotonic_ns() < deadline_ns):
        time.sleep(0.005)
    # Python lets only the main thread restore the default action.
    ctypes.CDLL(None).signal(_signal.SIGTERM, ctypes.c_void_p(0))
    os.kill(os.getpid(), _signal.SIGTERM)


def _argument(args: Sequence[Any], kwargs: dict[str, Any], index: int, *names: str) -> Any:
    given = [*args[index : index + 1], *(kwargs.get(name) for name in names)]
    return next((value for value in given if value is not None), None)


def _path(place: Any) -> str | None:
    """The path or URL of a name, an open file, or a storage of `torch.distributed.checkpoint`."""
    for candidate in (place, getattr(place, "path", None), getattr(place, "name", None)):
        if isinstance(candidate, (str, bytes, os.PathLike)):
            path = os.fsdecode(candidate)
            return path if "://" in path else os.path.abspath(path)
    return None


def _writer(index: int, *names: str) -> Wrap:
    """Make a wrapper for a function whose destination is its argument at `index`, or one of `names`."""

    def wrap(save: Any) -> Any:
        @functools.wraps(save)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            path = _path(_argument(args, kwargs, index, *names))
            if guard is None or path is None:
                return save(*args, **kwargs)
            content = _argument(args, kwargs, index - 1, "obj", "tensors", "model", "checkpoint")
            is_state = guard.is_state(content)
            is_checkpoint = guard.before_write(path, is_state)
            with Writing(is_state or not _series.is_long()):
                result = save(*args, **kwargs)
                if is_checkpoint:
                    guard.after_write(path)
            return result

        return wrapper

    return wrap


def _collective_writer(save: Any) -> Any:
    """Wrap a save function of `torch.distributed.checkpoint`, which writes only training state."""

    @functools.wraps(save)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        path = _path(_argument(args, kwargs, 1, "checkpoint_id", "storage_writer"))
        if guard is None or path is None:
            return save(*args, **kwargs)
        is_checkpoint = guard.before_write(path, is_state=True)
        writing = Writing()

        def finish(succeeded: bool) -> None:
            if succeeded and is_checkpoint and guard is not None:
                guard.after_write(path)

        with writing:
            result = save(*args, **kwargs)
            future = getattr(result, "upload_completion", result)
            if hasattr(future, "add_done_callback"):
                writing._count(1)
                future.add_done_callback(lambda done: finish(done.exception() is None))
                future.add_done_callback(lambda _done: writing._count(-1))
            else:
                finish(True)
        return result

    return wrapper


def _reader(index: int, *names: str) -> Wrap:
    def wrap(load: Any) -> Any:
        @functools.wraps(load, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if guard is None:
                return load(*args, **kwargs)
            # In some versions, unpickling any tensor loads its storage from a buffer.
            if sys._getframe(1).f_globals.get("__name__") == "torch.storage":
                return load(*args, **kwargs)
            path = _path(_argument(args, kwargs, index, *names))
            try:
                result = load(*args, **kwargs)
            except Exception:
                guard.after_failed_read(path)
                raise
            # `torch.distributed.checkpoint` fills in its first argument.
            guard.after_read(path, _argument(args, kwargs, 0, "state_dict") if index else result)
            return result

        return wrapper

    return wrap


def _copier(copy: Any) -> Any:
    """A copy that follows a save at once, as to `latest.pt`, is a part of that save."""

    @functools.wraps(copy)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        page = _rank.page
        if page is None or not _lingers(page):
            return copy(*args, **kwargs)
        with Writing(not _series.is_long()):
            return copy(*args, **kwargs)

    return wrapper


def _opener(native: Any) -> Any:
    """Wrap `safe_open`. It is a native class that cannot be subclassed, and annotations need it to stay a class."""
    open_and_note = _reader(0, "filename")(native)

    class Alias(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return open_and_note(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, native)

    return Alias(native.__name__, (), {"__module__": "safetensors", "__doc__": native.__doc__})


_COLLECTIVE_READER = _reader(1, "checkpoint_id", "storage_reader")
# Lightning saves to a buffer, and writes that to the file by itself.
_LIGHTNING = {"TorchCheckpointIO.save_checkpoint": _writer(2, "path")}
WRAPPED: dict[str, dict[str, Wrap]] = {
    "torch.serialization": {"save": _writer(1, "f"), "load": _reader(0, "f")},
    "shutil": {"copyfile": _copier},
    "safetensors": {"safe_open": _opener},
    "safetensors.torch": {"save_file": _writer(1, "filename"), "load": _reader(9)},
    "torch.distributed.checkpoint.state_dict_saver": dict.fromkeys(
        ["save", "async_save", "save_state_dict"], _collective_writer
    ),
    "torch.distributed.checkpoint.state_dict_loader": dict.fromkeys(
        ["load", "load_state_dict"], _COLLECTIVE_READER
    ),
    "transformers.trainer": {"Trainer.train": _frameworks.adapted("trainer")},
    "lightning.pytorch.trainer.trainer": {"Trainer.fit": _frameworks.adapted("lightning")},
    "pytorch_lightning.trainer.trainer": {"Trainer.fit": _frameworks.adapted("lightning")},
    "lightning.fabric.plugins.io.torch_io": _LIGHTNING,
    "lightning_fabric.plugins.io.torch_io": _LIGHTNING,
}


def _wrap(module: ModuleType) -> None:
    for dotted, wrap in WRAPPED[module.__name__].items():
        *owners, name = dotted.split(".")
        owner = functools.reduce(lambda outer, inner: getattr(outer, inner, None), owners, module)  # type: ignore[arg-type,return-value]
        # Some versions of a library lack some of these functions.
        if hasattr(owner, name):
            setattr(owner, name, wrap(getattr(owner, name)))


class _Finder:
    """Wraps a module's functions before any other module can import them."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return after_load(resolve(name, path, without=self), _wrap) if name in WRAPPED else None


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
        os.register_at_fork(after_in_child=_forget_lock)
        for name in WRAPPED.keys() & sys.modules.keys():
            _wrap(sys.modules[name])
