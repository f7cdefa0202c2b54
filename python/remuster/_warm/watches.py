"""Watches what a library takes from its process, and does to it, while it is imported."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import ctypes
import functools
import io
import os
import random
import signal
import sys
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

from remuster._imports import ARGUMENTS, STREAMS, is_installed
from remuster._warm.shelf import Batch, Shelf

# What these packages draw from the pid or from entropy as they load is unused, or is reset in each rank.
VETTED = frozenset({"torch", "torchgen", "numpy", "sympy", "mpmath", "triton", "networkx"})
# These modules ask for the pid or for entropy in order to notice forks, or use it only once.
FORK_AWARE = frozenset({"tempfile", "logging", "multiprocessing", "subprocess"})
# This module draws only an id for its download requests, which ranks may as well share.
HARMLESS_MODULES = frozenset({"transformers.utils.hub"})
OUTPUT_BYTES_MAX = 1 << 16
MFD_CLOEXEC = 1

Refuse = Callable[[str], NoReturn]


@contextlib.contextmanager
def everything(batch: Batch, shelf: Shelf, identity: Identity, refuse: Refuse) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(_output(batch))
        stack.enter_context(_deferrals(batch))
        stack.enter_context(_environment(batch, shelf, refuse))
        stack.enter_context(_arguments(batch, refuse))
        stack.enter_context(identity.watching())
        if not shelf.is_shared:
            stack.enter_context(_overwrites(refuse))
        yield


class _Plain(functools.partial):  # type: ignore[type-arg]
    """A callable that has the name of `original`, and is never bound."""

    def __new__(cls, function: Callable[..., Any], original: Callable[..., Any]) -> Any:
        return functools.update_wrapper(super().__new__(cls, function), original, updated=())

    def __get__(self, _instance: object, _owner: object = None) -> _Plain:
        return self


@contextlib.contextmanager
def _patched(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Route calls through `around(original, ...)`. After the block, a wrapper that a library kept just passes
    them on.
    """
    original = getattr(owner, name)
    active = True

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if active else original(*args, **kwargs)

    # A built-in function does not become a method when a library puts it in a class.
    stand_in = wrapper if isinstance(owner, type) else _Plain(wrapper, original)
    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        active = False
        if getattr(owner, name) is stand_in:
            setattr(owner, name, original)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _position(frame: FrameType) -> tuple[object, int]:
    return frame.f_code, frame.f_lasti


def _culprit(excused: frozenset[str] = frozenset()) -> str | None:
    """The installed package whose import is running, unless the call came through `excused`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _package(frame) not in excused:
        if frame.f_code.co_name == "<module>":
            harmless = frame.f_globals.get("__name__") in HARMLESS_MODULES
            return (
                _package(frame) if is_installed(frame.f_code.co_filename) and not harmless else None
            )
        frame = frame.f_back
    return None


@contextlib.contextmanager
def _environment(batch: Batch, shelf: Shelf, refuse: Refuse) -> Iterator[None]:
    class Listed(str):
        """A rank variable's value, as seen when the environment is listed. Only using it refuses the import."""

        name: str

    def refuse_for(name: str) -> NoReturn:
        culprit = _culprit()
        who = "it" if culprit in (None, batch.module) else f"`{culprit}`"
        refuse(f"{who} reads {name} when it is imported")

    uses = "int float bool len eq ne lt gt hash str repr format add radd iter contains getitem"
    methods = [name for name in vars(str) if not name.startswith("_")]
    for method in [f"__{use}__" for use in uses.split()] + methods:
        setattr(Listed, method, lambda value, *_args, **_kwargs: refuse_for(value.name))
    listed: list[weakref.ref[Listed]] = []
    walked_at: tuple[object, int] | None = None

    def read(original: Callable[..., Any], environ: object, key: Any) -> Any:
        name = os.fsdecode(key) if isinstance(key, bytes) else key
        caller = sys._getframe(2)
        # `dict(os.environ)` lists the names and reads each one, all in one instruction.
        listing = caller.f_code.co_name in ("__iter__", "copy") or _position(caller) == walked_at
        if name not in shelf.unknown_variables:
            batch.reads.update(() if listing and name not in shelf.rank_variables else (name,))
            return original(environ, key)
        if not listing or isinstance(key, bytes):
            refuse_for(name)
        value = Listed()
        value.name = name
        listed.append(weakref.ref(value))
        return value

    def walk(original: Callable[..., Any], environ: object) -> Any:
        nonlocal walked_at
        caller = sys._getframe(2)
        if caller.f_code.co_name == "__iter__" and caller.f_back is not None:
            walked_at = _position(caller.f_back)
        batch.opaque = True
        return original(environ)

    with (
        _patched(type(os.environ), "__getitem__", read),
        _patched(type(os.environ), "__iter__", walk),
    ):
        yield
    for reference in listed:
        if (kept := reference()) is not None:
            refuse_for(kept.name)


