"""`remuster.Sampler`, a data sampler whose position survives a recovery."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, get_worker_info

from remuster._training import generators, session
from remuster._training.errors import final
from remuster._training.lookahead import Ahead
from remuster._training.state import require_count


class Sampler:
    """Deals out a dataset's indices, so that none is dropped or repeated whatever the job's size.

    All ranks share one endless sequence, in which each pass over the data follows the last with no
    gap. Each batch takes the next stretch of it, so a position in it is all there is to restore.
    Register the sampler with the `State`, and take as many batches on every rank. To fetch ahead,
    take the first batches before the loop, within the training function.

    Args:
        data: The dataset, or its length.
        batch_size: The samples in each rank's batch.
        global_batch_size: Instead, the samples in all ranks' batches together, which then does not
            change with the job's size. Where it does not divide evenly, the first ranks get one more.
    """

    restorable_twice = True

    def __init__(
        self,
        data: Sized | int,
        batch_size: int | None = None,
        *,
        global_batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        if (batch_size is None) == (global_batch_size is None):
            raise ValueError("give remuster.Sampler either a batch_size or a global_batch_size")
        self._data = data
        self._length = data if isinstance(data, int) else len(data)
        require_count("the length of the data", self._length)
        require_count("the batch size", global_batch_size if batch_size is None else batch_size)
        self._batch_size = batch_size
        self._global_batch_size = global_batch_size
        self._shuffle = shuffle
        self._seed = seed
        self._orders: dict[int, torch.Tensor] = {}
        self._first_used_at: int | None = None
        # A batch was taken at a point where no recovery can replay it.
        self._is_used_too_early = False
        self._is_restored = False
        # The batches that the script had fetched ahead when the loaded state was saved.
        self._ahead: Ahead = ()
        self.position = 0

    @property
    def epoch(self) -> int:
        """The number of whole passes over the data so far."""
        return self.position // self._length

    def take(self) -> list[int]:
        """The indices of this rank's next batch."""
        self._begin_take()
        indices, self.position = self._batch(self.position)
        return indices

    def _begin_take(self) -> None:
        loop = session.current_loop()
        trace = loop.lookahead.trace(self) if loop else None
        if loop is not None and loop.in_step and self._first_used_at is None:
            self._first_used_at = loop.holdings.step
        if loop is None or trace is None:
            # Between two calls of the training function, a script may evaluate.
            self._is_used_too_early |= self._first_used_at is None and not self._is_restored
            if loop is not None and loop.in_step and self._first_used_at != loop.holdings.step:
                loop.pitfalls.note_loose_sampler()
        elif loop.in_step and self._is_used_too_early:
            raise final(
                "a batch was taken from a remuster.Sampler outside the training function or before "
                "the sampler was registered, so a recovery would not give it again; register the "
                "sampler first, and take that batch within the function, before the loop"
            )
        else:
            loop.lookahead.take(trace, self._ahead, self._share()[2], loop.in_step)

    def loader(self, dataset: Any = None, **options: Any) -> Iterator[Any]:
        """This rank's batches without end, from a `DataLoader` with these options.

        Batches that only the workers have fetched do not count as taken. A worker's random
        generators are seeded for each batch, so augmentations are repeated exactly too.
        """
        dataset = self._data if dataset is None else dataset
        if isinstance(dataset, int):
            raise ValueError("this sampler was given only a length, so give loader() the dataset")
        return self._load(_Seeded(dataset, self._seed), options)

    def _load(self, dataset: _Seeded, options: dict[str, Any]) -> Iterator[Any]:
        batches: Iterator[Any] = iter(())
        expected = None
        while True:
            self._begin_take()
            share = self._share()
            if (self.position, share) != expected:
                # The old workers end before new ones start.
                del batches
                # By itself the loader would draw its seed from the generator that dropout uses.
                generator = torch.Generator().manual_seed(self._seed)
                requests = self._requests(self.position)
                batches = iter(
                    DataLoader(dataset, batch_sampler=requests, generator=generator, **options)
                )
            batch = next(batches)
            self.position += share[2]
            expected = self.position, share
            yield batch

    def _requests(self, position: int) -> Iterator[Any]:
        while True:
            start = position + self._share()[0]
            indices, position = self._batch(position)
            yield start, indices

    def _share(self) -> tuple[int, int, int]:
        """Where this rank's part of a global batch begins and ends, and the length of the whole."""
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        whole = self._global_batch_size or (self._batch_size or 1) * size
        if whole < size:
            raise ValueError(f"a global_batch_size of {whole} is too small for {size} ranks")
        each, extra = divmod(whole, size)
        start = rank * each + min(rank, extra)
        return start, start + each + (rank < extra), whole

    def _batch(self, position: int) -> tuple[list[int], int]:
        start, end, whole = self._share()
        indices: list[int] = []
        while len(indices) < end - start:
            epoch, offset = divmod(position + start + len(indices), self._length)
            stop = min(offset + end - start - len(indices), self._length)
            indices += (
                self._order(epoch)[offset:stop].tolist() if self._shuffle else range(offset, stop)
            )
        return indices, position + whole

    def _order(self, epoch: int) -> torch.Tensor:
        if epoch not in self._orders:
            generator = torch.Generator().manual_seed((self._seed * 1_000_003 + epoch) % 2**63)
            self._orders = {epoch: torch.randperm(self._length, generator=generator, device="cpu")}
        return self._orders[epoch]

    def state_dict(self) -> dict[str, Any]:
        loop = session.current_loop()
        ahead = loop.lookahead.ahead(self) if loop else None
        ahead = self._ahead if ahead is None else ahead
        return {
            "position": self.position,
            **self._sequence(),
            **({"ahead": ahead} if ahead else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in self._sequence().items():
            if state[name] != value:
                raise ValueError(f"its {name} was {state[name]}, and is now {value}")
        self.position, self._ahead = state["position"], state.get("ahead", ())
        self._is_restored = True

    def _sequence(self) -> dict[str, Any]:
        return {"length": self._length, "seed": self._seed, "shuffle": self._shuffle}

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "a DataLoader fetches ahead, and a recovery would skip what it had fetched; "
            "use sampler.loader(num_workers=...) or sampler.take()"
        )


class _Seeded(Dataset[Any]):
    def __init__(self, dataset: Any, seed: int) -> None:
        self.dataset = dataset
        self._seed = seed

    def __getitems__(self, request: tuple[int, list[int]]) -> Any:
        position, indices = request
        # The main process's generators are part of the rank's record.
        if get_worker_info() is not None:
            generators.seed(self._seed, position)
        fetch = getattr(self.dataset, "__getitems__", None)
        return fetch(indices) if fetch else [self.dataset[index] for index in indices]
