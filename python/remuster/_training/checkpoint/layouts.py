"""The three ways in which a state is distributed over the ranks, and so over a checkpoint's files."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from remuster import _torch
from remuster._training import packing, parts
from remuster._training.checkpoint import directory
from remuster._training.errors import RecoveryError

# Every rank has the whole state. One rank writes `state.pt`.
REPLICATED = "replicated"
# The tensors are sharded. `torch.distributed.checkpoint` writes them, and any world size can load them.
SHARDED = "sharded"
# The ranks differ in ways that only the script knows. Each writes `rank-N.pt`.
PER_RANK = "per-rank"

RECORDS_FILE = "records.pt"


def declared(registered: dict[str, parts.Part], world_size: int) -> str:
    """The layout as far as types show it. Ranks whose plain tensors differ are `PER_RANK` too."""
    tensors = [tensor for part in registered.values() for tensor in part.split()[1]]
    meshes = [tensor.device_mesh for tensor in tensors if hasattr(tensor, "device_mesh")]
    # The stages of a pipeline give the same names to different tensors.
    staged = any(_torch.root_mesh(mesh).size() < world_size or _is_stage(mesh) for mesh in meshes)
    if staged or any(isinstance(part, parts.ZeroRedundancy) for part in registered.values()):
        return PER_RANK
    return SHARDED if any(map(_is_sharded, registered.values())) else REPLICATED


def _is_stage(mesh: Any) -> bool:
    return "pp" in (_torch.root_mesh(mesh).mesh_dim_names or ())


def _is_sharded(part: parts.Part) -> bool:
    if isinstance(part, parts.Module):
        if any(type(m).__name__ == "FullyShardedDataParallel" for m in part.target.modules()):
            return True
    elif isinstance(part, parts.Optimizer) and any(map(packing.is_sharded, part.parameters())):
        return True
    return any(map(packing.is_sharded, part.split()[1]))


def state_dicts(registered: dict[str, parts.Part], layout: str) -> dict[str, Any]:
    if layout != SHARDED:
        return {name: part.state_dict() for name, part in registered.items()}
    return {name: _sharded_state(part, registered) for name, part in registered.items()}


def write(
    path: Path,
    layout: str,
    state: dict[str, Any],
    rank: int,
    side_group: Any,
    on_progress: Callable[[], None],
) -> directory.Files:
    """Write this rank's files."""
    if layout != SHARDED:
        return directory.write(
            path / _file(layout, rank), lambda file: torch.save(state, file), on_progress
        )
    import torch.distributed.checkpoint as dcp

    # By default tensors are copied from the GPU without blocking, and then only this thread's
    # current stream is waited for. Whatever was not yet copied would be written, and checksummed.
    storage = dcp.FileSystemWriter(path, per_thread_copy_ahead=0)  # type: ignore[attr-defined]
    try:
        dcp.save(state, storage_writer=storage, process_group=side_group)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise RecoveryError(_first_failure(error)) from None
    own = [*path.glob(f"__{rank}_*"), *(path.glob(".metadata") if rank == 0 else ())]
    return {file.name: directory.measure(file) for file in own}


def read(path: Path, layout: str, rank: int) -> dict[str, Any]:
    """Load a checkpoint's state dicts. The tensors stay on disk until they are used."""
    state: dict[str, Any] = torch.load(
        path / _file(layout, rank), map_location="cpu", mmap=True, weights_only=False
    )
    del state["step"]
    return state


def load_sharded(path: Path, names: list[str], registered: dict[str, parts.Part]) -> None:
    """Fill the shards that each rank has now from a checkpoint. This is a collective."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as helpers

    # An object with no replicated state is restored wholly from the record.
    wanted = [
        n for n in names if type(registered[n]) is parts.Optimizer or registered[n].split()[1]
    ]
    state = {name: _sharded_state(registered[name], registered) for name in wanted}
    try:
        dcp.load(state, checkpoint_id=path)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise RecoveryError(f"{path} does not fit this state: {_first_failure(error)}") from None
    for name in wanted:
        part = registered[name]
        if isinstance(part, parts.Module):
            helpers.set_model_state_dict(part.target, state[name])
        elif isinstance(part, parts.Optimizer):
            helpers.set_optimizer_state_dict(_owner(part, registered), part.target, state[name])
        else:
            part.load_state_dict(state[name])


def new_side_group() -> Any:
    """Make a process group for background writes, whose collectives must not mix with those of training."""
    return dist.new_group(backend="gloo")


def _file(layout: str, rank: int) -> str:
    return "state.pt" if layout == REPLICATED else f"rank-{rank}.pt"


def _first_failure(error: Any) -> str:
    rank, (cause, _) = next(iter(error.failures.items()))
    return f"on rank {rank}: {cause}"


def _sharded_state(part: parts.Part, registered: dict[str, parts.Part]) -> Any:
    from torch.distributed.checkpoint import state_dict as helpers

    if isinstance(part, parts.Module):
        return helpers.get_model_state_dict(part.target)
    if isinstance(part, parts.Optimizer):
        return helpers.get_optimizer_state_dict(_owner(part, registered), part.target)
    return part.state_dict()


def _owner(optimizer: parts.Optimizer, registered: dict[str, parts.Part]) -> Any:
    wanted = set(map(id, optimizer.parameters()))
    for part in registered.values():
        if isinstance(part, parts.Module) and wanted <= set(map(id, part.target.parameters())):
            return part.target
    raise RecoveryError(
        "a sharded optimizer's parameters must all belong to one registered module; "
        "register that module along with the optimizer, or before it"
    )