@contextlib.contextmanager
def _arguments(batch: Batch, refuse: Refuse) -> Iterator[None]:
    class Arguments(list[str]):
        def __getitem__(self, index: Any) -> Any:
            if index != 0:
                batch.reads.add(ARGUMENTS)
            return super().__getitem__(index)

        def __iter__(self) -> Iterator[str]:
            return iter(list(self[:]))

        def __contains__(self, item: object) -> bool:
            return item in self[:]

    arguments = sys.argv
    sys.argv = Arguments(arguments)
    yield
    if list.__ne__(sys.argv, arguments):
        refuse("it changes sys.argv when it is imported")
    sys.argv = arguments


class Identity:
    """Refuses a library that takes something which each process should have its own of."""

    def __init__(self, shelf: Shelf, refuse: Refuse) -> None:
        self._is_shared = shelf.is_shared
        self._refuse = refuse
        self._pid_takers: set[str] = set()
        self._fork_handlers: set[str] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # Most standbys never run, so they would leave temporary files behind.
        patches: list[tuple[object, str, Callable[..., Any]]] = [
            (tempfile, "mkdtemp", self._taking("a temporary directory", frozenset())),
            (tempfile, "mkstemp", self._taking("a temporary file", frozenset())),
        ]
        if self._is_shared:
            patches += [
                (os, "getpid", self._getpid),
                (os, "urandom", self._taking("random numbers")),
                (random, "_urandom", self._taking("random numbers")),
                (random.Random, "seed", self._seed),
                (os, "register_at_fork", self._at_fork),
            ]
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(_patched(*patch))
            yield

    def check(self) -> None:
        """Refuse a package that has taken the pid, and has finished loading without a handler for forks."""
        for package in sorted(self._pid_takers - self._fork_handlers):
            spec = getattr(sys.modules.get(package), "__spec__", None)
            if not getattr(spec, "_initializing", False):
                self._refuse_for(package, "the process id")

    def _refuse_for(self, package: str | None, what: str) -> None:
        if package is not None and package not in VETTED:
            self._refuse(f"`{package}` takes {what} when it is imported")

    def _taking(self, what: str, excused: frozenset[str] = FORK_AWARE) -> Callable[..., Any]:
        def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._refuse_for(_culprit(excused), what)
            return original(*args, **kwargs)

        return around

    def _getpid(self, original: Callable[[], int]) -> int:
        package = _culprit(FORK_AWARE)
        if package is not None and package not in VETTED:
            self._pid_takers.add(package)
        return original()

    def _seed(
        self, original: Callable[..., Any], generator: object, a: object = None, **kwargs: Any
    ) -> Any:
        if a is None:
            self._refuse_for(_culprit(FORK_AWARE), "random numbers")
        return original(generator, a, **kwargs)

    def _at_fork(self, original: Callable[..., Any], **hooks: Any) -> Any:
        self._fork_handlers.add(_package(sys._getframe(2)))
        return original(**hooks)


