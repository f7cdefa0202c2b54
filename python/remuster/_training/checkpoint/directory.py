"""The files of checkpoints: written aside, committed by a rename, and verified before use.

    step-000000100/manifest.json   format, step, layout, and each file's size and CRC-32
                   ...             the files of the layout
    nonfinite-000000200/           the same, for the last checkpoint whose weights were not finite
    .writing-GENERATION-TOKEN/     where one generation's checkpoints are put together
    .owner-N                       the job that the directory belongs to

A new generation deletes every other writer's staging directory. A process that was left behind then has
nothing to rename, which fences it without a lock or a race.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from remuster._training.checkpoint.ownership import Claimant, Ownership
from remuster._training.errors import RecoveryError

FORMAT = 1
MANIFEST = "manifest.json"
CHUNK_BYTES = 8 << 20

Files = dict[str, dict[str, int]]


class Manifest(NamedTuple):
    path: Path
    step: int
    world_size: int
    layout: str
    files: Files
    # The id of the job that wrote this after leaving its loop early. That job must not resume from it.
    left_by: str | None = None


class Directory:
    def __init__(self, path: Path, keep: int) -> None:
        self.path = path
        self._keep = keep
        self._staging: Path | None = None
        self._claimant: Claimant | None = None
        self.ownership = Ownership(path, self._describe_newest)

    def claim(self, claimant: Claimant) -> None:
        self._staging, self._claimant = None, claimant
        self.path.mkdir(parents=True, exist_ok=True)
        self.ownership.claim(claimant)
        others = list(self.path.glob(".writing-*"))
        staging = self.path / f".writing-{claimant.generation}-{os.urandom(4).hex()}"
        staging.mkdir()
        self._staging = staging
        for other in others:
            self._discard(other)

    def _describe_newest(self) -> str | None:
        for path in self.steps():
            with contextlib.suppress(OSError):
                return f"{path.name}/{zlib.crc32((path / MANIFEST).read_bytes()):x}"
        return None

    def release(self) -> None:
        if self._staging is not None:
            shutil.rmtree(self._staging, ignore_errors=True)
            self._staging = None

    def begin(self, step: int) -> Path:
        claimant = self._claimant
        if claimant is not None and not (self._staging and self._staging.is_dir()):
            # The last claim may have failed, or someone may have removed the directory.
            self.ownership.confirm(claimant)
            self.claim(claimant)
        partial = self._own_staging() / str(step)
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        return partial

    def commit(self, manifest: Manifest) -> None:
        final = self._step_path(manifest.step)
        there = None if faults(final) else read_manifest(final)
        if there is not None and (manifest.left_by or not there.left_by):
            return shutil.rmtree(manifest.path)
        self._move_in(manifest, final)
        earlier = [path for path in self.steps() if path <= final]
        needed = next(filter(self.is_resumable, earlier), None)
        for old in earlier[self._keep :]:
            if old != needed:
                self._discard(old)

    def set_aside(self, manifest: Manifest) -> Path:
        """Commit a non-finite checkpoint under a name that no job resumes from, replacing any earlier one."""
        earlier = [p for p in self.path.iterdir() if re.fullmatch(r"nonfinite-\d{9,}", p.name)]
        final = self.path / f"nonfinite-{manifest.step:09d}"
        self._move_in(manifest, final)
        for old in earlier:
            if old != final:
                self._discard(old)
        return final

    def _move_in(self, manifest: Manifest, final: Path) -> None:
        named = zip(Manifest._fields[1:], manifest[1:])
        fields = {"format": FORMAT, **{name: value for name, value in named if value is not None}}
        text = json.dumps({**fields, "crc32": _checksum(fields)})
        write(manifest.path / MANIFEST, lambda file: file.write(text.encode()))
        _sync(manifest.path)
        self._discard(final)
        manifest.path.rename(final)
        _sync(self.path)

    def _step_path(self, step: int) -> Path:
        return self.path / f"step-{step:09d}"

    def has_whole(self, step: int) -> bool:
        return not faults(self._step_path(step))

    def is_resumable(self, path: Path) -> bool:
        """Whether this job may resume from `path`.

        A job that has stopped early must redo the steps before the stop, so that it stops there again.
        """
        manifest = read_manifest(path)
        return manifest is None or manifest.left_by != self.ownership.job_id

    def steps(self) -> list[Path]:
        """The checkpoints' directories, newest first."""
        found = (p for p in self.path.glob("step-*") if re.fullmatch(r"step-\d{9,}", p.name))
        return sorted(found, key=lambda path: int(path.name[5:]), reverse=True)

    def _own_staging(self) -> Path:
        if self._staging is None or not self._staging.is_dir():
            raise RecoveryError(f"another job or a later generation has taken over {self.path}")
        return self._staging

    def _discard(self, path: Path) -> None:
        """Delete `path` by way of the staging directory, which makes it atomic and fences out old writers."""
        moved = self._own_staging() / f"discarded-{path.name}"
        with contextlib.suppress(FileNotFoundError):
            path.rename(moved)
        shutil.rmtree(moved, ignore_errors=True)


def read_manifest(path: Path) -> Manifest | None:
    """Return the checkpoint's manifest, or None if it is missing or torn."""
    try:
        fields = json.loads((path / MANIFEST).read_bytes())
        if fields["format"] > FORMAT:
            raise RecoveryError(
                f"{path} has checkpoint format {fields['format']}, and this remuster reads up to "
                f"{FORMAT}; upgrade remuster"
            )
        if fields.pop("crc32") != _checksum(fields):
            return None
        fields.setdefault("left_by", None)
        return Manifest(path, *(fields[name] for name in Manifest._fields[1:]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def faults(path: Path, share: slice = slice(None)) -> list[str]:
    """What is wrong with a checkpoint, or with this share of its files."""
    manifest = read_manifest(path)
    if manifest is None:
        return [f"{MANIFEST} is missing or torn"]
    found = []
    for name in sorted(manifest.files)[share]:
        try:
            if measure(path / name) != manifest.files[name]:
                found.append(f"{name} does not match its checksum")
        except OSError as error:
            found.append(f"{name} cannot be read: {error.strerror}")
    return found


def measure(path: Path) -> dict[str, int]:
    tally = _Tally(None, lambda: None)
    with open(path, "rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            tally.write(chunk)
    return tally.total


def write(
    path: Path, fill: Callable[[Any], object], on_progress: Callable[[], None] = lambda: None
) -> Files:
    with open(path, "wb") as file:
        tally = _Tally(file, on_progress)
        try:
            fill(tally)
        except RuntimeError as error:
            # torch.save buries the reason under a complaint about its position in the file.
            raise tally.error or error from None
        file.flush()
        os.fsync(file.fileno())
    return {path.name: tally.total}


class _Tally:
    def __init__(self, file: BinaryIO | None, on_progress: Callable[[], None]) -> None:
        self._file = file
        self._on_progress = on_progress
        self.total = {"bytes": 0, "crc32": 0}
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), CHUNK_BYTES):
            chunk = view[start : start + CHUNK_BYTES]
            try:
                if self._file is not None:
                    self._file.write(chunk)
            except OSError as error:
                self.error = error
                raise
            self.total["crc32"] = zlib.crc32(chunk, self.total["crc32"])
            self._on_progress()
        self.total["bytes"] += len(view)
        return len(view)

    def flush(self) -> None:
        """Do nothing. The module's `write` flushes the file once, at the end."""


def _sync(directory: Path) -> None:
    fd = os.open(directory, os.O_RDONLY)
    # Some network file systems cannot sync a directory.
    with contextlib.suppress(OSError):
        os.fsync(fd)
    os.close(fd)
