"""Makes a restarted DDP sum its gradients in the same order as before.

DDP rearranges its buckets after its first step, by the order in which the gradients came. With three ranks or
more, that changes the last bits of its sums. So a restarted wrapper is first shown that order, with zeros.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from remuster import _rank, _torch


class GradientOrder:
    """The order in which a wrapper's gradients come in its first step."""

    def __init__(self, wrapper: Any) -> None:
        self.order: list[int] | None = None
        self._wrapper = wrapper = _torch.uncompiled(wrapper)
        self._seen: dict[int, None] = {}
        self._hooks: list[Any] = []
        is_ddp = isinstance(wrapper, DistributedDataParallel) and dist.get_world_size() > 2
        # A wrapper that looks for unused parameters keeps its first buckets.
        self._matters = is_ddp and not (wrapper.find_unused_parameters and not wrapper.static_graph)
        for index, parameter in enumerate(wrapper.module.parameters() if self._matters else ()):
            if parameter.requires_grad:
                hook = _rank.eager_only(functools.partial(self._note, index))
                self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))

    def _note(self, index: int, _parameter: object) -> None:
        # DDP goes by the last backward pass of the step.
        self._seen.pop(index, None)
        self._seen[index] = None

    def settle(self) -> None:
        """Call this at each boundary."""
        if self._seen:
            self.order, self._seen = list(self._seen), {}
            self.close()

    def restore(self, order: list[int] | None) -> list[str]:
        """All ranks call this before their first step. Returns what is not exact."""
        if order is None or not self._matters:
            return []
        if self._wrapper.static_graph:
            return [
                "a new DistributedDataParallel with static_graph sums its first steps in another order"
            ]
        self.close()
        self.order, parameters = order, list(self._wrapper.module.parameters())
        _torch.expect_backward(self._wrapper)
        with torch.enable_grad():
            for index in order:
                parameters[index].backward(torch.zeros_like(parameters[index]))
        self._wrapper.zero_grad()
        return []

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
