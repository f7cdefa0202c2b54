"""Accelerate with shuffling, accumulation, a scheduler and several epochs, and the light form of the API."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from common import LENGTH, OPTIONS, VOCABULARY, Tokens, digest, finish_step, happen, report
from torch import nn

import remuster

set_seed(0)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = nn.Sequential(
    nn.Embedding(VOCABULARY, 8), nn.Flatten(), nn.Dropout(0.2), nn.Linear(8 * LENGTH, VOCABULARY)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
loader = torch.utils.data.DataLoader(
    Tokens(72, noise=True), 2, shuffle=True, **OPTIONS.get("loader", {})
)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

state = remuster.State(
    model=model, optimizer=optimizer, scheduler=scheduler, **OPTIONS.get("state", {})
)
for _ in state.epochs(3):
    for batch in state.batches(loader):
        with accelerator.accumulate(model):
            accelerator.backward(
                nn.functional.cross_entropy(model(batch["input_ids"]), batch["labels"][:, 0])
            )
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        finish_step(state.step + 1)
        happen("end", state.step + 1)
report(digest(model))
