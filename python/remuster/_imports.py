"""Notes which installed libraries a script imports, and under what conditions."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from remuster._warm.shelf import Shelf

# These conditions are stored among the environment variables, under names that no variable can have. Thread
# pools read the CPU affinity, and flag parsers read the script's arguments.
CPUS = "=the CPU affinity"
ARGUMENTS = "=sys.argv"
# Loggers keep the streams that they find, which the script may have replaced.
STREAMS = "=sys.stdout or sys.stderr"
# Libraries give their loggers a handler unless the script has given one to the root.
LOGGING = "=the root logger"
# A library's draw from `random` changes what the script draws only if the script has seeded it.
SEEDED = "=the seed of `random`"
# `multiprocessing` adds this alias of the script, whose place in `sys.modules` shows in pickles.
MAIN_ALIAS = "=__mp_main__"


def conditions() -> dict[str, str]:
    """What a library may take in from its surroundings while it is imported."""
    cpus = sorted(os.sched_getaffinity(0))
    replaced = sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__
    generator = getattr(sys.modules.get("random"), "_inst", None)
    root = getattr(sys.modules.get("logging"), "root", None)
    return {
        **os.environ,
        CPUS: repr(cpus),
        ARGUMENTS: repr(sys.argv[1:]),
        STREAMS: repr(replaced),
        LOGGING: repr(bool(root and root.handlers)),
        MAIN_ALIAS: repr("__mp_main__" in sys.modules),
        SEEDED: repr("gauss_next" in getattr(generator, "__dict__", ())),
    }


def mark_seeded(random: Any, is_seeded: bool) -> None:
    """Set what `conditions` says of the global generator. Seeding it writes this attribute, so no hook is needed."""
    random.Random.gauss_next = None
    if is_seeded:
        random._inst.gauss_next = None
    else:
        vars(random._inst).pop("gauss_next", None)


def changes(before: dict[str, str], after: dict[str, str]) -> dict[str, str | None]:
    """The values in `after` that differ from `before`; None for one that is gone."""
    return {key: after.get(key) for key in {*before, *after} if before.get(key) != after.get(key)}


def is_installed(path: str | None) -> bool:
    """Whether a package manager put this file in place. An editable install is the user's own."""
    return path is not None and ("/site-packages/" in path or "/dist-packages/" in path)


def resolve(
    name: str, path: Sequence[str] | None = None, without: object = None
) -> ModuleSpec | None:
    """The spec that importing `name` would use, ignoring the warm-start finders and the finder `without`."""
    for finder in sys.meta_path:
        skipped = finder is without or getattr(finder, "is_remuster", False)
        if not skipped and hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, path, None)
            if spec is not None:
                return spec
    return None


def after_load(spec: ModuleSpec | None, then: Callable[[ModuleType], None]) -> ModuleSpec | None:
    """Have `then` called with the module of `spec`, once that has run and before anyone uses it."""
    # Only a loader that has a name belongs to a single module, and so is safe to patch.
    if spec is not None and spec.loader is not None and hasattr(spec.loader, "name"):
        loader, load = spec.loader, spec.loader.exec_module

        def load_and_call(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            load(module)
            then(module)

        loader.exec_module = load_and_call  # type: ignore[method-assign]
    return spec


def is_import(depth: int) -> bool:
    """Whether the `find_spec` call `depth` frames up serves an import, not a mere look-up."""
    caller = sys._getframe(depth + 1).f_back
    caller = caller and caller.f_back
    return caller is not None and caller.f_code.co_name == "_find_and_load_unlocked"


class Journal:
    """A file in memory through which all ranks tell the fork server what they import.

    Each line is a Python literal:

    - `("source", key, (rank, local rank, changed conditions))`;
    - `("import", module, (importer, key of its source))`;
    - `("api", module, None)` for remuster's own training API;
    - `("refuse", module, reason)` for what the fork server cannot hold;
    - `("spoiled", module, reason)` for what a standby has tried in vain;
    - `("stale", module, reason)` for what a rank has found to be preloaded wrongly.
    """

    BYTES_MAX = 2 << 20

    def __init__(self, path: str) -> None:
        self.path = path

    @classmethod
    def open(cls, path: str) -> Journal | None:
        return cls(path) if path else None

    def append(self, *entry: object, is_optional: bool = False) -> bool:
        """Add a line if it fits, and return whether it did. Optional lines leave half of the space to others."""
        # The file is reopened each time, because a script may close any descriptor.
        try:
            with open(self.path, "ab", buffering=0) as file:
                fits = file.tell() < self.BYTES_MAX // (2 if is_optional else 1)
                return fits and file.write(ascii(entry).encode() + b"\n") > 0
        except OSError:
            return False  # The next restart is only slower.


def _importer() -> str:
    """The installed module whose top level is running, or an empty string if that is the user's own code."""
    frame = sys._getframe(1).f_back
    while frame is not None:
        name = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "<module>" and name != "__main__":
            if is_installed(frame.f_code.co_filename):
                return str(name)
            if name in sys.modules and frame.f_code.co_filename[:1] != "<":
                break
        frame = frame.f_back
    return ""


class ImportWatch:
    """A finder that serves a rank's preloaded libraries, and journals the ones that it imports afresh.

    One library's imports of another are journalled too. If the first cannot be preloaded, the second still
    can, under the conditions that it really met.
    """

    is_remuster = True

    def __init__(
        self, journal: Journal | None, shelf: Shelf | None, on_import: Callable[[], None]
    ) -> None:
        self._journal = journal
        self._shelf = shelf
        self._on_import = on_import
        if "random" in sys.modules:
            mark_seeded(sys.modules["random"], False)
        # The fork server starts under the rank's conditions, except that `${local_rank}` may change arguments.
        self._at_start = {**conditions(), ARGUMENTS: ""}
        self._installed: set[str] = set()
        self._sources: set[str] = set()
        self._pid = os.getpid()
        if shelf is not None:
            shelf.on_taken = on_import

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        self._on_import()
        if not is_import(0):
            return None
        shelf = self._shelf
        if shelf is not None and name in shelf:
            spec = shelf.take(name)
            if spec is not None:
                return spec
        if self._journal is None or os.getpid() != self._pid:
            return None
        if name == "random":
            return after_load(resolve(name), lambda random: mark_seeded(random, False))
        package, importer = name.partition(".")[0], _importer()
        spec = None
        if package != importer.partition(".")[0]:
            spec = resolve(name, path)
            if spec is not None and is_installed(spec.origin):
                self._installed.add(package)
                if shelf is None or name not in shelf.requested:
                    self._record(self._journal, name, importer)
        if shelf is not None and package in self._installed:
            shelf.on_afresh(name, not importer)
        return spec

    def _record(self, journal: Journal, module: str, importer: str) -> None:
        changed = dict(sorted(changes(self._at_start, conditions()).items()))
        source = (self._at_start.get("RANK"), self._at_start.get("LOCAL_RANK"), changed)
        key = f"{hash(repr(source)):x}"
        if key in self._sources or journal.append("source", key, source):
            self._sources.add(key)
            journal.append("import", module, (importer, key), is_optional=bool(importer))
