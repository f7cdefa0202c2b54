"""A hand-written loop with its own process group, and the light form of the API or a `dcp` writer.

`layouts` lists the models that it trains side by side, by how each is spread over the ranks.
"""

import os

import torch
import torch.distributed as dist
from common import ATTEMPT, OPTIONS, RANK, digest, finish_step, happen, report
from torch import nn

import remuster

if OPTIONS.get("patient"):
    from remuster._snapshots import taker

    # `auto` gives up a snapshot that a busy machine is slow to copy.
    taker.PATIENCE_MIN_S = taker.PATIENCE_MAX_S

dist.init_process_group("gloo")
SIZE, WIDTH, STEPS = dist.get_world_size(), OPTIONS.get("width", 24), OPTIONS.get("steps", 30)


def build(layout):
    # Weights that were not restored would show, since each attempt has its own.
    torch.manual_seed(100 * ATTEMPT + (RANK if layout == "own" else 0))
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1), nn.Linear(WIDTH, WIDTH))
    if layout in ("fsdp", "hsdp", "tensor"):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel

        shape = {"mesh_shape": (2, SIZE // 2), "mesh_dim_names": ("copy", "shard")}
        mesh = init_device_mesh("cpu", **(shape if layout == "hsdp" else {"mesh_shape": (SIZE,)}))
        if layout == "tensor":
            plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            model[1] = nn.Tanh()
            parallel.parallelize_module(model, mesh, plan)
        else:
            fully_shard(model, mesh=mesh)
    elif layout in ("ddp", "zero"):
        model = nn.parallel.DistributedDataParallel(model)
    if layout == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


trained = {layout: build(layout) for layout in OPTIONS.get("layouts", ["ddp"])}
objects = {f"{layout} {n}": each for layout, both in trained.items() for n, each in enumerate(both)}
torch.manual_seed(RANK)


def make_step(step):
    for model, optimizer in trained.values():
        if OPTIONS.get("decays"):
            # A change before the optimizer's step, by a way that torch does not count.
            for weight in model.parameters():
                weight.data.mul_(0.99)
        optimizer.zero_grad()
        inputs = torch.randn(4, WIDTH)
        (model(inputs) - inputs).square().mean().backward()
        happen("update", step + 1)
        optimizer.step()
    dist.barrier()
    finish_step(step + 1, node=os.environ.get("REMUSTER_NODE"))
    happen("end", step + 1)


if OPTIONS.get("dcp"):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    ((model, optimizer),) = trained.values()

    def gathered():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, f"generator {RANK}": torch.get_rng_state()}

    snapshots = remuster.dcp.Snapshots()
    # This allocates the optimizer's state with a step of its own, so it comes first in every attempt.
    own = gathered()
    if snapshots.step is not None:
        dcp.load(own, storage_reader=snapshots.reader())
        set_state_dict(
            model, optimizer, model_state_dict=own["model"], optim_state_dict=own["optimizer"]
        )
        torch.set_rng_state(own[f"generator {RANK}"])
    for step in range(snapshots.step or 0, STEPS):
        make_step(step)
        if snapshots.is_due(step + 1):
            dcp.save(gathered(), storage_writer=snapshots.writer(step + 1))
elif OPTIONS.get("calls"):
    state = remuster.State(**objects, **OPTIONS.get("state", {}))
    step = state.begin()
    while step < STEPS:
        make_step(step)
        step = state.end_step()
    state.end()
else:
    state = remuster.State(**objects, **OPTIONS.get("state", {}))
    for step in state.steps(STEPS):
        make_step(step)

report([digest(model) for model, _ in trained.values()])
dist.barrier()
# Shutting Python down would take a third of a short job's time.
os._exit(0)
