"""An ordinary Lightning script. It knows nothing of remuster, and never resumes."""

import os

import lightning
import torch
from language import Model, Text
from torch.utils.data import DataLoader


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = Model()

    def training_step(self, samples: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = self.model(samples)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


lightning.seed_everything(0)
trainer = lightning.Trainer(max_steps=60, devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
trainer.fit(Module(), DataLoader(Text(), batch_size=8, shuffle=True))
