"""Keeps a directory of checkpoints to one live job.

The file `.owner-N` with the highest number names the owner. A job claims the directory by creating
the next, which only one can do. It may if the owner is itself, or has ended. On the owner's machine
that shows in its processes, which include the agents that outlast a restart. From elsewhere it shows
in a lease: the owner touches its file while it runs. No lock is used, because a network file system
may keep a lost machine's lock for ever.

A job that was only away, as in Slurm's queue, looks as if it had ended. So the file also lists the
former owners, each with the newest checkpoint that it left, and one that comes back to find another
does not resume from that.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from remuster._training.checkpoint import processes
from remuster._training.errors import RecoveryError, final

FORMAT = 1
# The lease outlasts a restart of the owner's ranks. It is also the longest wait for a dead owner.
LEASE_S = 30
RENEW_EVERY_S = 1
POLL_S = 0.1
FORMER_OWNERS_MAX = 32
PROCESSES_MAX = 64


class Claimant(NamedTuple):
    # The job's UID, which is empty for a job that remuster did not start.
    uid: str
    # Generations count from 1 again in each allocation, so only those of one run can be compared.
    run: str
    generation: int
    # An agent serves one job, so two claimants that share one of these are the same job.
    supervisors: list[str]
    has_saved: bool

    def names(self) -> list[str]:
        return [self.uid] * bool(self.uid) + self.supervisors[:PROCESSES_MAX]

    def is_named_in(self, entry: dict[str, Any]) -> bool:
        return not {self.uid, *self.supervisors}.isdisjoint(entry["names"])


class Ownership:
    def __init__(self, directory: Path, newest: Callable[[], str | None]) -> None:
        """`newest` gives a text that changes when a checkpoint is committed."""
        self._directory = directory
        self._newest = newest
        self._file: Path | None = None
        self._has_claimed = False
        self._renewing = threading.Lock()
        self._thread: threading.Thread | None = None
        # The id stays the same through all the restarts of a job.
        self.job_id = ""
        # While this is False, the job may restart after this process exits, so the lease is left to run.
        self.ends_with_process = False

    def claim(self, claimant: Claimant) -> None:
        self._has_claimed = False
        while True:
            number, owner = self._await_turn(claimant)
            entry = self._succeed(owner, claimant)
            file = self._path(number + 1)
            if not _create(file, entry):
                continue
            highest, *earlier = self._numbers() or [number + 1]
            # A claimant that was slow may have used a number that had been cleared away.
            if highest <= number + 1:
                break
            file.unlink(missing_ok=True)
        for old in earlier:
            with contextlib.suppress(OSError):
                self._path(old).unlink()
        self._file, self.job_id, self._has_claimed = file, entry["id"], True
        if self._thread is None:
            self._thread = threading.Thread(target=self._renew, name="remuster-lease", daemon=True)
            self._thread.start()
            atexit.register(self._end_lease, os.getpid())

    def confirm(self, claimant: Claimant) -> None:
        """Raise if the directory has been claimed since, and not merely removed."""
        owners = (_read(self._path(number)) for number in self._numbers())
        owner = next(filter(None, owners), None)
        if owner is not None and not claimant.is_named_in(owner):
            raise final(
                f"{_describe(owner)} has taken over {self._directory}; "
                "give each job a checkpoint_dir of its own"
            )
        if owner is not None and self._has_claimed and not (self._file and self._file.exists()):
            raise RecoveryError(f"a later generation of this job has taken over {self._directory}")

    def _path(self, number: int) -> Path:
        return self._directory / f".owner-{number}"

    def _numbers(self) -> list[int]:
        """The numbers of the `.owner-N` files, highest first."""
        found = (re.fullmatch(r"\.owner-([1-9]\d*)", p.name) for p in self._directory.glob(".o*"))
        return sorted((int(match[1]) for match in found if match), reverse=True)

    def _await_turn(self, claimant: Claimant) -> tuple[int, dict[str, Any] | None]:
        """The highest number and the last owner, once that is known not to be another live job."""
        first_seen: dict[Path, tuple[float, float]] = {}
        while True:
            numbers = self._numbers()
            for file in map(self._path, numbers):
                owner = _read(file)
                if owner is not None and claimant.is_named_in(owner):
                    return numbers[0], owner
                lives = None if owner is None else self._is_running(owner)
                if lives is None:
                    lives = self._holds_lease(file, owner, first_seen)
                if lives is None:
                    break
                if owner is not None and lives:
                    raise final(
                        f"{self._directory} belongs to {_describe(owner)}, which is still running; "
                        "give each job a checkpoint_dir of its own, or end that one first"
                    )
                if owner is not None:
                    return numbers[0], owner
            else:
                return max(numbers, default=0), None
            time.sleep(POLL_S)

    def _is_running(self, owner: dict[str, Any]) -> bool | None:
        # In a copy of a live job's directory, nobody renews the lease.
        is_copy = owner["inode"] != self._directory.stat().st_ino
        running = set(map(processes.is_running, owner["processes"]))
        if True in running:
            return None if is_copy else True
        return None if None in running else False

    def _holds_lease(
        self, file: Path, owner: dict[str, Any] | None, first_seen: dict[Path, tuple[float, float]]
    ) -> bool | None:
        """Whether the owner renews its lease. The answer is None until a renewal is seen or the lease runs out."""
        try:
            # NFS answers a mere stat from its cache.
            with open(file, "rb") as opened:
                touched = os.fstat(opened.fileno()).st_mtime
        except FileNotFoundError:
            return False if file.is_symlink() else None
        if owner is None and file in first_seen:
            first_seen[file] = touched, first_seen[file][1]
        if file not in first_seen:
            left = min(LEASE_S - (self._now() - touched), LEASE_S)
            first_seen[file] = touched, time.monotonic() + left
            if left > 0 and owner is not None:
                sys.stderr.write(
                    f"remuster: waiting up to {left:.0f} s to see whether {_describe(owner)} "
                    f"still uses {self._directory}\n"
                )
        first_touched, deadline = first_seen[file]
        if touched != first_touched:
            return touched > 0
        return None if time.monotonic() < deadline else False

    def _now(self) -> float:
        """The time by the file system's clock, which also stamps the owner's renewals."""
        with tempfile.TemporaryFile(dir=self._directory) as probe:
            return os.fstat(probe.fileno()).st_mtime

    def _succeed(self, owner: dict[str, Any] | None, claimant: Claimant) -> dict[str, Any]:
        """Return the contents of the next owner file."""
        job_id, former = os.urandom(8).hex(), owner["former"] if owner else []
        if owner is not None and claimant.is_named_in(owner):
            if owner["run"] == claimant.run and owner["epoch"] > claimant.generation > 0:
                raise RecoveryError(
                    f"a later generation of this job is writing to {self._directory}"
                )
            job_id = owner["id"]
        elif owner is not None:
            newest, own = self._newest(), next(filter(claimant.is_named_in, former), None)
            if newest is not None and (own["newest"] != newest if own else claimant.has_saved):
                raise final(
                    f"another job has written checkpoints to {self._directory} while this one was "
                    f"away, and {_describe(owner)} had it last; give each job a checkpoint_dir of "
                    "its own, or start a new job to go on from them"
                )
            job_id = own["id"] if own else job_id
            former = [entry for entry in former if entry is not own][1 - FORMER_OWNERS_MAX :]
            former.append({"id": owner["id"], "names": owner["names"], "newest": newest})
        return {
            "format": FORMAT,
            "id": job_id,
            "uid": claimant.uid,
            "host": os.uname().nodename,
            "pid": os.getpid(),
            "run": claimant.run,
            "epoch": claimant.generation,
            "names": claimant.names(),
            "processes": [processes.name(os.getpid()), *claimant.supervisors[:PROCESSES_MAX]],
            "inode": self._directory.stat().st_ino,
            "former": former,
        }

    def _renew(self) -> None:
        while True:
            time.sleep(RENEW_EVERY_S)
            with self._renewing, contextlib.suppress(OSError):
                if self._file is not None:
                    os.utime(self._file)

    def _end_lease(self, pid: int) -> None:
        """Expire the lease at exit, so that a next job on another machine need not wait."""
        if os.getpid() == pid and self.ends_with_process:
            with self._renewing, contextlib.suppress(OSError):
                file, self._file = self._file, None
                if file is not None:
                    os.utime(file, (0, 0))


def _describe(owner: dict[str, Any]) -> str:
    job = f"the job {owner['uid']}" if owner["uid"] else "another job"
    return f"{job} (process {owner['pid']} on {owner['host']})"


def _create(file: Path, entry: dict[str, Any]) -> bool:
    """Returns False if another claimant was first."""
    try:
        with open(file, "x") as opened:
            json.dump(entry, opened)
    except FileExistsError:
        return False
    except OSError:
        with contextlib.suppress(OSError):
            file.unlink()
        raise
    return True


def _read(file: Path) -> dict[str, Any] | None:
    """Return an owner file's contents, or None if it is gone, is still being written, or is torn."""
    try:
        entry: dict[str, Any] = json.loads(file.read_bytes())
        version = int(entry["format"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    if version > FORMAT:
        raise final(
            f"{file} has format {version}, and this remuster reads up to {FORMAT}; upgrade remuster"
        )
    return entry
