"""A script with the training API, in which all that a recovery must restore affects the result.

Its one argument is a JSON object of options. `faults` lists `[rank, restart, step, place, what]`.
Each rank appends a line to `steps.log` after each step, and writes `final-RANK` at the end.
"""

import hashlib
import json
import os
import pathlib
import random
import signal
import sys
import time

import numpy
import torch
import torch.distributed as dist
from torch import nn

import remuster

OPTIONS = json.loads(sys.argv[1]) if sys.argv[1:] else {}
STEPS = OPTIONS.get("steps", 30)
SAMPLES = 101
BACKEND = "gloo"
if OPTIONS.get("stand_in"):
    import stand_in

    from remuster._training import group

    # In place of synchronizing with the GPU.
    BACKEND, group._catch_up = stand_in.NAME, stand_in.catch_up


def strike(step, place):
    here = [int(os.environ.get(name, 0)) for name in ("RANK", "TORCHELASTIC_RESTART_COUNT")]
    for rank, restart, *moment, what in OPTIONS.get("faults", []):
        if rank in (here[0], None) and restart in (here[1], None) and moment == [step, place]:
            exec(what)


def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def wait_for(name):
    pathlib.Path(f"awaiting-{name}").touch()
    while not os.path.exists(name):
        time.sleep(0.01)


def wait_for_pause():
    """Until the controller has asked for one. It does not wait for the rank to reach a boundary."""
    from remuster._training.session import Process

    pathlib.Path("awaiting-pause").touch()
    while not Process.orders.pausing:
        time.sleep(0.01)


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        clean = torch.arange(8.0).mul(index).sin()
        return index, clean + 0.01 * torch.randn(8) * random.random() * numpy.random.rand()


class Spy:
    """Lets a fault strike while the state is being copied."""

    def state_dict(self):
        strike(None, "send")
        return {}

    def load_state_dict(self, _state):
        strike(None, "load")


def build():
    width = OPTIONS.get("width", 48)
    model = nn.Sequential(
        nn.Linear(8, width),
        nn.BatchNorm1d(width),
        nn.Dropout(0.2),
        nn.Linear(width, width),
        nn.Tanh(),
        nn.Linear(width, 1),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)


strike(None, "start")
# Weights that were not restored would show, since each start has its own.
seed = 1000 * int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) * OPTIONS.get("reseed", 1)
for seeder in (torch.manual_seed, random.seed, numpy.random.seed):
    seeder(seed + int(os.environ.get("RANK", 0)))
sampler = remuster.Sampler(Noisy(), **OPTIONS.get("sampler", {"batch_size": 4}))
# It starts near overflow, so that it skips updates now and then.
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**124, growth_interval=3)
totals = {"loss": 0.0}
state = remuster.State(
    sampler=sampler, scaler=scaler, totals=totals, spy=Spy(), **OPTIONS.get("state", {})
)
outside = None if OPTIONS.get("inside") else build()
if outside:
    state.register(**dict(zip(["model", "optimizer", "scheduler"], outside, strict=True)))
log = os.open("steps.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def all_see(name):
    seen = torch.tensor(int(os.path.exists(name)))
    dist.all_reduce(seen, dist.ReduceOp.MIN)
    return bool(seen)


@remuster.recoverable(state, backend=BACKEND, **OPTIONS.get("recoverable", {}))
def train():
    model, optimizer, scheduler = outside or build()
    state.register(model=model, optimizer=optimizer, scheduler=scheduler)
    strike(None, "enter")
    ddp = (nn.parallel.DistributedDataParallel if OPTIONS.get("plain") else remuster.ddp)(model)
    batches = sampler.loader(num_workers=OPTIONS.get("workers", 0))
    every = OPTIONS.get("accumulate", 1)
    where = {"rank": dist.get_rank(), "size": dist.get_world_size(), "pid": os.getpid()}
    where["node"] = os.environ.get("REMUSTER_NODE")
    where["restart"] = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    for total in OPTIONS.get("loops", [STEPS]):
        for step in state.steps(total):
            strike(step, "top")
            indices, inputs = next(batches)
            loss = (ddp(inputs) - inputs.sum(1, keepdim=True)).square().mean()
            strike(step, "forward")
            scaler.scale(loss).backward()
            strike(step, "backward")
            if (step + 1) % every == 0:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                strike(step, "update")
                if "loops" not in OPTIONS:
                    scheduler.step()
            totals["loss"] += loss.item()
            if OPTIONS.get("reduce"):
                dist.all_reduce(loss.detach())
            if step >= OPTIONS.get("dawdle", STEPS) and not os.path.exists("go"):
                time.sleep(0.1)
            line = {**where, "step": step, "samples": indices.tolist(), "loss": totals["loss"]}
            os.write(log, json.dumps(line).encode() + b"\n")
            if step >= OPTIONS.get("until_go_from", total) and all_see("go"):
                break
        if "loops" in OPTIONS:
            strike(total, "between")
            scheduler.step()
    strike(None, "end")
    return model


final = train()
strike(None, "after")
digests = [
    hashlib.sha256(b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)).hexdigest()
    for tensors in (final.parameters(), final.buffers())
]
pathlib.Path(f"final-{dist.get_rank()}").write_text(json.dumps([*digests, totals["loss"]]))
if "REMUSTER_PRELOAD" in os.environ:
    # Shutting Python down would take a third of a short job's time.
    os._exit(0)
