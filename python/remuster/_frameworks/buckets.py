"""Makes a restarted DDP sum its gradients in the same order as before.

DDP rearranges its buckets after its first step, by the order in which the gradients came. With three ranks or
more, that changes the last bits of its sums. So a restarted job is given that order from its first step on.
"""

from __future__ import annotations

import functools
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from remuster import _rank, _torch


class GradientOrder:
    """Notes the order in which gradients come during the first step."""

    def __init__(self, wrapper: Any, known: list[int] | None) -> None:
        self.order = known
        self._seen: dict[int, None] = {}
        self._hooks: list[Any] = []
        wrapper = _torch.uncompiled(wrapper)
        if (
            known is None
            and isinstance(wrapper, DistributedDataParallel)
            and dist.get_world_size() > 2
        ):
            for index, parameter in enumerate(wrapper.module.parameters()):
                if parameter.requires_grad:
                    hook = _rank.untraced(functools.partial(self._note, index))
                    self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]

    def _note(self, index: int, _parameter: object) -> None:
        # DDP goes by the last backward pass of the step.
        self._seen.pop(index, None)
        self._seen[index] = None

    def settle(self) -> None:
        if self._seen:
            self.order, self._seen = list(self._seen), {}
            self.close()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
