"""The Python side of remuster, which keeps distributed jobs running through faults.

The `remuster` binary carries this package and loads it into each Python rank. The names below are
the training API. They import torch, so they are loaded when they are first used.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from remuster._training.errors import RecoveryError, TransientError
    from remuster._training.parallel import ddp
    from remuster._training.sampler import Sampler
    from remuster._training.state import State, recoverable

__all__ = ["RecoveryError", "Sampler", "State", "TransientError", "ddp", "recoverable"]

_HOMES = dict(zip(__all__, ["errors", "sampler", "state", "errors", "parallel", "state"]))

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'remuster' has no attribute {name!r}")
        # A process that `multiprocessing` spawns imports the script again, with this path.
        parent = os.path.dirname(os.path.dirname(__file__))
        if parent not in sys.path:
            sys.path.append(parent)
        return getattr(__import__(f"remuster._training.{_HOMES[name]}", fromlist=[name]), name)
