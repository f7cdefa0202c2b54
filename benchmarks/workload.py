"""The script that every benchmark runs, unchanged, under each launcher.

An MLP of 85,000 parameters with Adam, a pause for each step, and a checkpoint every 50 steps.
After each step, a rank appends `attempt rank pid time` to `steps.log`.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

steps, pause = int(sys.argv[1]), float(sys.argv[2])
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
)
optimizer = torch.optim.Adam(model.parameters())
first_step = 0
if os.path.exists("checkpoint.pt"):
    saved = torch.load("checkpoint.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first_step = saved["step"]

parallel = DistributedDataParallel(model)
log = os.open("steps.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
who = f"{os.environ['TORCHELASTIC_RESTART_COUNT']} {rank} {os.getpid()}"
for step in range(first_step + 1, steps + 1):
    generator = torch.Generator().manual_seed(step * 1000 + rank)
    inputs = torch.randn(32, 64, generator=generator)
    loss = nn.functional.cross_entropy(parallel(inputs), inputs[:, :10].argmax(dim=1))
    optimizer.zero_grad()
    loss.backward()  # type: ignore[no-untyped-call]
    optimizer.step()
    os.write(log, f"{who} {time.monotonic()}\n".encode())
    if rank == 0 and step % 50 == 0:
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step},
            "partial.pt",
        )
        os.replace("partial.pt", "checkpoint.pt")
    time.sleep(pause)
dist.destroy_process_group()
