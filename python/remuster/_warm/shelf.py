"""Preloaded libraries, kept out of `sys.modules` until the script imports them.

That moment is when a cold start would run the library, so it is when a rank can check that the
library was preloaded under the same conditions.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from remuster._imports import CPUS, changes, conditions

# Native code reads these when it first uses a device or a peer, not when it is loaded.
READ_LATE = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NCCL_", "GLOO_", "MASTER_ADDR")
# Searching more native code than this for a name would take longer than a warm restart.
SEARCHED_BYTES_MAX = 256 << 20
# The C library reads these on behalf of any native code.
READ_BY_LIBC = ("LANG", "LC_", "LD_", "TZ", "MALLOC_", "GLIBC_")


@dataclass(eq=False)
class Batch:
    """What one import did in the fork server."""

    module: str
    conditions: dict[str, str]
    reads: set[str] = field(default_factory=set)
    # The import listed the environment, so it may have read any variable.
    opaque: bool = False
    # The shared libraries that it loaded, if any of them is an installed extension.
    native: list[str] = field(default_factory=list)
    writes: dict[str, str | None] = field(default_factory=dict)
    output: dict[int, bytes] = field(default_factory=dict)
    # The import's warnings and exit handlers, which are held back until the script imports the module.
    deferred: list[Callable[[], object]] = field(default_factory=list)
    # The top-level packages that the import loaded or used.
    packages: set[str] = field(default_factory=set)
    # The modules that it made and that stay in `sys.modules`, such as `__mp_main__`.
    fileless: set[str] = field(default_factory=set)

    def may_have_read(self, key: str) -> bool:
        if key in self.reads or (key == CPUS and self.native):
            return True
        if key.startswith((*READ_LATE, "=")):
            return False
        return self.opaque or (bool(self.native) and _may_name(self.native, key))


def _may_name(files: list[str], variable: str) -> bool:
    """Whether native code, whose reads cannot be watched, holds the variable's name or a prefix to build it."""
    name = os.fsencode(variable)
    prefixes = [name[: index + 1] for index, byte in enumerate(name) if byte == ord("_")]
    texts = [name, *(prefix + end for prefix in prefixes for end in (b"\0", b"%", b"{"))]
    try:
        is_large = sum(map(os.path.getsize, files)) > SEARCHED_BYTES_MAX
        return (
            variable.startswith(READ_BY_LIBC) or is_large or any(has_text(f, texts) for f in files)
        )
    except (OSError, ValueError):
        return True


