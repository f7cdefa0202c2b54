"""The same training with FSDP2. A sharded model is bound to its group, so it is built in `train`."""

import torch
import torch.distributed as dist
from language import Model, Text
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import remuster

sampler = remuster.Sampler(Text(), batch_size=8)
state = remuster.State(sampler=sampler, checkpoint_dir="ckpt", checkpoint_every=50)


@remuster.recoverable(state, backend="gloo")
def train() -> None:
    torch.manual_seed(0)
    model = Model()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    state.register(model=model, optimizer=optimizer)

    batches = sampler.loader()
    for step in state.steps(150):
        loss = model(next(batches))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and step % 50 == 49:
            print(f"step {step}: loss {loss.item():.3f}")


train()
