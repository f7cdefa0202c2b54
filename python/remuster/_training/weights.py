"""Looks at a state's weights: which they are, whether they have changed, and whether they are finite."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from remuster._training import packing, parts


def named(registered: dict[str, parts.Part]) -> dict[str, torch.Tensor]:
    """Every trained tensor, once, by name. Buffers are left out, since masks and bounds are often infinite."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    # A module has better names for its weights than an optimizer has.
    for name in sorted(registered, key=lambda n: (not isinstance(registered[n], parts.Module), n)):
        for label, weight in _within(name, registered[name].target, depth=2):
            found.setdefault(id(weight), (label, weight))
    return dict(found.values())


def _within(name: str, value: object, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.nn.Module):
        yield from value.named_parameters(prefix=name)
    elif isinstance(value, torch.optim.Optimizer):
        own = (weight for group in value.param_groups for weight in group["params"])
        yield from ((f"{name}[{index}]", weight) for index, weight in enumerate(own))
    elif isinstance(value, torch.Tensor):
        if value.requires_grad and value.is_leaf:
            yield name, value
    elif depth > 0:
        items = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for key, item in items.items():
            yield from _within(f"{name}.{key}", item, depth - 1)


def _local(tensor: Any) -> torch.Tensor | None:
    """This rank's values, with no collective, or None if there are none to read."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided:
        return None
    # FSDP frees the storage of what it has gathered.
    with contextlib.suppress(RuntimeError):
        if tensor.numel() and tensor.untyped_storage().nbytes():
            values: torch.Tensor = tensor.detach()
            return values
    return None


def sample(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Sample some values of each tensor. They stay on their device, so this does not wait for it."""
    samples = []
    for values in map(_local, tensors):
        if values is not None and type(values) is torch.Tensor and 0 not in values.stride():
            count = min(values.numel(), packing.SAMPLES)
            stride = (values.numel() // count - 1) | 1
            samples.append(values.as_strided((count,), (stride,)).clone())
    return samples


def differ(before: list[torch.Tensor], after: list[torch.Tensor]) -> bool:
    """Compares two samples, which waits for the device."""
    return len(before) != len(after) or any(
        packing.to_bytes(old) != packing.to_bytes(new) for old, new in zip(before, after)
    )


def not_finite(tensors: dict[str, torch.Tensor]) -> dict[str, str]:
    """Map the name of each non-finite tensor to "NaN" or "infinite". This waits once for each device."""
    bounds: dict[torch.device, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        values = _local(tensor)
        if values is None or not (values.is_floating_point() or values.is_complex()):
            continue
        # Quantized weights may not support these.
        with contextlib.suppress(RuntimeError, TypeError):
            values = torch.view_as_real(values) if values.is_complex() else values
            ends = torch.aminmax(values.float() if values.itemsize == 1 else values)
            bounds.setdefault(values.device, {})[name] = torch.stack(ends).double()
    found = {}
    for own in bounds.values():
        for name, (least, most) in zip(own, torch.stack(list(own.values())).tolist()):
            if not (math.isfinite(least) and math.isfinite(most)):
                found[name] = "NaN" if math.isnan(most) else "infinite"
    return found


def _checked(registered: dict[str, parts.Part]) -> dict[str, torch.Tensor]:
    """The weights, and the statistics of norm layers, without which a model cannot be evaluated."""
    found = named(registered)
    for name, part in registered.items():
        if isinstance(part.target, torch.nn.Module):
            buffers = part.target.named_buffers(prefix=name)
            found.update(own for own in buffers if own[0].endswith(("running_mean", "running_var")))
    return found


class Finiteness:
    """Tells weights that training has ruined from those that were never finite, such as a mask."""

    def __init__(self, registered: dict[str, parts.Part]) -> None:
        self._parts = registered
        # The weights that were not finite when the first loop began. The names are stored in each record.
        self.accepted: list[str] | None = None
        self._accepts_nan = True

    def start_over(self, is_vetted: bool) -> None:
        """Start again with weights from a checkpoint, which may hold ruined ones unless it `is_vetted`."""
        self.accepted, self._accepts_nan = None, is_vetted

    def begin_loop(self) -> None:
        if self.accepted is None:
            found = not_finite(_checked(self._parts))
            self.accepted = [n for n, what in found.items() if self._accepts_nan or what != "NaN"]

    def fault(self) -> str | None:
        found = not_finite(_checked(self._parts))
        ruined = [name for name in found if name not in (self.accepted or ())]
        return f"`{ruined[0]}` is {found[ruined[0]]}" if ruined else None