def has_text(file: str, texts: Iterable[bytes]) -> bool:
    with open(file, "rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as code:
        return any(code.find(text) >= 0 for text in texts)


def reason_for(module: str, refused: dict[str, str]) -> str | None:
    """Why `module`, or a package that holds it, is refused."""
    while module and module not in refused:
        module = module.rpartition(".")[0]
    return refused.get(module)


@dataclass
class Package:
    # The batch that first loaded the package, then those that loaded more of it.
    batches: list[Batch]
    origin: str | None
    modules: dict[str, ModuleType] = field(default_factory=dict)


class Shelf:
    def __init__(self, rank_variables: Iterable[str]) -> None:
        self.rank_variables = frozenset(rank_variables)
        # The fork server's shelf is shared by all ranks. That of a standby is not, once it has imports of its
        # own, and some of the rank's variables are then known.
        self.is_shared = True
        self.unknown_variables = self.rank_variables
        self.packages: dict[str, Package] = {}
        self.batches: dict[str, Batch] = {}
        self.refused: dict[str, str] = {}
        self.taken: set[str] = set()
        self.on_taken: Callable[[], None] = lambda: None
        # In a rank, this is called with a module that cannot be used, the reason, and whether it can be
        # reloaded.
        self.on_stale: Callable[[str, str, bool], None] | None = None
        # In a rank, this is called with each installed module that is imported afresh, and whether the script
        # asked for it. The journal already names the modules in `requested`.
        self.on_afresh: Callable[[str, bool], None] = lambda _module, _is_outermost: None
        self.requested: set[str] = set()
        self._replayed: set[Batch] = set()
        self._order: dict[str, int] = {}
        self._doubted: dict[Batch, str] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.packages and name not in self.taken

    def holds(self, module: str) -> bool:
        package = self.packages.get(module.partition(".")[0])
        return package is not None and module in package.modules

    def lacks(self, module: str, importer: str, refused: dict[str, str]) -> bool:
        """Whether a rank's import is still to be repeated. A held importer has loaded all that it needs."""
        is_loaded = module in self.batches or self.holds(module) or module in sys.modules
        return not (is_loaded or self.holds(importer) or reason_for(module, refused))

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Let imports find what is shelved, for the moment."""
        modules = {n: m for package in self.packages.values() for n, m in package.modules.items()}
        absent = modules.keys() - sys.modules.keys()
        sys.modules.update(modules)
        try:
            yield
        finally:
            for name in absent:
                del sys.modules[name]

    def note_order(self, modules: Iterable[str]) -> None:
        for name in modules:
            self._order.setdefault(name, len(self._order))

    def put(self, batch: Batch, new_modules: Iterable[str]) -> None:
        """Shelve what `batch` has loaded, along with the shelved packages that it used."""
        batch.packages = set(self.taken)
        for name in new_modules:
            top = name.partition(".")[0]
            if top not in self.packages:
                self.packages[top] = Package([batch], _origin(top))
            self.packages[top].modules[name] = sys.modules[name]
            batch.packages.add(top)
        entry = self.packages.get(batch.module.partition(".")[0])
        if entry is not None and batch not in entry.batches:
            entry.batches.append(batch)
        for top in batch.packages:
            modules = self.packages[top].modules
            for name in modules:
                modules[name] = sys.modules.pop(name, modules[name])
        self.batches[batch.module] = batch
        self.taken.clear()

    def conflict(self, batch: Batch, now: dict[str, str]) -> str | None:
        """What differs from when `batch` was loaded, among the things that it may have read."""
        written = {item for other in self.batches.values() for item in other.writes.items()}
        for key, value in sorted(changes(batch.conditions, now).items()):
            if key in self.rank_variables or (key, value) in written:
                continue
            if batch.may_have_read(key):
                return key.lstrip("=")
        return None

    def doubt(self, batch: Batch, key: str) -> None:
        """Note that the script has given `key` another value than `batch` has read."""
        self._doubted[batch] = key
        if batch in self._replayed and self.on_stale is not None:
            self.on_stale(batch.module, _changed(key), False)

    def take(self, name: str) -> ModuleSpec | None:
        """A spec that yields the shelved package, or None if it must be imported afresh."""
        if self.on_stale is not None and (stale := self._staleness(name)) is not None:
            self.on_stale(*stale, self._drop(name))
            return None
        return ModuleSpec(name, _Loader(lambda: self._take_down(name)))  # type: ignore[arg-type]

    def _staleness(self, name: str) -> tuple[str, str] | None:
        """A module that stands in the way of taking the package `name`, and why."""
        first = self.packages[name].batches[0]
        tops = self._with_needs(name) - self.taken
        for top in tops:
            if _origin(top) not in (None, self.packages[top].origin) or top in sys.modules:
                return first.module, f"the script finds another copy of `{top}`"
        conflict = self.conflict(first, conditions())
        if conflict is not None:
            return first.module, _changed(conflict)
        for batch, key in self._doubted.items():
            is_needed = batch.module.partition(".")[0] in tops
            if is_needed and os.environ.get(key) != batch.conditions.get(key):
                return batch.module, _changed(key)
        return None

    def _with_needs(self, name: str) -> set[str]:
        found, queue = set(), [name]
        while queue:
            top = queue.pop()
            if top not in found and top in self.packages:
                found.add(top)
                queue.extend(
                    need for batch in self.packages[top].batches for need in batch.packages
                )
        return found

    def _drop(self, name: str) -> bool:
        """Forget a package and all that need it. Return False if one is in use or has native code, which loads
        once.
        """
        stale = {top for top in self.packages if name in self._with_needs(top)}
        native = any(batch.native for top in stale for batch in self.packages[top].batches)
        if native or stale & self.taken:
            return False
        for top in stale:
            del self.packages[top]
        return True

    def _take_down(self, name: str) -> None:
        del sys.modules[name]
        tops = self._with_needs(name) - self.taken
        self.taken |= tops
        modules = {n: m for top in tops for n, m in self.packages[top].modules.items()}
        # `pickle` names the first module that has an object, and `torch.compile` hashes pickles for its cache.
        made = {n for top in tops for batch in self.packages[top].batches for n in batch.fileless}
        modules |= {n: sys.modules.pop(n) for n in made if n in sys.modules}
        for module_name in sorted(modules, key=self._order.__getitem__):
            sys.modules.setdefault(module_name, modules[module_name])
        # remuster's own modules are never shelved, and those that use torch come after it in a cold start.
        for own in [n for n in sys.modules if n.startswith("remuster.") and "torch" in tops]:
            sys.modules[own] = sys.modules.pop(own)
        if self.on_stale is not None:
            for batch in self.batches.values():
                if batch not in self._replayed and batch.module.partition(".")[0] in self.taken:
                    self._replayed.add(batch)
                    _replay(batch)
        elif name in tops:
            # The library that is being preloaded goes on with the variables that this one has set.
            _replay_writes(self.packages[name].batches[0])
        self.on_taken()


def _origin(package: str) -> str | None:
    """The file that `sys.path` offers. Other finders are not asked, since setuptools' imports as it looks."""
    spec = PathFinder.find_spec(package)
    return spec.origin if spec else None


def _changed(key: str) -> str:
    return f"the script changes {key} before importing it"


def _replay_writes(batch: Batch) -> None:
    for key, value in batch.writes.items():
        if os.environ.get(key) == batch.conditions.get(key):
            set_variable(key, value)


def _replay(batch: Batch) -> None:
    """Do in the rank what the import did to its surroundings."""
    _replay_writes(batch)
    for fd, text in batch.output.items():
        with contextlib.suppress(OSError):
            os.write(fd, text)
    for action in batch.deferred:
        action()


def set_variable(key: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(key, None)
    else:
        os.environ[key] = value


class _Loader:
    """A loader that swaps in a shelved module. The import system returns whatever is left in `sys.modules`."""

    def __init__(self, load: Callable[[], None]) -> None:
        self._load = load

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        self._load()
