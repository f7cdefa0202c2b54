"""The checkpoints that this job has written, with what each lacks for an exact resumption.

Each rank keeps its entries in `_remuster/JOB/rank-N` below the script's output directory, and removes them when
the script has finished. So another job's checkpoint, or another call's, is never taken for this one's.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import zlib
from pathlib import Path
from typing import NamedTuple

# Hugging Face's uploads leave out names that begin with an underscore.
NAME = "_remuster"


class Entry(NamedTuple):
    # The key of the call that wrote the checkpoint.
    call: str
    path: str
    step: int
    world_size: int
    # The rank's record at the first boundary after the checkpoint, or None if it has not come that far.
    record: bytes | None = None
    # When the checkpoint was begun, by the file system's clock.
    began_ns: int = 0


class Index:
    def __init__(self, root: str, job: str, rank: int) -> None:
        self._job = Path(root, NAME, job)
        self._own = self._job / f"rank-{rank}"

    def entries(self) -> list[Entry]:
        """A rank that is new to the job goes by the first rank's."""
        return list(self._read(self._own if self._own.is_dir() else self._job / "rank-0").values())

    def begin(self, entry: Entry) -> Entry:
        """Note a checkpoint that is about to be written, and forget those that have been deleted."""
        same_path = []
        for file, old in self._read(self._own).items():
            if not os.path.exists(old.path) or (old.path == entry.path and old.call != entry.call):
                file.unlink()
            elif old.path == entry.path:
                same_path.append((old.step, file))
        # A file that is replaced at once still has its last contents until then.
        for _, file in sorted(same_path)[:-1]:
            file.unlink()
        return entry._replace(began_ns=self.write(entry).stat().st_mtime_ns)

    def write(self, entry: Entry) -> Path:
        self._own.mkdir(parents=True, exist_ok=True)
        file = (
            self._own / f"{entry.call}-{entry.step}-{zlib.crc32(os.fsencode(entry.path)):08x}.entry"
        )
        draft = self._own / "draft"
        draft.write_bytes(pickle.dumps(tuple(entry)))
        return draft.replace(file)

    def _read(self, directory: Path) -> dict[Path, Entry]:
        found = {}
        for file in directory.glob("*.entry"):
            # A node that loses power may leave an empty file.
            with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
                entry = Entry(*pickle.loads(file.read_bytes()))
                found[file] = entry._replace(began_ns=entry.began_ns or file.stat().st_mtime_ns)
        return found

    def set_aside(self, path: str) -> None:
        """Move a torn checkpoint out of the way of the script's own search."""
        aside = self._own / f"torn-{os.path.basename(path)}"
        shutil.rmtree(aside, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.rename(path, aside)

    def note_return(self, call: str) -> None:
        """Only a script that has saved nothing gets no such note, which would be its only file."""
        if self._own.is_dir():
            (self._own / f"{call}.returned").touch()

    def has_returned(self, call: str) -> bool:
        return any(self._job.glob(f"*/{call}.returned"))

    def remove(self) -> None:
        shutil.rmtree(self._own, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._job.rmdir()
            self._job.parent.rmdir()
