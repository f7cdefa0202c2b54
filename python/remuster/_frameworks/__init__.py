"""Protects a framework's training loop with no edit to the script.

    trainer, lightning   one adapter for each framework: where its boundaries are, and how to put it back at one
    `- run               one call to train: takes snapshots, pauses, saves, and restores
       |- resumption     chooses what a later attempt goes on from
       |  |- identity    tells one call to train from another
       |  `- index       the checkpoints that this job has written, and what they lack
       `- state          the objects that make up the state; `attributes` finds the plain ones

An adapter lets the framework start as usual, in the right epoch. At its first boundary, all state is replaced.
This file is loaded before every script, so it imports next to nothing.
"""

from __future__ import annotations

import functools
import importlib

from remuster import _rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# The script has called `remuster.attach`, so that the adapters work under any launcher.
is_explicit = False


def adapted(adapter: str) -> Callable[[Any], Any]:
    """Make a wrapper for a framework's method that trains, which hands each call to the module `adapter`."""

    def wrap(train: Any) -> Any:
        @functools.wraps(train)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not (is_explicit or _has_snapshots()):
                return train(*args, **kwargs)
            name = f"{__name__}.{adapter}"
            if _rank.journal is not None:
                _rank.journal.append("api", name, None)
            with importlib.import_module(name).attached(train, args, kwargs) as call:
                return train(*call.args, **call.kwargs)

        return wrapper

    return wrap


def _has_snapshots() -> bool:
    from remuster._snapshots import agent

    connection = agent.connect()
    if connection is not None:
        connection.close()
    return connection is not None
