"""The same training with remuster's API. A fault loses no step, and changes no bit of the result."""

import os

import torch
import torch.distributed as dist
from language import Model, Text

import remuster

# With a GPU for each rank, the backend is NCCL.
has_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if has_gpus else "cpu")
torch.manual_seed(0)
model = Model().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
sampler = remuster.Sampler(Text(), batch_size=8)
state = remuster.State(model=model, optimizer=optimizer, sampler=sampler, checkpoint_dir="ckpt")


@remuster.recoverable(state, backend="nccl" if has_gpus else "gloo")
def train() -> None:
    ddp = remuster.ddp(model)
    batches = sampler.loader()
    for step in state.steps(300):
        loss = ddp(next(batches).to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and step % 50 == 49:
            print(f"step {step}: loss {loss.item():.3f}")


train()
