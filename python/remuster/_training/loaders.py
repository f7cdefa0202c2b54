"""Puts a `DataLoader` back where it was, and checks that it then gives the batches that it gave before.

Frameworks wrap their loaders, and the wrappers fetch ahead. So this works below them: it follows the plain
loader's own iterator. To restore, the framework is made to take as many batches as it had trained on, and the
iterator answers with a stand-in for all but the last few.
"""

from __future__ import annotations

import contextlib
import itertools
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from remuster import _torch
from remuster._training import generators, packing, progress

# This many batches are fetched again and compared.
RECENT = 4
# Loading an epoch's batches again is given up if it would take longer than this.
REPLAY_MAX_S = 60
DIGEST_BYTES_MAX = 64 << 10
_ITEMS_MAX = 16


@dataclass
class Position:
    # The generators when the iterator was made, and before its first batch.
    at_start: Any
    # Whether the iterator was new, rather than that of workers that persist from the last epoch.
    is_new: bool
    at_first_batch: Any = None
    count: int = 0
    # For the last few batches, the generators before each if this process loads them, and its digest.
    recent: deque[tuple[Any, int]] = field(default_factory=lambda: deque(maxlen=RECENT))


class Loaders:
    def __init__(self, training: Callable[[], Iterable[Any]]) -> None:
        """`training` gives the iterables from which the framework now takes its training batches."""
        self._training = training
        self._positions: dict[int, Position] = {}
        self._persistent: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()
        # The loaders whose persistent workers ran before the restart, and have yet to be started again.
        self._to_restart: list[str] = []
        # By the loader's id, where it is to go when it is next iterated, and how many batches are then taken.
        self._sought: dict[int, tuple[Position, int]] = {}
        self._inexact: list[str] = []
        self._iterate = DataLoader.__iter__

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        DataLoader.__iter__ = lambda loader: self._on_iterate(loader)  # type: ignore[method-assign]
        try:
            yield
        finally:
            DataLoader.__iter__ = self._iterate  # type: ignore[method-assign]

    def capture(self) -> dict[str, Any]:
        positions = [self._positions.get(id(loader)) for loader in self._training()]
        running = [_name(loader) for loader in self._persistent if _torch.live_iterator(loader)]
        return {
            "positions": [position and vars(position) for position in positions],
            "generators": [_capture_own(loader) for loader in self._training()],
            "persistent": running + self._to_restart,
        }

    def restore(
        self, captured: dict[str, Any], taken: int, advance: Callable[[], None] | None
    ) -> list[str]:
        """Put the loaders back, and return what is not exact.

        `advance` is to iterate them anew and take `taken` batches. It is None if they have yet to be iterated.
        """
        loaders, self._inexact, self._to_restart = (
            list(self._training()),
            [],
            list(captured["persistent"]),
        )
        for loader, position in zip(loaders, captured["positions"] if advance else ()):
            if position is not None:
                self._sought[id(loader)] = (Position(**position), taken)
            elif not isinstance(loader, (DataLoader, list, tuple, range)) and not hasattr(
                loader, "state_dict"
            ):
                self._inexact.append(
                    f"a {type(loader).__name__} was read again up to its batch, unchecked"
                )
        if advance is not None:
            advance()
        self._sought.clear()
        for loader, own in zip(loaders, captured["generators"]):
            _restore_own(loader, own)
        return self._inexact

    def _on_iterate(self, loader: DataLoader[Any]) -> Any:
        if loader.persistent_workers:
            self._persistent.add(loader)
            if _name(loader) in self._to_restart:
                self._to_restart.remove(_name(loader))
                self._start_workers(loader)
        if not any(loader is own for own in self._training()):
            return self._iterate(loader)
        if id(loader) in self._sought:
            position, taken = self._sought.pop(id(loader))
            iterator = self._seek(loader, position, taken)
        else:
            position = Position(_capture(loader), not _torch.live_iterator(loader))
            iterator = _Followed(self._iterate(loader), loader, position)
        self._positions[id(loader)] = position
        return iterator

    def _start_workers(self, loader: DataLoader[Any]) -> None:
        """Starting workers draws their seed, which the run with no fault did not do at this point."""
        if not _torch.live_iterator(loader):
            before = _capture(loader)
            self._iterate(loader)
            _restore(loader, before)

    def _seek(self, loader: DataLoader[Any], position: Position, taken: int) -> Any:
        # A wrapper may have fetched ahead, and then needs those batches again.
        held = min(max(RECENT, position.count - taken + 1), position.count)
        is_indexed = not isinstance(loader.dataset, IterableDataset)
        skipped = max(position.count - held - 1, 0) if is_indexed else 0
        iterator, batches = self._replay(loader, position, skipped, held)
        if skipped and not _matches(batches, position):
            # Workers that draw random numbers must load every batch to be where they were.
            try:
                iterator, batches = self._replay(loader, position, 0, held, time.monotonic())
            except TimeoutError:
                iterator, batches = self._replay(loader, position, skipped, held)
        if not _matches(batches, position):
            self._inexact.append(
                "the data loader is back at its batch, but gives other values; its dataset or its workers "
                "have random state that cannot be put back"
            )
        stand_ins = itertools.repeat(
            batches[0] if batches else None, max(position.count, taken) - len(batches)
        )
        return _Followed(iterator, loader, position, itertools.chain(stand_ins, batches))

    def _replay(
        self,
        loader: DataLoader[Any],
        position: Position,
        skipped: int,
        held: int,
        began: float | None = None,
    ) -> tuple[Any, list[Any]]:
        """Skip some batches and load the rest. Returns the iterator and the last `held` batches."""
        # Persistent workers keep the sampler that they were started with.
        _torch.drop_iterator(loader)
        with _skipping(loader) as sampler:
            if not position.is_new:
                self._start_workers(loader)
            _restore(loader, position.at_start)
            sampler.count = skipped
            iterator = self._iterate(loader)
        batches: deque[Any] = deque(maxlen=held)
        before = dict(
            zip(range(position.count - len(position.recent), position.count), position.recent)
        )
        for index in range(skipped, position.count):
            # A sampler shuffles when its first index is asked for.
            state = position.at_first_batch if index == skipped else before.get(index, (None,))[0]
            if state is not None:
                _restore(loader, state)
            batches.extend(itertools.islice(iterator, 1))
            progress.beat()
            spent = 0 if began is None else time.monotonic() - began
            if spent > REPLAY_MAX_S / 10 and spent * position.count > REPLAY_MAX_S * (index + 1):
                raise TimeoutError
        return iterator, list(batches)


