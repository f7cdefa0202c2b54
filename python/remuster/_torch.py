"""Every use of a name that PyTorch does not promise to keep, but for those of `_rank`, `_steps`, `_inspection`
and `_warm`, which must not import torch and do without any that are missing.

`missing` says which of them this version lacks. The training API and the frameworks ask it before they
rely on any.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, dataloader

OLDEST = (2, 7)
_NEEDED = [
    "Tensor._version",
    "Tensor._base",
    "_foreach_copy_",
    "_C._nn.flatten_dense_tensors",
    "distributed.distributed_c10d._abort_process_group",
    "distributed.distributed_c10d._new_process_group_helper",
    "distributed.distributed_c10d._world.pg_map",
    "distributed.distributed_c10d._world.group_count",
    "distributed.ProcessGroup._get_backend",
    "distributed.ProcessGroup.abort",
    "distributed.Reducer._push_all_rebuilt_params",
    "distributed.Reducer._rebuild_buckets",
    "distributed.Reducer.prepare_for_backward",
    "distributed.Reducer.prepare_for_forward",
    "distributed.ProcessGroup._get_sequence_number_for_group",
    "utils.data.dataloader._BaseDataLoaderIter",
    "nn.parallel.DistributedDataParallel._ddp_init_helper",
    "nn.parallel.DistributedDataParallel._remove_autograd_hooks",
]


@functools.cache
def missing() -> str | None:
    """Why this version of torch will not do, if it will not."""
    version = str(torch.__version__)
    if tuple(int(number) for number in version.split(".")[:2]) < OLDEST:
        return f"torch {version} is older than {OLDEST[0]}.{OLDEST[1]}"
    for name in _NEEDED:
        try:
            functools.reduce(getattr, name.split("."), torch)
        except AttributeError:
            return f"torch {version} has no `torch.{name}`"
    return None


def version_of(tensor: torch.Tensor) -> int:
    """A count that rises with each change in place, except those through `.data` or by custom kernels."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a `DTensor`, or the tensor itself. `to_local` is many times slower."""
    shard: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard


def root_mesh(mesh: Any) -> Any:
    return getattr(mesh, "_root_mesh", None) or mesh


def copy_all(
    targets: list[torch.Tensor], sources: list[torch.Tensor], non_blocking: bool = False
) -> None:
    """Copy in one call, which gives up the interpreter's lock once rather than for each tensor."""
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources, non_blocking=non_blocking)


def flatten(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch._C._nn.flatten_dense_tensors(tensors)


def buffers_of(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """The module's own table of buffers, which may be changed."""
    return module._buffers


def copy_of_scale(scaler: Any) -> torch.Tensor | float:
    """A `GradScaler`'s scale. Unlike `get_scale`, this does not wait for the GPU."""
    scale: torch.Tensor | None = getattr(scaler, "_scale", None)
    return float(scaler.get_scale()) if scale is None else scale.clone()


def forget_unscaling(scaler: Any) -> None:
    """Make a `GradScaler` that was interrupted before its `update` unscale the next gradients too."""
    getattr(scaler, "_per_optimizer_states", {}).clear()


def uncompiled(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def live_iterator(loader: DataLoader[Any]) -> object:
    """The iterator that a loader with persistent workers keeps between epochs, or None."""
    return loader._iterator


def drop_iterator(loader: DataLoader[Any]) -> None:
    loader._iterator = None


def process_groups() -> list[Any]:
    return list(c10d._world.pg_map)


def reset_group_names() -> None:
    c10d._world.group_count = 0


def abort_process_groups() -> None:
    """Abort all groups and forget them. A thread that is in one of their collectives would crash."""
    c10d._abort_process_group()


def wrap_group_creation(
    around: Callable[[], contextlib.AbstractContextManager[None]],
) -> Callable[[], None]:
    """Have every process group be created within `around()`. Returns a function that undoes this."""
    create = c10d._new_process_group_helper

    def wrapper(*arguments: Any, **options: Any) -> Any:
        with around():
            return create(*arguments, **options)

    c10d._new_process_group_helper = wrapper
    return lambda: setattr(c10d, "_new_process_group_helper", create)


def nccl_error() -> str | None:
    """The name of the error for which NCCL's watchdog has given up on a collective, if it has."""
    if not (dist.is_initialized() and torch.cuda.is_initialized()):  # type: ignore[no-untyped-call]
        return None
    for group in process_groups():
        if "nccl" in str(dist.get_backend(group)):
            get_error = getattr(group._get_backend(torch.device("cuda")), "get_error", None)
            name = get_error().name if get_error is not None else "SUCCESS"
            if name != "SUCCESS":
                return str(name)
    return None


def remove_hooks(wrapper: DistributedDataParallel) -> None:
    wrapper._remove_autograd_hooks()  # type: ignore[no-untyped-call]


def expect_backward(wrapper: DistributedDataParallel) -> None:
    """Have the wrapper reduce the gradients that come next, as it does after a forward pass."""
    wrapper.reducer.prepare_for_forward()
    wrapper.reducer.prepare_for_backward([])


class SteadyDataParallel(DistributedDataParallel):
    """A wrapper that fixes its buckets when it is built, last parameter first, as gradients usually arrive."""

    def __init__(self, model: torch.nn.Module, **options: Any) -> None:
        super().__init__(model, **options)
        self.reducer._push_all_rebuilt_params()
        self.reducer._rebuild_buckets()
        self._has_rebuilt_buckets = True

    def _ddp_init_helper(self, parameters: Any, sparse: Any, names: Any, *rest: Any) -> None:
        last = len(parameters) - 1
        names = {last - index: name for index, name in names.items()}
        super()._ddp_init_helper(parameters[::-1], sparse[::-1], names, *rest)  # type: ignore[no-untyped-call]


def count_collectives() -> int:
    group: Any = dist.group.WORLD
    return int(group._get_sequence_number_for_group()) if group is not None else 0


def loader_iterator_class() -> Any:
    return dataloader._BaseDataLoaderIter


def sources_of(iterator: Any) -> tuple[Any, Any]:
    """The dataset of a loader's iterator, and the sampler of its batches."""
    return iterator._dataset, getattr(iterator, "_index_sampler", None)
