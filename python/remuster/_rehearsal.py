"""The job that `remuster doctor --deep` runs, as `SCRIPT WAY FAULT...`.

Rank 1 meets the faults in turn, a few steps apart. With the way `restart`, the job has a DDP and an FSDP2 model and
goes on from snapshots. With `in-process`, its surviving ranks stay alive. It prints a digest of its final weights.
"""

from __future__ import annotations

import hashlib
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import remuster

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
WAY, *FAULTS = sys.argv[1:]
STEPS, STEPS_APART, WIDTH, CULPRIT = 40, 4, 256, 1
GPUS = torch.cuda.device_count()
DEVICE = torch.device("cuda", RANK % GPUS) if GPUS else torch.device("cpu")
BACKEND = "nccl" if GPUS else "gloo"


def meet(fault: str) -> None:
    if fault == "kill":
        # The next attempt has to find this memory free again.
        free = torch.cuda.mem_get_info()[0] if GPUS >= SIZE else 0
        _ballast = torch.empty(free * 8 // 10, dtype=torch.uint8, device=DEVICE)
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "notice":
        os.kill(os.getpid(), signal.SIGTERM)
    elif fault == "error":
        raise ValueError("this error is part of the rehearsal")
    elif fault == "sleep":
        time.sleep(3600)
    elif fault == "kernel":
        torch.cuda._sleep(1 << 50)  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
    elif fault == "access":
        torch.zeros(1, device=DEVICE)[torch.tensor([1 << 40], device=DEVICE)].item()
    elif fault == "collective":
        dist.barrier()


def build() -> Any:
    torch.manual_seed(0)
    layers = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, WIDTH)
    return torch.nn.Sequential(*layers).to(DEVICE)


def train(state: Any, models: list[Any], optimizers: list[Any]) -> None:
    for step in state.steps(STEPS):
        number, rest = divmod(step - STEPS_APART, STEPS_APART)
        done = Path(f"fault-{number}")
        if (RANK, rest) == (CULPRIT, 0) and 0 <= number < len(FAULTS) and not done.exists():
            done.touch()
            meet(FAULTS[number])
        generator = torch.Generator().manual_seed(step * SIZE + RANK)
        batch = torch.randn(8, WIDTH, generator=generator).to(DEVICE)
        for model, optimizer in zip(models, optimizers):
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
        # This is where the ranks of a job on GPUs wait for each other.
        loss.item()
    weights = [getattr(p, "full_tensor", p.detach)() for m in models for p in m.parameters()]
    digest = hashlib.sha256(repr([weight.tolist() for weight in weights]).encode())
    if RANK == 0:
        print(f"digest {digest.hexdigest()}")


def main() -> None:
    if GPUS:
        torch.cuda.set_device(DEVICE)
    if 0 < GPUS < SIZE:
        # NCCL lets ranks share a GPU only if it takes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    if WAY == "in-process":
        model = build()
        optimizer = torch.optim.Adam(model.parameters())
        state = remuster.State(model=model, optimizer=optimizer)
        recoverable = remuster.recoverable(state, backend=BACKEND, in_process=True)
        return recoverable(lambda: train(state, [remuster.ddp(model)], [optimizer]))()
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group(BACKEND, **({"device_id": DEVICE} if GPUS else {}))  # type: ignore[arg-type]
    models = [torch.nn.parallel.DistributedDataParallel(build()), fully_shard(build())]
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]
    parts: dict[str, Any] = dict(
        zip(["ddp", "fsdp", "ddp_adam", "fsdp_adam"], [*models, *optimizers])
    )
    train(remuster.State(**parts, checkpoint_dir="checkpoints"), models, optimizers)
    dist.destroy_process_group()


main()