class _Followed:
    """A loader's iterator, which keeps its position up to date."""

    def __init__(
        self,
        iterator: Any,
        loader: DataLoader[Any],
        position: Position,
        again: Iterator[Any] | None = None,
    ) -> None:
        self._iterator, self._loader, self._position, self._again = (
            iterator,
            loader,
            position,
            again,
        )

    def __iter__(self) -> _Followed:
        return self

    def __len__(self) -> int:
        return len(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __next__(self) -> Any:
        for batch in self._again or ():
            return batch
        position, self._again = self._position, None
        before = None if self._loader.num_workers else _capture(self._loader)
        batch = next(self._iterator)
        position.at_first_batch = position.at_first_batch if position.count else before
        position.count += 1
        position.recent.append((before, digest(batch)))
        return batch


class _Skipping:
    """A sampler that leaves out its first `count` indices, once."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.count = 0

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return self._skip(iter(self._sampler))

    def _skip(self, indices: Iterator[Any]) -> Iterator[Any]:
        count, self.count = self.count, 0
        yield from itertools.islice(indices, count, None)


@contextlib.contextmanager
def _skipping(loader: DataLoader[Any]) -> Iterator[_Skipping]:
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = getattr(loader, name)
    # A loader refuses to have its sampler assigned.
    skipping = vars(loader)[name] = _Skipping(sampler)
    try:
        yield skipping
    finally:
        vars(loader)[name] = sampler


def moved(captured: dict[str, Any], taken: int) -> dict[str, Any]:
    """The loaders as they would be after `taken` batches of the same epoch, with nothing to compare them to."""
    positions = [
        p and vars(replace(Position(**p), count=taken, recent=deque(maxlen=RECENT)))
        for p in captured["positions"]
    ]
    return {**captured, "positions": positions}


def _matches(batches: list[Any], position: Position) -> bool:
    expected = [own for _, own in position.recent]
    return not expected or [digest(batch) for batch in batches[-len(expected) :]] == expected


def digest(value: Any, checksum: int = 0) -> int:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        if value.nbytes > DIGEST_BYTES_MAX:
            value = value.reshape(-1)[:: 16 * value.nbytes // DIGEST_BYTES_MAX | 1]
        return zlib.crc32(packing.to_bytes(value), checksum)
    if isinstance(value, (Mapping, list, tuple)):
        for item in itertools.islice(
            value.values() if isinstance(value, Mapping) else value, _ITEMS_MAX
        ):
            checksum = digest(item, checksum)
    elif isinstance(value, (str, int, float)):
        return zlib.crc32(ascii(value).encode(), checksum)
    elif type(value).__name__ == "ndarray" and not value.dtype.hasobject:
        return zlib.crc32(
            value.reshape(-1)[:: value.nbytes // DIGEST_BYTES_MAX | 1].tobytes(), checksum
        )
    return checksum


def _name(loader: DataLoader[Any]) -> str:
    size = None
    # A stream has no length, and may say so by raising anything.
    with contextlib.suppress(Exception):
        size = len(loader.dataset)  # type: ignore[arg-type]
    return f"{type(loader.dataset).__name__} of {size}"


def _own_generators(loader: Any) -> list[torch.Generator]:
    """The generators of the loader and its samplers."""
    found, owners = [], [loader]
    for _ in range(4):
        found += [getattr(owner, "generator", None) for owner in owners]
        inner = (
            getattr(owner, name, None) for owner in owners for name in ("sampler", "batch_sampler")
        )
        owners = [owner for owner in inner if owner is not None]
    return list({id(own): own for own in found if isinstance(own, torch.Generator)}.values())


def _capture_own(loader: Any) -> list[bytes]:
    return [packing.to_bytes(generator.get_state()) for generator in _own_generators(loader)]


def _restore_own(loader: Any, states: list[bytes]) -> None:
    for generator, state in zip(_own_generators(loader), states):
        generator.set_state(packing.from_bytes(state, "uint8", [len(state)], "cpu"))


def _capture(loader: DataLoader[Any]) -> Any:
    return generators.capture(), _capture_own(loader)


def _restore(loader: DataLoader[Any], state: Any) -> None:
    generators.restore(state[0])
    _restore_own(loader, state[1])
