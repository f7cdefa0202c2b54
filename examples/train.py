"""An ordinary DDP script that knows nothing of remuster. After a fault, it goes back to its last
checkpoint."""

import os

import torch
import torch.distributed as dist
from language import Model, Text
from torch.nn.parallel import DistributedDataParallel

torch.manual_seed(0)
text, model = Text(), Model()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

dist.init_process_group("gloo")
first_step = 0
if os.path.exists("checkpoint.pt"):
    saved = torch.load("checkpoint.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first_step = saved["step"]

ddp = DistributedDataParallel(model)
for step in range(first_step, 300):
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    indices = torch.randint(len(text), (8,), generator=generator).tolist()
    loss = ddp(torch.stack([text[index] for index in indices]))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0 and (step + 1) % 100 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}
        torch.save(state, "partial.pt")
        os.replace("partial.pt", "checkpoint.pt")
    if dist.get_rank() == 0 and step % 50 == 49:
        print(f"step {step}: loss {loss.item():.3f}")
dist.destroy_process_group()
