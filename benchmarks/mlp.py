"""The training that the workloads share: an MLP of 85,000 parameters, and a log of its steps."""

import os
import time

import torch
from torch import nn


def build() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )
    return model, torch.optim.Adam(model.parameters())


def find_gradients(model: nn.Module, step: int, rank: int) -> None:
    generator = torch.Generator().manual_seed(step * 1000 + rank)
    inputs = torch.randn(32, 64, generator=generator)
    loss = nn.functional.cross_entropy(model(inputs), inputs[:, :10].argmax(dim=1))
    loss.backward()  # type: ignore[no-untyped-call]


def rest(seconds: float) -> None:
    """The pause in a step, which a file named `hurry` calls off."""
    if not os.path.exists("hurry"):
        time.sleep(seconds)


class Log:
    """Appends `attempt rank pid time` to `steps.log`."""

    def __init__(self) -> None:
        self._fd = os.open("steps.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note_step(self, attempt: object, rank: int) -> None:
        os.write(self._fd, f"{attempt} {rank} {os.getpid()} {time.monotonic()}\n".encode())
