"""An ordinary DDP script that knows nothing of remuster: it learns to tell two spirals apart.

It saves a checkpoint now and then, and resumes from the last one.
"""

import argparse
import math
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def spirals(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(2, (count,), generator=generator)
    radius = torch.rand(count, generator=generator) * 0.9 + 0.1
    angle = (radius * 3 + labels) * math.pi
    points = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)
    return 3 * points + 0.1 * torch.randn(count, 2, generator=generator), labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    first_step = 0
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first_step = saved["step"]
        if rank == 0:
            print(f"resuming at step {first_step}")

    parallel = DistributedDataParallel(model)
    for step in range(first_step + 1, args.steps + 1):
        points, labels = spirals(64, seed=step * world_size + rank)
        loss = nn.functional.cross_entropy(parallel(points), labels)
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        time.sleep(0.005)  # Slow enough to watch.
        if rank == 0 and step % 50 == 0:
            partial = args.checkpoint.with_suffix(".partial")
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step},
                partial,
            )
            os.replace(partial, args.checkpoint)
            print(f"step {step}: loss {loss.item():.3f}")

    if rank == 0:
        points, labels = spirals(2000, seed=0)
        print(f"accuracy {(model(points).argmax(dim=1) == labels).float().mean().item():.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
