"""Notes at which step a rank's own loss or gradients stopped being finite, before they were reduced.

One step later every rank's are, so only this can tell where it began. Nothing here waits for a GPU: each
step's sum is copied to the host in the background, and is looked at only after a fault.
"""

from __future__ import annotations

import sys

from remuster import _rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

STEPS_KEPT = 1024
# A gradient that is not finite reaches the first layers, so the smallest of their parameters will show it.
FIRST_PARAMETERS = 4


class Numerics:
    def __init__(self, page: memoryview) -> None:
        self._page = page
        self._sums: Any = None
        self._sum: Any = None
        self._step = -1
        self._sees_loss = False
        self._is_broken = False

    def install(self, optimizer: Any) -> None:
        torch = sys.modules["torch"]
        run = getattr(torch.autograd, "_engine_run_backward", None)
        skip_code = getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None)
        if run is None or skip_code is None:
            return
        note_loss = _rank.untraced(self._note_loss)

        def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("accumulate_grad"):
                note_loss(roots)
            return run(roots, *args, **kwargs)

        skip_code(run_backward.__code__)
        torch.autograd._engine_run_backward = run_backward
        trained = [
            p for group in optimizer.param_groups[:1] for p in group["params"] if p.requires_grad
        ]
        plain = [p for p in trained[:FIRST_PARAMETERS] if type(p) is torch.nn.Parameter]
        if plain:
            hook = torch.utils.hooks.unserializable_hook(_rank.eager_only(self._note))
            min(plain, key=torch.numel).register_hook(hook)

    def _note_loss(self, roots: Any) -> None:
        loss = getattr(roots[0], "_local_tensor", roots[0]) if len(roots) == 1 else None
        if type(loss) is sys.modules["torch"].Tensor and loss.numel() == 1:  # type: ignore[union-attr]
            self._sees_loss = True
            self._note(loss, is_needed=True)

    def _note(self, tensor: Any, is_needed: bool = False) -> None:
        torch = sys.modules["torch"]
        if self._is_broken or type(tensor) is not torch.Tensor or tensor.is_sparse:
            return
        if not (tensor.is_cpu or (tensor.is_cuda and not torch.cuda.is_current_stream_capturing())):
            return
        try:
            self._add(torch, tensor.detach().sum(dtype=torch.float32))
        except Exception:
            # No rank is named without its loss. A gradient may merely be a batched one.
            self._is_broken = is_needed

    def _add(self, torch: Any, value: Any) -> None:
        step = self._page[_rank.RESUMED_FROM] + self._page[_rank.STEPS]
        if self._sums is None:
            options = {"dtype": torch.float32, "device": "cpu", "pin_memory": value.is_cuda}
            self._sums = torch.zeros(STEPS_KEPT, **options)
        if step == self._step:
            value = value + self._sum.to(value.device, non_blocking=value.is_cuda)
        self._step, self._sum = step, value
        self._sums[step % STEPS_KEPT].copy_(value, non_blocking=True)

    def describe(self) -> dict[str, Any]:
        if self._is_broken or not self._sees_loss or self._sums is None:
            return {}
        is_finite = [abs(value) < float("inf") for value in self._sums.tolist()]
        # The newest step's sum may be on its way, or that step may have only just begun.
        last = self._step - is_finite[self._step % STEPS_KEPT]
        first = last + 1
        while first > 0 and last - first < STEPS_KEPT and not is_finite[(first - 1) % STEPS_KEPT]:
            first -= 1
        return {"sees_loss": True, "non_finite_since": first + 1 if first <= last else None}
