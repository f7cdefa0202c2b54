"""Imports one library ahead of the script, and checks that a rank can use the result."""

from __future__ import annotations

import contextlib
import os
import random
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from types import ModuleType
from typing import Any

from remuster._imports import (
    CPUS,
    LOGGING,
    MAIN_ALIAS,
    SEEDED,
    after_load,
    changes,
    conditions,
    is_import,
    is_installed,
    resolve,
)
from remuster._warm import gpu, watches
from remuster._warm.shelf import Batch, Shelf, has_text
from remuster._warm.watches import VETTED, Refuse, Settings

STANDARD_LIBRARY = os.path.dirname(os.path.realpath(os.__file__))


def preload(module: str, shelf: Shelf, refuse: Refuse) -> None:
    """Import `module` onto the shelf, or call `refuse`, after which this process must not be used."""
    batch = Batch(module, conditions())
    before = set(sys.modules)
    resources = _Resources()
    generator = random.getstate()
    settings = Settings(shelf)
    identity = watches.Identity(shelf, refuse)
    finder = _Finder(shelf, settings, refuse, identity.check)
    sys.meta_path.insert(0, finder)
    try:
        with watches.everything(batch, shelf, identity, refuse):
            __import__(module)
    except BaseException as error:
        refuse(f"importing it apart from the script raised {type(error).__name__}")
    sys.meta_path.remove(finder)
    identity.check()
    batch.writes = changes(batch.conditions, conditions())
    # `Settings` judges a change to the root logger.
    batch.writes.pop(LOGGING, None)
    batch.writes.pop(MAIN_ALIAS, None)
    has_seeded = batch.writes.pop(SEEDED, None) is not None
    if random.getstate() != generator:
        if shelf.is_shared or has_seeded or batch.conditions[SEEDED] == "True":
            refuse("it uses the global random generator when it is imported")
        batch.reads.add(SEEDED)
    if CPUS in batch.writes:
        refuse("it changes the CPU affinity when it is imported")

    loaded = {
        name: module
        for name, module in sys.modules.items()
        if name not in before and not shelf.holds(name)
    }
    files = {name: file for name, module in loaded.items() if (file := _file(module))}
    extensions = {
        name: file
        for name, file in files.items()
        if file.endswith(tuple(EXTENSION_SUFFIXES)) and is_installed(file)
    }
    batch.native = sorted(_mapped() - resources.mapped) if extensions else []
    reason = (
        _own_file(files)
        or _native_rank(extensions, batch, shelf)
        or resources.leftover(batch, shelf)
        or settings.changed()
    )
    if reason is not None:
        refuse(reason)
    tops = {name.partition(".")[0] for name, file in files.items() if is_installed(file)}
    # A package that was loaded before remuster, by a .pth file, cannot be hidden from the script.
    tops = {top for top in tops | shelf.taken if top not in before and top in sys.modules}
    shelved = [name for name in loaded if name.partition(".")[0] in tops]
    batch.fileless = loaded.keys() - files.keys() - set(shelved)
    shelf.note_order(loaded)
    shelf.put(batch, shelved)


class _Finder:
    is_remuster = True

    def __init__(
        self, shelf: Shelf, settings: Settings, refuse: Refuse, check: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._shelf = shelf
        self._refuse = refuse
        self._check = check

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        self._check()
        if name in self._shelf.refused and is_import(0):
            self._refuse(_through(name, self._shelf.refused[name]))
        if name in self._shelf and is_import(0):
            return self._shelf.take(name)
        if name not in Settings.OWNERS or not is_import(0):
            return None
        return after_load(resolve(name, path), lambda module: self._settings.note(name, module))


def _through(module: str, reason: str) -> str:
    """The reason to refuse an importer of `module`. It names the first cause, however long the chain."""
    return f"`{module}`{reason[2:]}" if reason.startswith("it ") else reason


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


def _native_rank(extensions: dict[str, str], batch: Batch, shelf: Shelf) -> str | None:
    """Say why an extension may depend on what is not known. Its reads cannot be watched, so a rank variable's
    name is enough.
    """
    texts = {"RANK": b"\0RANK\0", "LOCAL_RANK": b"LOCAL_RANK\0", "MASTER_PORT": b"MASTER_PORT\0"}
    for name, file in extensions.items():
        if name.partition(".")[0] not in VETTED:
            named = {variable for variable, text in texts.items() if has_text(file, [text])}
            if named & shelf.unknown_variables:
                return f"the native code of `{name}` may read its rank when it is loaded"
            if named:
                batch.reads |= shelf.rank_variables - shelf.unknown_variables
    return None


def _mapped() -> set[str]:
    """The files whose code this process has loaded."""
    with open("/proc/self/maps", "rb") as maps:
        lines = [line for line in maps if b" r-xp " in line and b" /" in line]
    return {os.fsdecode(line[line.index(b" /") + 1 : -1]) for line in lines}


def _descriptors() -> set[tuple[str, str]]:
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add((fd, os.readlink(f"/proc/self/fd/{fd}")))
    return found


class _Resources:
    """What the process had loaded, open and running before an import."""

    def __init__(self) -> None:
        self.mapped = _mapped()
        self._descriptors = _descriptors()
        self._threads = _threads()
        self._python_threads = threading.active_count()
        self._had_driver = gpu.contexts() is not None

    def leftover(self, batch: Batch, shelf: Shelf) -> str | None:
        """Name what the import has left that a fork would break or share, or that would disturb the live rank."""
        opened = {target for _, target in _descriptors() - self._descriptors}
        opened -= {"/dev/urandom", "/dev/null"}
        contexts = gpu.contexts()
        is_foreign = any(target.startswith(gpu.OTHER_DEVICES) for target in opened) or (
            contexts is None and gpu.is_used_by_torch()
        )
        uses_driver = (contexts is not None and not self._had_driver) or any(
            target.startswith(gpu.NVIDIA_DEVICES) for target in opened
        )
        if is_foreign or (uses_driver and shelf.is_shared):
            return "it initialises the GPU when it is imported"
        if contexts:
            return "it takes GPU memory when it is imported"
        if uses_driver or contexts is not None:
            batch.reads.update(gpu.READ_BY_DRIVER)
        if uses_driver:
            opened = {target for target in opened if not target.startswith(gpu.DRIVER_FILES)}
        if opened:
            return f"it keeps {min(opened)} open"
        if threading.active_count() > self._python_threads or not (uses_driver or self._is_alone()):
            return "it starts a thread when it is imported"
        return None

    def _is_alone(self) -> bool:
        if _threads() - self._threads:
            # BLAS stops its threads for a fork, and starts them again when it needs them.
            child = os.fork()
            if child == 0:
                os._exit(0)
            os.waitpid(child, 0)
        return not _threads() - self._threads


def _threads() -> set[str]:
    found = set()
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/stat") as file:
            name, _, rest = file.read().rpartition(")")
            exiting = int(rest.split()[6]) & 0x4
            # jemalloc does without its background thread after a fork.
            if not exiting and "jemalloc" not in name:
                found.add(thread)
    return found
