"""Finds the newest checkpoint that is whole."""

from __future__ import annotations

import torch

from remuster._training.checkpoint import directory, layouts
from remuster._training.errors import RecoveryError, warn
from remuster._training.records import Record
from remuster._training.store import StoreCollective


def newest(
    files: directory.Directory, collective: StoreCollective, expected: int | None
) -> directory.Manifest | None:
    """Return the newest whole checkpoint, or None if training starts from scratch. All ranks call this.

    `expected` is the step of a checkpoint that this job is known to have written.
    """
    candidates = collective.decide(
        None,
        lambda _: [(p, directory.read_manifest(p)) for p in files.steps() if files.is_resumable(p)],
    )
    for path, manifest in candidates:
        # Only rank 0 reads a replicated checkpoint, so it need not be on shared storage.
        if manifest is None or manifest.layout == layouts.REPLICATED:
            own = directory.faults(path) if collective.rank == 0 else []
        else:
            own = directory.faults(path, slice(collective.rank, None, collective.size))
        found = collective.decide(
            own, lambda shares: [fault for share in shares for fault in share]
        )
        if not found:
            return manifest
        if collective.rank == 0:
            warn(f"passing over {path}: {found[0]}")
    if candidates:
        raise RecoveryError(
            f"none of the {len(candidates)} checkpoints in {files.path} is whole; "
            "restore one, or remove them to train from the beginning"
        )
    if expected is not None:
        raise RecoveryError(
            f"this job wrote a checkpoint of step {expected}, but rank 0 finds none in "
            f"{files.path}; put checkpoint_dir on storage that all nodes share"
        )
    return None


def records(manifest: directory.Manifest, size: int) -> list[tuple[Record | None, Record]]:
    """For each of `size` ranks, its own record if there is one, and a peer's to fall back on."""
    encoded = torch.load(manifest.path / layouts.RECORDS_FILE, weights_only=True)
    found = [Record.decode(data) if data else None for data in encoded]
    exact = next(r for r in found if r is not None and r.step == manifest.step and not r.within)
    return [(own, exact) for own in (found + [None] * size)[:size]]
