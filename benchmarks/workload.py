"""An unmodified script, with a pause for each step and a checkpoint every 50 steps."""

import os
import sys

import mlp
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

steps, pause = int(sys.argv[1]), float(sys.argv[2])
dist.init_process_group("gloo")
rank, attempt = dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"]
model, optimizer = mlp.build()
first_step = 0
if os.path.exists("checkpoint.pt"):
    saved = torch.load("checkpoint.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first_step = saved["step"]

parallel, log = DistributedDataParallel(model), mlp.Log()
for step in range(first_step + 1, steps + 1):
    optimizer.zero_grad()
    mlp.find_gradients(parallel, step, rank)
    optimizer.step()
    log.note_step(attempt, rank)
    if rank == 0 and step % 50 == 0:
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step},
            "partial.pt",
        )
        os.replace("partial.pt", "checkpoint.pt")
    mlp.rest(pause)
dist.destroy_process_group()
