"""Tells one call to train from another, so that a stage or a fold never gets the state of a different one.

Counting the calls is not enough, since a restarted script may skip those that it has finished.
"""

from __future__ import annotations

import dis
import hashlib
import itertools
import os
import sys
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from remuster._imports import is_installed
from remuster._training.loaders import digest

_PACKAGE = os.path.dirname(os.path.dirname(__file__))


class Identity(NamedTuple):
    # How many calls the process has made before this one.
    ordinal: int
    # A digest of the lines that made the call, its settings, its model and its data.
    work: str
    directory: str
    # How many of the earlier calls had the same work and directory.
    repeats: int

    def key(self) -> str:
        return _hash((self.work, self.directory, self.repeats))


_earlier: list[Identity] = []


def of_next_call(directory: str, settings: object) -> Identity:
    work = _hash((_call_site(), settings))
    repeats = sum((other.work, other.directory) == (work, directory) for other in _earlier)
    _earlier.append(Identity(len(_earlier), work, directory, repeats))
    return _earlier[-1]


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _call_site() -> list[object]:
    """The script's own functions on the stack, with the turn that each of their loops is at."""
    site: list[object] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        path = frame.f_code.co_filename
        if not (is_installed(path) or path.startswith((_PACKAGE, "<", sys.base_prefix + "/lib/"))):
            # The innermost line is left out, since a script may train in one place and resume in another.
            line = frame.f_lineno if site else None
            site.append((os.path.basename(path), frame.f_code.co_name, line, _loop_values(frame)))
        frame = frame.f_back
    return site


def _loop_values(frame: FrameType) -> list[object]:
    """The plain variables of the `for` loops that the frame is in, such as the number of a fold."""
    names: list[str] = []
    code = list(dis.get_instructions(frame.f_code))
    for at, head in enumerate(code):
        if head.opname == "FOR_ITER" and head.offset <= frame.f_lasti < head.argval:
            target = itertools.takewhile(
                lambda each: each.opname.startswith(("STORE_", "UNPACK_", "EXTENDED_")),
                code[at + 1 :],
            )
            for each in target:
                # Newer Pythons merge a store with the next instruction, and give both names.
                name = each.argval[0] if isinstance(each.argval, tuple) else each.argval
                names += [name] if isinstance(name, str) else []
    values = (frame.f_locals.get(name) for name in names)
    return [value for value in values if isinstance(value, (int, float, str))]


def of_model(model: torch.nn.Module) -> object:
    return type(model).__name__, [
        (name, tuple(weight.shape)) for name, weight in model.named_parameters()
    ]


def of_dataset(dataset: Any) -> object:
    """What can be learned of a dataset without running its code, which may be random or slow."""
    size = (
        len(dataset)
        if isinstance(dataset, torch.utils.data.Dataset) and hasattr(dataset, "__len__")
        else None
    )
    if isinstance(dataset, Subset):
        ends = [*dataset.indices[:8], *dataset.indices[-8:]]
        return size, [int(index) for index in ends], of_dataset(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return [of_dataset(part) for part in dataset.datasets]
    if isinstance(dataset, TensorDataset):
        return [tuple(tensor.shape) for tensor in dataset.tensors]
    if isinstance(dataset, (list, torch.Tensor)):
        return len(dataset)
    if type(dataset).__module__ == "datasets.arrow_dataset" and len(dataset):
        rows = dataset.with_format(None)
        return len(dataset), digest([rows[0], rows[-1]])
    return type(dataset).__name__, size
