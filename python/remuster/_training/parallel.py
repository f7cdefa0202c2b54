"""`remuster.ddp`, a `DistributedDataParallel` that gives the same sums after a recovery."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from remuster import _torch
from remuster._training import session


def ddp(model: nn.Module, **options: Any) -> DistributedDataParallel:
    """Wrap `model` for the present process group. `options` are `DistributedDataParallel`'s.

    A plain wrapper rearranges its buckets after its first step, which changes the order of its
    sums, so a run that was wrapped again would differ in its last bits. This one never does.
    """
    loop = session.current_loop()
    if loop is None:
        raise RuntimeError(
            "remuster.ddp() must be called within the function that is decorated with "
            "@remuster.recoverable, so that it is called again for each new process group"
        )
    if isinstance(model, DistributedDataParallel):
        raise TypeError("this model is already wrapped; give remuster.ddp() the plain one")
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) == 1 and (device := devices.pop()).type != "cpu":
        options.setdefault("device_ids", [device.index])
    if loop.is_restored(model):
        options.setdefault("init_sync", False)
    # These wrappers keep their first buckets anyway.
    steady = options.get("find_unused_parameters") and not options.get("static_graph")
    wrapper = (DistributedDataParallel if steady else _torch.SteadyDataParallel)(model, **options)
    loop.adopt(wrapper)
    return wrapper
