"""A plain DDP loop that names its state, and so gets snapshots and checkpoints."""

import torch
import torch.distributed as dist
from language import Model, Text
from torch.utils.data import DataLoader, DistributedSampler

import remuster

dist.init_process_group("gloo")
torch.manual_seed(0)
model, text = Model(), Text()
ddp = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
loader = DataLoader(text, batch_size=64, sampler=DistributedSampler(text))

state = remuster.State(model=model, optimizer=optimizer, checkpoint_dir="ckpt-loop")
for _ in state.epochs(1):
    for batch in state.batches(loader):
        loss = ddp(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and state.step % 25 == 24:
            print(f"step {state.step}: loss {loss.item():.3f}")

dist.destroy_process_group()
