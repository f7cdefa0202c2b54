"""Reads PyTorch's flight recorder, and keeps the few entries that can show whom a rank waits for.

The result's fields are documented in remuster-core's `model/inspection.rs`.
"""

from __future__ import annotations

import os
import sys

from remuster import _rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    Entry = dict[str, Any]

# The most pending calls that are reported of a group, and the most completed ones before them.
PENDING_MAX, COMPLETED_MAX = 16, 4
# A call is not waited for if this many later ones of its group have completed. Its error was handled, say.
OVERTAKEN_MAX = 8
# In these, every rank must pass as many elements. Others, such as `all_to_all`, may be uneven.
EVEN_OPERATIONS = ("all_reduce", "reduce", "broadcast", "_all_gather_base", "_reduce_scatter_base")
ITEM_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}
LIBRARIES = ("/torch/", os.path.dirname(os.path.dirname(__file__)))


class FlightRecorder:
    def __init__(self) -> None:
        # Each backend has a recorder of its own, which outlasts its groups.
        self._backends = {"gloo", "nccl", "nccl2"}
        self._groups: tuple[object, list[dict[str, Any]]] = (None, [])
        self._has_pending: tuple[object, bool] = (None, False)

    def _live_groups(self) -> dict[Any, str]:
        world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
        return dict(getattr(world, "pg_backend_config", {}))

    def _dumps(self, entries: bool, only_pending: bool = False) -> Iterator[dict[str, Any]]:
        import pickle

        native = sys.modules.get("torch._C._distributed_c10d")
        for config in self._live_groups().values():
            self._backends.update(pair.rpartition(":")[2] for pair in config.split(","))
        options = (entries, entries and not only_pending, only_pending)
        if hasattr(native, "_dump_nccl_trace"):
            yield pickle.loads(native._dump_nccl_trace(*options))  # type: ignore[union-attr]
        dump = getattr(native, "_dump_fr_trace", None)
        if dump is not None:
            # Earlier versions of torch have one recorder for all backends but NCCL.
            names = (
                [(name,) for name in sorted(self._backends)] if "backend" in dump.__doc__ else [()]
            )
            yield from (pickle.loads(dump(*options, *name)) for name in names)

    def counts(self) -> object:
        """A value that changes when a call is issued or completes."""
        return [dump.get("pg_status") for dump in self._dumps(entries=False)]

    def has_pending(self) -> bool:
        counts = self.counts()
        if counts != self._has_pending[0]:
            dumps = self._dumps(entries=True, only_pending=True)
            self._has_pending = counts, any(_is_pending(e) for d in dumps for e in d["entries"])
        return self._has_pending[1]

    def groups(self) -> list[dict[str, Any]]:
        counts = self.counts()
        if counts != self._groups[0]:
            self._groups = counts, self._read_groups()
        return self._groups[1]

    def _read_groups(self) -> list[dict[str, Any]]:
        unused = {group.group_name for group in self._live_groups() if _is_unused(group)}
        by_group: dict[str, tuple[str, list[Entry]]] = {}
        for dump in self._dumps(entries=True):
            found: dict[tuple[str, str], list[Entry]] = {}
            for entry in dump["entries"]:
                key = entry["profiling_name"].partition(":")[0], entry["process_group"][0]
                # A group that was destroyed and formed again has the same name.
                if key not in found or found[key][-1]["pg_id"] < entry["pg_id"]:
                    found[key] = []
                found[key].append(entry)
            for (library, name), entries in found.items():
                if name in dump["pg_config"] and name not in unused:
                    by_group[f"{library}:{name}"] = dump["pg_config"][name]["ranks"], entries
        everything = [entry for _, entries in by_group.values() for entry in entries]
        _annotate(sorted(everything, key=lambda entry: entry["time_created_ns"]))
        return [_group(name, ranks, entries) for name, (ranks, entries) in by_group.items()]


def _is_unused(group: Any) -> bool:
    try:
        return bool(group._get_sequence_number_for_group() == 0)
    except Exception:
        return False


def _is_pending(entry: Entry) -> bool:
    return not entry["retired"] and entry["state"] != "completed"


def _count(entry: Entry) -> int:
    import math

    return sum(math.prod(shape) for shape in entry["input_sizes"])


def _size(entry: Entry) -> str:
    return f"{_count(entry)} {'/'.join(sorted(set(entry['input_dtypes']))).lower()}"


def _annotate(entries: list[Entry]) -> None:
    """Add to each entry its order, its line, and whether the rank has made the same call at this point before."""
    places: set[object] = set()
    sequences: set[object] = set()
    previous: object = None
    for order, entry in enumerate(entries):
        frames = [(frame["filename"], frame["line"]) for frame in entry.get("frames", ())]
        own = [frame for frame in frames if not any(path in frame[0] for path in LIBRARIES)]
        operation = entry["profiling_name"].partition(":")[2]
        size = _size(entry) if operation in EVEN_OPERATIONS else ""
        place = tuple(own), operation.partition(" ")[0]
        call = place, entry["process_group"][0], operation, size
        habit = (
            "usual" if (previous, call) in sequences else "unusual" if place in places else "new"
        )
        line = "{}:{}".format(*own[0]) if own else ""
        entry.update(order=order, operation=operation, size=size, line=line, habit=habit)
        places.add(place)
        sequences.add((previous, call))
        previous = call


def _group(name: str, ranks: str, entries: list[Entry]) -> dict[str, Any]:
    members = [int(rank) for rank in ranks.strip("[]").split(",") if rank.strip()]
    completed = [entry for entry in entries if not _is_pending(entry)]
    oldest = completed[-OVERTAKEN_MAX]["order"] if len(completed) >= OVERTAKEN_MAX else 0
    pending = [entry for entry in entries if _is_pending(entry) and entry["order"] >= oldest]
    earlier = [entry for entry in completed if not entry["is_p2p"]][-COMPLETED_MAX:]
    return {
        "name": name,
        "members": _strides(sorted(members)),
        "issued": max(entry["collective_seq_id"] for entry in entries),
        "calls": [_call(entry, members) for entry in earlier + pending[:PENDING_MAX]],
    }


def _call(entry: Entry, members: list[int]) -> dict[str, Any]:
    # A send is named as in `send 0->1`, by the ranks within its group.
    operation, _, route = entry["operation"].partition(" ")
    peer = route.replace("<-", "->").partition("->")[2]
    has_peer = entry["is_p2p"] and peer.isdigit() and int(peer) < len(members)
    return {
        "order": entry["order"],
        "number": None if entry["is_p2p"] else entry["collective_seq_id"],
        "peer": members[int(peer)] if has_peer else None,
        "operation": operation.strip("_"),
        "size": entry["size"],
        "bytes": _count(entry)
        * max((ITEM_BYTES.get(kind, 1) for kind in entry["input_dtypes"]), default=0),
        "line": _rank.readable(entry["line"]),
        "habit": entry["habit"],
        "is_pending": _is_pending(entry),
    }


def _strides(ranks: list[int]) -> list[list[int]]:
    """Sorted ranks as runs of `[first, step, count]`, so that a report does not grow with the job."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][2] == 1:
            runs[-1][1:] = rank - runs[-1][0], 2
        elif runs and rank == runs[-1][0] + runs[-1][1] * runs[-1][2]:
            runs[-1][2] += 1
        else:
            runs.append([rank, 1, 1])
    return runs
