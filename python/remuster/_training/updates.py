"""Finds the steps that update the weights with no call of an optimizer's `step`.

A step that is replayed from a CUDA graph runs no Python, and to every hook it looks like one that
only accumulates gradients. The weights' values tell the two apart. A few are copied on the device
after each step that is in doubt, and compared only when the answer is needed.
"""

from __future__ import annotations

from typing import Any

import torch

from remuster._training import packing, parts, weights

# Few scripts accumulate gradients for more steps than this, and one that does is recognised by its `grad`s.
ACCUMULATION_STEPS_MAX = 64


class Updates:
    def __init__(self, registered: dict[str, parts.Part]) -> None:
        self._parts = registered
        # The steps since an optimizer's `step` was called.
        self.streak = 0
        # The longest streak that proved to be gradient accumulation. Shorter streaks are not sampled.
        self._accumulation = 0
        self._watched: list[torch.Tensor] = []
        self._optimizer_state: dict[torch.Tensor, Any] = {}
        self._before: list[torch.Tensor] | None = None
        self._after: list[torch.Tensor] | None = None

    def begin_loop(self) -> None:
        # An average of the weights may move while gradients are being accumulated.
        optimizers = [part for part in self._parts.values() if isinstance(part, parts.Optimizer)]
        trained = [weight for optimizer in optimizers for weight in optimizer.parameters()]
        trained = trained or list(weights.named(self._parts).values())
        trained = [weight for weight in trained if weight.requires_grad] or trained
        places = {0, len(trained) // 2, len(trained) - 1} if trained else set()
        self._watched = [trained[place] for place in sorted(places)]
        self._optimizer_state = optimizers[-1].target.state if optimizers else {}
        self._before, self._after = None, self._sample()

    def _sample(self) -> list[torch.Tensor]:
        # An optimizer's count moves on every rank, even where a shard's few values do not.
        state = self._optimizer_state.get(self._watched[-1], {}) if self._watched else {}
        return weights.sample([*self._watched, *filter(torch.is_tensor, state.values())])

    def end_step(self, stepped: bool) -> None:
        if not stepped:
            self.streak += 1
            sample = self._sample() if self.streak > self._accumulation else None
            self._before, self._after = self._after, sample
            return
        if self.streak > self._accumulation and not self.last_step_updated():
            self._accumulation = self.streak
        self.streak, self._before, self._after = 0, None, None

    def last_step_updated(self) -> bool:
        """Whether the last step changed the weights. This waits for the device if the step was sampled."""
        before, after = self._before, self._after
        return before is not None and after is not None and weights.differ(before, after)

    def open_step_updated(self) -> bool:
        return self._after is not None and weights.differ(self._after, self._sample())

    def is_idle(self) -> bool:
        """Whether the script is neither updating nor accumulating, as when it gathers data."""
        if self.streak <= max(self._accumulation, ACCUMULATION_STEPS_MAX):
            return False
        # Sharded weights, and Megatron's, accumulate their gradients elsewhere.
        return not any(
            weight.grad is not None or packing.is_sharded(weight) or hasattr(weight, "main_grad")
            for weight in weights.named(self._parts).values()
        )
