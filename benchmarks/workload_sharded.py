"""FSDP2 with 1 GB of weights and Adam's moments. A pause, in place of a GPU's work, makes each step last 1 s.

Its argument says how it keeps its state: by `snapshots`, with `async_save`, or with a `tuned` one. Each step logs
how long the loop stood still for that, at the boundary and before the update.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import staging
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

LAYERS, WIDTH = 80, 1020
PAUSE_S = 0.92
# The peer saves seldom enough for each write to be over before the next.
SAVE_EVERY = 5

started_at, way = time.monotonic(), sys.argv[1]
dist.init_process_group("gloo")
with torch.device("meta"):
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
model.to_empty(device="cpu")
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
staged: list[Any] = []
update_began = [0.0]
optimizer.register_step_pre_hook(lambda *_: update_began.__setitem__(0, time.monotonic()))


def saving_steps() -> Iterator[int]:
    options: Any = staging.StagingOptions(False, True, True, False)
    stager = staging.DefaultStager(options) if way == "tuned" else None
    for step in range(10**6):
        if step and step % SAVE_EVERY == 0:
            weights, moments = get_state_dict(model, optimizer)
            saved: Any = dcp.async_save(  # type: ignore[attr-defined]
                {"model": weights, "optimizer": moments},
                checkpoint_id="ckpt",
                process_group=side_group,
                async_stager=stager,
            )
            staged.extend([saved.staging_completion] if stager else [])
        yield step


if way == "snapshots":
    import remuster

    steps = remuster.State(model=model, optimizer=optimizer).steps(10**6)
else:
    side_group: Any = dist.new_group(backend="gloo")
    steps = saving_steps()
asked_at = time.monotonic()
for step in steps:
    began_at = time.monotonic()
    for weight in model.parameters():
        if step == 0:
            weight.data.zero_()
        if weight.grad is None:
            weight.grad = torch.ones_like(weight)
    time.sleep(PAUSE_S)
    dist.barrier()
    ready_at = time.monotonic()
    while staged:
        staged.pop().result()
    optimizer.step()
    line = {
        "step": step,
        "rank": dist.get_rank(),
        "attempt": int(os.environ["TORCHELASTIC_RESTART_COUNT"]),
        "pid": os.getpid(),
        "at": time.monotonic(),
        "stall": began_at - asked_at + update_began[0] - ready_at,
        "since_start": began_at - started_at,
    }
    with open("steps.log", "a") as log:
        log.write(json.dumps(line) + "\n")
    asked_at = time.monotonic()
