"""A rank's record, and the keepers that hold it outside the rank's process.

Each agent runs a keeper. In a job with several nodes, ranks use the keeper of the next node.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

from remuster._training import packing
from remuster._training.store import Client

# A keeper holds two boundaries, since ranks can be one apart, and one record from within the next step.
SLOTS = ("0", "1", "within")
# A keeper that takes this long is on a node that is about to be given up.
KEEPER_TIMEOUT_S = 5
_HEAD = struct.Struct("<QI?")


class Record(NamedTuple):
    step: int
    world_size: int
    # True if the record was taken after the forward pass of `step`, rather than at the boundary before it.
    within: bool
    body: bytes

    @classmethod
    def pack(cls, step: int, world_size: int, within: bool, body: dict[str, Any]) -> Record:
        return cls(step, world_size, within, packing.dumps(body, _always)[0])

    def open(self) -> dict[str, Any]:
        body: dict[str, Any] = packing.loads(self.body)
        return body

    def encode(self) -> bytes:
        return _HEAD.pack(self.step, self.world_size, self.within) + self.body

    @classmethod
    def decode(cls, data: bytes) -> Record:
        step, world_size, within = _HEAD.unpack_from(data)
        return cls(step, world_size, within, data[_HEAD.size :])


def _always(_tensor: object) -> bool:
    return True


def signing_key_of(key: str, generation: int) -> bytes:
    """Derive a key for each generation, so that a record of a step that was later undone is not accepted."""
    return f"{key}/{generation}".encode()


class Keeper:
    """A client of a keeper. Its errors never stop training; a recovery reports any record that it lacks."""

    def __init__(self, endpoint: dict[str, Any], signing_key: bytes, local: bool = False) -> None:
        """A `local` keeper is on this machine and is lost with it anyway, so writes to it may be delayed."""
        self._local = local
        self._client: Client | None = None
        with contextlib.suppress(OSError):
            self._client = Client((endpoint["host"], endpoint["port"]), signing_key)
            self._client.set_timeout(KEEPER_TIMEOUT_S)

    def put(self, rank: int, slot: str, record: Record, wait: bool = False) -> None:
        if self._client is not None:
            try:
                self._client.set(f"{rank}/{slot}", record.encode(), lazily=self._local)
            except OSError:
                self.close()
        if wait:
            self.flush()

    def flush(self) -> None:
        if self._client is not None:
            try:
                self._client.flush()
            except OSError:
                self.close()

    def fetch(self, rank: int) -> list[Record]:
        if self._client is not None:
            try:
                found = (self._client.peek(f"{rank}/{slot}") for slot in SLOTS)
                return [Record.decode(data) for data in found if data is not None]
            except OSError:
                self.close()
        return []

    def abort(self) -> None:
        client = self._client
        if client is not None:
            client.abort()

    def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            client.close()


def collect(
    sources: Iterable[dict[str, Any]], key: str, only: int | None = None
) -> dict[int, list[Record]]:
    """Ask each keeper for the records of the ranks that are listed with it, or of `only` one."""
    found: dict[int, list[Record]] = {}
    for source in sources:
        listed = range(source["ranks"]["start"], source["ranks"]["end"])
        ranks = [rank for rank in listed if only in (None, rank)]
        if ranks:
            with contextlib.closing(
                Keeper(source["keeper"], signing_key_of(key, source["epoch"]))
            ) as keeper:
                for rank in ranks:
                    found.setdefault(rank, []).extend(keeper.fetch(rank))
    return found


def boundaries(records: Iterable[Record]) -> set[int]:
    return {record.step for record in records if not record.within}


def trails(records: Iterable[Record]) -> dict[int, int]:
    return {record.step: record.open()["trail"] for record in records if not record.within}


def nearest(records: Iterable[Record], step: int) -> Record | None:
    """The record of the boundary before `step`, or else the last one before that."""
    earlier = [record for record in records if (record.step, record.within) <= (step, False)]
    # Of two records for the same point, the later in the list is the newer.
    return max(reversed(earlier), key=lambda record: (record.step, record.within), default=None)


def shortfall(rank: int, record: Record | None, step: int) -> str | None:
    """How resuming `rank` at `step` from `record` may differ from a run with no fault."""
    what = f"the random generators and buffers of rank {rank}"
    if record is None:
        return f"{what} were lost; it got new seeds, and a peer's values for all else"
    if record.within:
        return (
            f"{what} are as after its forward pass in step {record.step}, and its other objects "
            "are a peer's; that is exact unless it changed the former later in that step, or "
            "differed in the latter"
        )
    if record.step == step:
        return None
    return f"{what} are those of step {record.step}, not {step}, and its other objects a peer's"
