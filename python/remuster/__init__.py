"""The Python side of remuster, which keeps distributed jobs running through faults.

The `remuster` binary carries this package and loads it into each Python rank. The names below are
the training API. They import torch, so they are loaded when one of them is first used.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from remuster._training.api import (
        RecoveryError,
        Sampler,
        State,
        TransientError,
        ddp,
        recoverable,
    )

__all__ = ["RecoveryError", "Sampler", "State", "TransientError", "attach", "ddp", "recoverable"]


def attach() -> None:
    """Have Hugging Face's `Trainer` and Lightning's go on exactly from their newest whole checkpoint after a restart.

    This is for other launchers, such as torchrun. Under `remuster run` they are attached to anyway.
    """
    from remuster import _frameworks, _rank, _saves

    _frameworks.is_explicit = _rank.page is None
    _saves.install()


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "dcp":
            return __import__("importlib").import_module("remuster.dcp")
        if name not in __all__:
            raise AttributeError(f"module 'remuster' has no attribute {name!r}")
        # The fork server may have preloaded the API, while torch is still hidden from the script.
        __import__("torch")
        from remuster import _rank
        from remuster._training import api

        globals().update((public, getattr(api, public)) for public in api.__all__)
        if _rank.journal is not None:
            _rank.journal.append("api", api.__name__, None)
        # A process that `multiprocessing` spawns imports the script again, with this path.
        parent = os.path.dirname(os.path.dirname(__file__))
        if parent not in sys.path:
            sys.path.append(parent)
        return globals()[name]
