"""Names processes so that another job on the same machine can tell whether they still run."""

from __future__ import annotations

import os
import zlib
from pathlib import Path


def name(pid: int) -> str:
    """Name a process. The name includes its start time, since pids are reused."""
    return f"{_place()}/{pid}/{_start(pid)}"


def supervisor(agent: int | None) -> int:
    """The pid that outlasts a restart of this rank: its agent's or torchrun's, or else the rank's own."""
    if agent:
        return agent
    try:
        parent = os.getppid()
        # A shell may have been given torchrun's variables by hand, and outlives many jobs.
        is_python = os.path.samefile(f"/proc/{parent}/exe", "/proc/self/exe")
        return parent if is_python and "TORCHELASTIC_RUN_ID" in os.environ else os.getpid()
    except OSError:
        return os.getpid()


def is_running(process: str) -> bool | None:
    """Whether the named process runs, or None if that cannot be seen from here."""
    place, pid, start = process.split("/")
    if place != _place() or start == "None":
        return None
    found = _start(int(pid))
    if found is not None:
        return found == start
    try:
        os.kill(int(pid), 0)
    except PermissionError:
        return None  # This /proc hides other users' processes.
    except ProcessLookupError:
        pass
    return False


def _start(pid: int) -> str | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return "ended" if fields[0] == b"Z" else fields[19].decode()


def _place() -> str:
    """An id of this boot, host and pid namespace, which is the same for processes that see the same pids."""
    try:
        if os.readlink("/proc/self") == str(os.getpid()):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            host = zlib.crc32(os.fsencode(os.uname().nodename))
            return f"{boot}.{host:x}.{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        pass
    return os.urandom(8).hex()
