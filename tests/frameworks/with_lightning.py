"""Lightning with dropout, a batch norm, shuffling, accumulation, schedulers, validation and a stateful callback."""

import os

import lightning
import torch
from common import LENGTH, OPTIONS, VOCABULARY, Tokens, digest, finish_step, happen, report
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Embedding(VOCABULARY, 8),
            nn.Flatten(),
            nn.Linear(8 * LENGTH, 32),
            nn.BatchNorm1d(32),
            nn.Dropout(0.2),
            nn.Linear(32, VOCABULARY),
        )
        self.samples = 0

    def loss(self, batch):
        return nn.functional.cross_entropy(self.layers(batch["input_ids"]), batch["labels"][:, 0])

    def training_step(self, batch):
        self.samples += len(batch["labels"])
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        happen("evaluation", self.global_step)
        self.log("validation", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
        halving = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}, halving]


class Watcher(lightning.Callback):
    def __init__(self):
        self.step, self.losses = 0, []

    def on_before_optimizer_step(self, trainer, *_):
        happen("update", trainer.global_step + 1)

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step != self.step:
            self.step = trainer.global_step
            finish_step(self.step)
            happen("end", self.step)

    def on_save_checkpoint(self, trainer, *_):
        happen("save", trainer.global_step)

    def on_train_epoch_end(self, trainer, _model):
        self.losses.append(
            [float(trainer.callback_metrics.get(name, 0)) for name in ("loss_epoch", "validation")]
        )


lightning.seed_everything(0)
model, watcher = Model(), Watcher()
saver = ModelCheckpoint(every_n_train_steps=10, save_last=True, dirpath=OPTIONS.get("directory"))
trainer = lightning.Trainer(
    **{
        "max_steps": 30,
        "accumulate_grad_batches": 2,
        "val_check_interval": 14,
        **OPTIONS.get("arguments", {}),
    },
    accelerator="cpu",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    callbacks=[watcher, saver],
    enable_progress_bar=False,
    enable_model_summary=False,
)
data = Tokens(OPTIONS.get("samples", 140), noise=OPTIONS.get("noise", False))
loader = DataLoader(data, 2, shuffle=True, drop_last=True, **OPTIONS.get("loader", {}))
trainer.fit(model, loader, DataLoader(Tokens(12, 9), 2), ckpt_path=OPTIONS.get("resume"))
report([digest(model), model.samples, watcher.losses, trainer.global_step, trainer.current_epoch])
