"""Imports one library in the fork server, and checks that ranks can share the result."""

from __future__ import annotations

import contextlib
import mmap
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from types import FrameType, ModuleType
from typing import Any, NoReturn

from remuster._imports import ARGUMENTS, CPUS, changes, conditions, is_import, is_installed
from remuster._warm.shelf import Batch, Shelf

# What these draw from the pid or from entropy as they load is unused, or is reset in each rank.
VETTED = frozenset({"torch", "torchgen", "numpy", "sympy", "mpmath", "triton", "networkx"})
STANDARD_LIBRARY = os.path.dirname(os.path.realpath(os.__file__))
OUTPUT_BYTES_MAX = 1 << 16

Refuse = Callable[[str], NoReturn]


def preload(module: str, shelf: Shelf, give_up: Refuse, seen: Callable[[str], None]) -> None:
    """Import `module` onto the shelf, or call `give_up`, which leaves this process unfit.

    `seen` is told each other library that `module` has finished importing.
    """

    def refuse(reason: str) -> NoReturn:
        finder.report()
        give_up(reason)

    batch = Batch(module, conditions())
    before = set(sys.modules)
    descriptors = _descriptors()
    shared = _shared_state()
    finder = _Finder(shelf, refuse, seen)
    sys.meta_path.insert(0, finder)
    try:
        with (
            _captured(batch),
            _environment_watched(batch, shelf, refuse),
            _identity_watched(refuse),
        ):
            __import__(module)
    except BaseException as error:
        refuse(f"importing it apart from the script raised {type(error).__name__}")
    sys.meta_path.remove(finder)
    finder.report()
    batch.writes = changes(batch.conditions, conditions())
    if CPUS in batch.writes:
        refuse("it changes the CPU affinity when it is imported")

    loaded = {
        name: sys.modules[name] for name in sys.modules.keys() - before if not shelf.holds(name)
    }
    files = {name: file for name, module in loaded.items() if (file := _file(module))}
    extensions = {
        name: file
        for name, file in files.items()
        if file.endswith(tuple(EXTENSION_SUFFIXES)) and is_installed(file)
    }
    batch.native = bool(extensions)
    batch.opaque |= batch.native
    reason = (
        _own_file(files) or _native_rank(extensions) or _leftover(descriptors) or _changed(shared)
    )
    if reason is not None:
        refuse(reason)
    tops = {name.partition(".")[0] for name, file in files.items() if is_installed(file)}
    # A package that was loaded before remuster, by a .pth file, cannot be hidden from the script.
    tops = {top for top in tops | shelf.taken if top not in before and top in sys.modules}
    shelf.put(batch, [name for name in loaded if name.partition(".")[0] in tops])


class _Finder:
    is_remuster = True

    def __init__(self, shelf: Shelf, refuse: Refuse, seen: Callable[[str], None]) -> None:
        self._shelf = shelf
        self._refuse = refuse
        self._seen = seen
        self._loading: list[str] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        self.report()
        if name in self._shelf.refused and is_import(0):
            self._refuse(f"it imports `{name}`")
        if name in self._shelf and is_import(0):
            return self._shelf.take(name)
        if "." not in name or name == "torch._dynamo":
            self._loading.append(name)
        return None

    def report(self) -> None:
        for name in reversed(self._loading.copy()):
            module = sys.modules.get(name)
            if not getattr(_attribute(module, "__spec__"), "_initializing", False):
                self._loading.remove(name)
                if is_installed(_file(module)):
                    self._seen(name)


def _attribute(module: object, name: str) -> Any:
    """Read a module's own attribute without waking a lazy one."""
    try:
        return object.__getattribute__(module, "__dict__").get(name)
    except AttributeError:
        return None


def _file(module: object) -> str | None:
    spec = _attribute(module, "__spec__")
    return spec.origin if isinstance(spec, ModuleSpec) and spec.has_location else None


@contextlib.contextmanager
def _patched(owner: object, name: str, before: Callable[..., None]) -> Iterator[None]:
    """Call `before` ahead of each call. A library may keep the wrapper, which then does nothing."""
    original = getattr(owner, name)
    active = True

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if active:
            before(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        active = False
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)


@contextlib.contextmanager
def _environment_watched(batch: Batch, shelf: Shelf, refuse: Refuse) -> Iterator[None]:
    def on_read(_environ: object, key: Any) -> None:
        name = os.fsdecode(key) if isinstance(key, bytes) else key
        if name in shelf.rank_variables:
            refuse(f"it reads {name} when it is imported")
        batch.reads.add(name)

    def on_list(_environ: object) -> None:
        batch.opaque = True

    class Arguments(list[str]):
        def __getitem__(self, index: Any) -> Any:
            if index != 0:
                batch.reads.add(ARGUMENTS)
            return super().__getitem__(index)

        def __iter__(self) -> Iterator[str]:
            return iter(list(self[:]))

        def __contains__(self, item: object) -> bool:
            return item in self[:]

    environ, arguments = type(os.environ), sys.argv
    sys.argv = Arguments(arguments)
    with _patched(environ, "__getitem__", on_read), _patched(environ, "__iter__", on_list):
        yield
    if list.__ne__(sys.argv, arguments):
        refuse("it changes sys.argv when it is imported")
    sys.argv = arguments


