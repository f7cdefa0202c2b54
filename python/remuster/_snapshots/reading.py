"""Opens a snapshot that the agent holds."""

from __future__ import annotations

import mmap
import pickle
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from remuster._snapshots.agent import Agent
from remuster._snapshots.layout import FOOTER, Place, mesh_key, view
from remuster._training import packing


class Unavailable(Exception):
    """The agent could not get the snapshot."""


class Snapshot:
    def __init__(self, agent: Agent, rank: int, borrow: dict[str, Any] | None = None) -> None:
        """Open the one that a restarted rank is to restore, which has been verified, or else `borrow` one."""
        self._is_borrowed = borrow is not None
        answer = agent.ask("restore") if borrow is None else agent.ask("borrow", **borrow)
        if "error" in answer:
            agent.close()
            raise Unavailable(answer["error"])
        self._agent = agent
        part = answer["part"]
        # Either "memory" or "replica".
        self.origin: str = answer["origin"]
        self.step: int = part["id"]["step"]
        self.world_size: int = part["world_size"]
        ranks = range(part["ranks"]["start"], part["ranks"]["end"])
        # After the job has grown or its nodes have changed, a rank may have to do with a peer's piece.
        self.is_own = rank in ranks
        self._index = (rank - ranks.start) % len(ranks)
        self._maps = [_map(path, length, borrow is None) for path, length in answer["pieces"]]
        own = self._maps[self._index]
        (length,) = FOOTER.unpack(own[-FOOTER.size :])
        self.header, self._sections, places = pickle.loads(
            own[-FOOTER.size - length : -FOOTER.size]
        )
        self._places = [Place(*place) for place in pickle.loads(places)]
        with warnings.catch_warnings():
            # torch warns that the memory is read-only, as it is meant to be.
            warnings.simplefilter("ignore")
            self._memories = [torch.frombuffer(piece, dtype=torch.uint8) for piece in self._maps]

    def names(self) -> list[str]:
        return list(self._sections)

    def views(self, name: str) -> Any:
        """A section with read-only views in place of its tensors, or of their shards."""
        return self._load(name, self._view)

    def tensor(self, index: int) -> torch.Tensor:
        """A read-only view of the capture's tensor with this index."""
        return self._view(self._places[index])

    def load(self, name: str, neighbours: Iterable[Any] = ()) -> Any:
        """A section with tensors of its own. Sharded ones use the meshes of the tensors in `neighbours`."""
        found = {id(t.device_mesh): t.device_mesh for t in neighbours if hasattr(t, "device_mesh")}
        meshes = {mesh_key(mesh): mesh for mesh in found.values()}

        def build(place: Place) -> torch.Tensor:
            tensor = packing.allocate(*place.description).copy_(self._view(place))
            if place.distribution is None:
                return tensor
            from torch.distributed.tensor import DTensor

            mesh, placements, shape, strides = place.distribution
            return DTensor.from_local(
                tensor, meshes[mesh], placements, shape=torch.Size(shape), stride=strides
            )

        return self._load(name, build)

    def _load(self, name: str, build: Callable[[Place], torch.Tensor]) -> Any:
        skeleton, first = self._sections[name]
        return packing.loads(skeleton, _Lazy(lambda index: build(self._places[first + index])))

    def _view(self, place: Place) -> torch.Tensor:
        return view(self._memories[self._index if place.writer is None else place.writer], place)

    def release(self) -> None:
        """Let the agent overwrite the snapshot in time. No view of it may be used after this."""
        if self._maps:
            self._maps, self._memories = [], []
            if not self._is_borrowed:
                self._agent.ask("loaded")
            self._agent.close()


class _Lazy:
    def __init__(self, build: Callable[[int], torch.Tensor]) -> None:
        self._build = build

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._build(index)


def _map(path: str, length: int, is_eager: bool) -> mmap.mmap:
    with open(path, "rb") as file:
        flags = mmap.MAP_SHARED | (getattr(mmap, "MAP_POPULATE", 0) if is_eager else 0)
        return mmap.mmap(file.fileno(), length, flags, mmap.PROT_READ)