@contextlib.contextmanager
def _overwrites(refuse: Refuse) -> Iterator[None]:
    """Refuse a library before it empties a file. The live rank, whose variables a standby has, may be using it."""

    def guard(
        original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        if "w" in mode and not isinstance(file, int) and os.path.isfile(file):
            refuse(f"it overwrites {os.fsdecode(file)} when it is imported")
        return original(file, mode, *args, **kwargs)

    with _patched(builtins, "open", guard), _patched(io, "open", guard):
        yield


@contextlib.contextmanager
def _deferrals(batch: Batch) -> Iterator[None]:
    """Hold back what depends on its order with the script's own calls."""

    def register(original: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
        # The standard library stays imported, so its handlers must stay registered.
        if not is_installed(sys._getframe(2).f_code.co_filename):
            return original(function, *args, **kwargs)
        batch.deferred.append(functools.partial(original, function, *args, **kwargs))
        return function

    def show(
        _original: object,
        message: Warning,
        category: type[Warning],
        file: str,
        line: int,
        *_: object,
    ) -> None:
        batch.deferred.append(
            functools.partial(warnings.warn_explicit, message, category, file, line)
        )

    with _patched(atexit, "register", register), _patched(warnings, "showwarning", show):
        yield


@contextlib.contextmanager
def _output(batch: Batch) -> Iterator[None]:
    def holders() -> list[int]:
        return [sys.getrefcount(stream) for stream in (sys.__stdout__, sys.__stderr__)]

    before = holders()
    # conda-forge's builds of Python have no `os.memfd_create`.
    create = ctypes.CDLL(None).memfd_create
    files = {fd: (os.dup(fd), create(b"output", MFD_CLOEXEC)) for fd in (1, 2)}
    for fd, (_, capture) in files.items():
        os.dup2(capture, fd)
    try:
        yield
    finally:
        for fd, (original, capture) in files.items():
            os.dup2(original, fd)
            batch.output[fd] = os.pread(capture, OUTPUT_BYTES_MAX, 0)
            os.close(original)
            os.close(capture)
    if holders() != before:
        batch.reads.add(STREAMS)


class Settings:
    """Process-wide settings that the script may change too, so that the order of the changes matters."""

    # The modules that hold such settings. Each one's settings are noted just after it has loaded.
    OWNERS = ("torch", "numpy.random", "logging", "multiprocessing")

    def __init__(self, shelf: Shelf) -> None:
        self._noted: dict[str, tuple[Any, dict[str, object]]] = {}
        self.note("sys", sys)
        for name in self.OWNERS:
            package = shelf.packages.get(name.partition(".")[0])
            module = sys.modules.get(name) or (package and package.modules.get(name))
            if module:
                self.note(name, module)

    def note(self, name: str, module: Any) -> None:
        self._noted[name] = (module, self._read(name, module))

    def changed(self) -> str | None:
        for name, (module, before) in self._noted.items():
            for what, value in self._read(name, module).items():
                if value != before[what]:
                    return f"it {what} when it is imported"
        return None

    @staticmethod
    def _read(name: str, module: Any) -> dict[str, object]:
        if name == "torch":
            core = module._C
            getters = (
                "float32_matmul_precision",
                "cudnn_benchmark",
                "cudnn_deterministic",
                "deterministic_algorithms",
            )
            flags = [_call(core, f"_get_{getter}") for getter in getters]
            return {
                "uses torch's random generator": module.default_generator.get_state().tolist(),
                "changes torch's settings": [
                    *flags,
                    core.get_default_dtype(),
                    core.is_grad_enabled(),
                ],
            }
        if name == "numpy.random":
            _, key, *position = module.get_state()
            return {"uses NumPy's random generator": (key.tobytes(), position)}
        if name == "logging":
            return {"configures the root logger": (list(module.root.handlers), module.root.level)}
        if name == "multiprocessing":
            return {"fixes the start method": module.get_start_method(allow_none=True)}
        return {
            "changes the working directory": os.getcwd(),
            "replaces a standard stream": (sys.stdout, sys.stderr),
            "handles signals": [signal.getsignal(number) for number in range(1, 32)],
        }


def _call(owner: object, name: str) -> object:
    """Call one of torch's getters, or return None. Which ones work depends on its version and earlier settings."""
    try:
        return getattr(owner, name)()
    except (AttributeError, RuntimeError):
        return None
