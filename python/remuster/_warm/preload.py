"""Imports one library in the fork server, and checks that ranks can share the result."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from remuster._imports import (
    CPUS,
    after_load,
    changes,
    conditions,
    is_import,
    is_installed,
    resolve,
)
from remuster._warm import watches
from remuster._warm.shelf import Batch, Shelf
from remuster._warm.watches import VETTED, Refuse, Settings

STANDARD_LIBRARY = os.path.dirname(os.path.realpath(os.__file__))


def preload(module: str, shelf: Shelf, give_up: Refuse, seen: Callable[[str], None]) -> None:
    """Import `module` onto the shelf, or call `give_up`, after which this process must not be used.

    `seen` is called with each other library that `module` has finished importing.
    """

    def refuse(reason: str) -> NoReturn:
        finder.report()
        give_up(reason)

    batch = Batch(module, conditions())
    before = set(sys.modules)
    descriptors = _descriptors()
    settings = Settings(shelf)
    finder = _Finder(shelf, settings, refuse, seen)
    sys.meta_path.insert(0, finder)
    try:
        with watches.everything(batch, shelf, refuse):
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
        _own_file(files) or _native_rank(extensions) or _leftover(descriptors) or settings.changed()
    )
    if reason is not None:
        refuse(reason)
    tops = {name.partition(".")[0] for name, file in files.items() if is_installed(file)}
    # A package that was loaded before remuster, by a .pth file, cannot be hidden from the script.
    tops = {top for top in tops | shelf.taken if top not in before and top in sys.modules}
    shelf.put(batch, [name for name in loaded if name.partition(".")[0] in tops])


class _Finder:
    is_remuster = True

    def __init__(
        self, shelf: Shelf, settings: Settings, refuse: Refuse, seen: Callable[[str], None]
    ) -> None:
        self._settings = settings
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
        if name not in Settings.OWNERS or not is_import(0):
            return None
        return after_load(resolve(name, path), lambda module: self._settings.note(name, module))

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


def _own_file(files: dict[str, str]) -> str | None:
    for file in files.values():
        if not is_installed(file) and not os.path.realpath(file).startswith(STANDARD_LIBRARY + "/"):
            return f"it imports {file}, which is read afresh at each start"
    return None


def _native_rank(extensions: dict[str, str]) -> str | None:
    """Say why an extension may depend on its rank. Its reads cannot be watched, so a rank variable's name is
    enough.
    """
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
