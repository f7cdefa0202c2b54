"""`workload.py` with the training API."""

import os
import sys

import mlp
import torch.distributed as dist

import remuster

steps, pause = int(sys.argv[1]), float(sys.argv[2])
(model, optimizer), log = mlp.build(), mlp.Log()
state = remuster.State(model=model, optimizer=optimizer, checkpoint_dir="ckpt", checkpoint_every=50)


@remuster.recoverable(state, backend="gloo")
def train() -> None:
    rank, attempt = dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"]
    parallel = remuster.ddp(model)
    for step in state.steps(steps):
        optimizer.zero_grad()
        mlp.find_gradients(parallel, step + 1, rank)
        optimizer.step()
        log.note_step(attempt, rank)
        mlp.rest(pause)


train()
