"""Notices a variable that the script sets to a new value for a library that it imports late.

A package comes off the shelf with all its parts and all that they import, so the script's later
imports of those give no chance to check them. Its first write of each variable does.
"""

from __future__ import annotations

import os
from typing import Any

from remuster._warm.demand import Demand
from remuster._warm.shelf import Shelf


def watch_writes(shelf: Shelf, demand: Demand) -> None:
    """Have the shelf doubt the libraries that have read what the script set, once it sets something else."""
    sources = {request.source for request in demand.requests}
    seen = {item for source in sources for item in source.changed.items()}
    read = {key for batch in shelf.batches.values() for key in batch.reads}
    written = {key for batch in shelf.batches.values() for key in batch.writes}
    pending = {key for key, _ in seen if key in read and key[0] != "="} - written
    plain_putenv = os.putenv

    def putenv(name: Any, value: Any, /) -> None:
        plain_putenv(name, value)
        key, text = os.fsdecode(name), os.fsdecode(value)
        if key in pending:
            pending.remove(key)
            if (key, text) not in seen:
                for batch in list(shelf.batches.values()):
                    if key in batch.reads and batch.conditions.get(key) not in (
                        text,
                        demand.base.get(key),
                    ):
                        shelf.doubt(batch, key)

    if pending:
        os.putenv = putenv
