"""The sources from which registered objects get their large tensors back."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from remuster._snapshots import contents
from remuster._snapshots.reading import Snapshot
from remuster._training import parts
from remuster._training.checkpoint import layouts


class Source:
    """It is kept until the script is back in its loop, since objects may be registered on the way there."""

    def __init__(self, origin: str, name: str) -> None:
        # The incident's `restored_from`, and the words for the same in messages.
        self.origin, self.name = origin, name

    def prepare(self, names: list[str], registered: dict[str, parts.Part]) -> None:
        """Called with the objects that are about to be filled. This may be a collective."""

    def fill(self, name: str, part: parts.Part, entry: Any) -> bool:
        """Restore an object, unless one of that name has been restored before. Returns whether it did."""
        return False

    def is_drained(self) -> bool:
        """Whether every object that the source has has been restored."""
        return True

    def close(self) -> None:
        """The script is back in its loop."""


class StateDicts(Source):
    """State dicts that a peer has sent, or that have been read from a checkpoint."""

    def __init__(self, origin: str, name: str, waiting: dict[str, Any]) -> None:
        super().__init__(origin, name)
        self._waiting = waiting

    def fill(self, name: str, part: parts.Part, entry: Any) -> bool:
        if name not in self._waiting:
            return False
        part.load_state_dict(self._waiting.pop(name))
        return True

    def is_drained(self) -> bool:
        return not self._waiting


class Shards(Source):
    """A sharded checkpoint, from which each rank loads the shards that it has now."""

    def __init__(self, path: Path) -> None:
        super().__init__("checkpoint", str(path))
        self._path = path

    def prepare(self, names: list[str], registered: dict[str, parts.Part]) -> None:
        layouts.load_sharded(self._path, names, registered)


class Memory(Source):
    """A snapshot, from this node or from its replica."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot.origin, "a snapshot")
        self._snapshot = snapshot
        self._waiting = set(snapshot.names())

    def fill(self, name: str, part: parts.Part, entry: Any) -> bool:
        if name not in self._waiting:
            return False
        self._waiting.remove(name)
        contents.fill(self._snapshot, name, part, entry)
        return True

    def is_drained(self) -> bool:
        return not self._waiting

    def close(self) -> None:
        self._snapshot.release()