@contextlib.contextmanager
def _identity_watched(refuse: Refuse) -> Iterator[None]:
    """Refuse a library that takes something which each process should have its own of."""

    def takes(what: str) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code.co_name != "<module>":
            # These ask for the pid in order to notice forks, or use it once.
            if frame.f_globals.get("__name__", "").partition(".")[0] in (
                "tempfile",
                "logging",
                "multiprocessing",
                "subprocess",
            ):
                return
            frame = frame.f_back
        if frame is not None and is_installed(frame.f_code.co_filename):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package not in VETTED:
                refuse(f"`{package}` takes {what} when it is imported")

    def on_seed(_generator: object, a: object = None, version: int = 2) -> None:
        if a is None:
            takes("random numbers")

    with contextlib.ExitStack() as stack:
        stack.enter_context(_patched(os, "getpid", lambda: takes("the process id")))
        stack.enter_context(_patched(os, "urandom", lambda _size: takes("random numbers")))
        stack.enter_context(_patched(random, "_urandom", lambda _size: takes("random numbers")))
        stack.enter_context(_patched(random.Random, "seed", on_seed))
        yield


@contextlib.contextmanager
def _captured(batch: Batch) -> Iterator[None]:
    files = {fd: (os.dup(fd), os.memfd_create("output")) for fd in (1, 2)}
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


def _own_file(files: dict[str, str]) -> str | None:
    for file in files.values():
        if not is_installed(file) and not os.path.realpath(file).startswith(STANDARD_LIBRARY + "/"):
            return f"it imports {file}, which is read afresh at each start"
    return None


def _native_rank(extensions: dict[str, str]) -> str | None:
    """Native code reads the environment unseen, so naming a rank variable is suspicion enough."""
    for name, file in extensions.items():
        if name.partition(".")[0] not in VETTED:
            with (
                open(file, "rb") as stream,
                mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as code,
            ):
                if any(
                    code.find(text) >= 0
                    for text in (b"\0RANK\0", b"LOCAL_RANK\0", b"MASTER_PORT\0")
                ):
                    return f"the native code of `{name}` may read its rank when it is loaded"
    return None


def _descriptors() -> set[tuple[str, str]]:
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add((fd, os.readlink(f"/proc/self/fd/{fd}")))
    return found


def _leftover(descriptors: set[tuple[str, str]]) -> str | None:
    """Name what the import has left running or open that a fork would break or share."""
    opened = {target for _, target in _descriptors() - descriptors} - {"/dev/urandom", "/dev/null"}
    cuda = sys.modules.get("torch.cuda")
    devices = ("/dev/nvidia", "/dev/kfd", "/dev/dri")
    if any(target.startswith(devices) for target in opened) or (cuda and cuda.is_initialized()):
        return "it initialises the GPU when it is imported"
    if opened:
        return f"it keeps {min(opened)} open"
    if _has_threads():
        # BLAS stops its threads for a fork, and starts them again when it needs them.
        child = os.fork()
        if child == 0:
            os._exit(0)
        os.waitpid(child, 0)
        if _has_threads():
            return "it starts a thread when it is imported"
    return None


def _has_threads() -> bool:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/stat") as file:
            name, _, rest = file.read().rpartition(")")
            exiting = int(rest.split()[6]) & 0x4
            # jemalloc does without its background thread after a fork.
            if int(thread) != os.getpid() and not exiting and "jemalloc" not in name:
                return True
    return False


def _shared_state() -> dict[str, object]:
    """State that the script may set too, so that it matters which of the two comes first."""
    logging = sys.modules.get("logging")
    return {
        "uses the global random generator": random.getstate(),
        "configures the root logger": list(logging.root.handlers) if logging else [],
        "changes the working directory": os.getcwd(),
    }


def _changed(before: dict[str, object]) -> str | None:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy.random")
    # torch draws 53 bits for a seed of its own, and numpy forgets its entropy when it is given one.
    seeded = (torch and torch.initial_seed() < 1 << 32) or (
        numpy and getattr(numpy.mtrand._rand._bit_generator, "_seed_seq", True) is None
    )
    if seeded:
        return "it seeds a global random generator when it is imported"
    after = _shared_state()
    return next(
        (f"it {what} when it is imported" for what in before if before[what] != after[what]), None
    )
