"""Repeats a rank's import under that rank's conditions, in this process or in a child."""

from __future__ import annotations

import ast
import gc
import os
import random
import select
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from remuster._imports import (
    ARGUMENTS,
    CPUS,
    LOGGING,
    MAIN_ALIAS,
    SEEDED,
    STREAMS,
    changes,
    conditions,
    mark_seeded,
)
from remuster._warm.preload import preload
from remuster._warm.shelf import Shelf, set_variable
from remuster._warm.watches import Refuse

# An import that takes longer than this is waiting for something, such as its peers.
IMPORT_TIMEOUT_S = 300


def load(module: str, wanted: dict[str, str], shelf: Shelf, refuse: Refuse) -> None:
    """Import `module` onto the shelf under the conditions `wanted`, and then restore the present ones."""
    present = conditions()
    # Any value will do for the variables that are not known, since reading one is refused.
    _enter({**wanted, **dict.fromkeys(shelf.unknown_variables, "0")})
    script_directory = (
        os.getcwd() if sys.argv[0] == "-m" else os.path.dirname(os.path.realpath(sys.argv[0]))
    )
    # The interpreter adds this entry only just before it runs the script.
    sys.path.insert(0, script_directory)
    try:
        preload(module, shelf, refuse)
    except Exception as error:
        refuse(f"checking it raised {type(error).__name__}")
    sys.path.remove(script_directory)
    conflict = shelf.conflict(shelf.batches[module], wanted)
    if conflict is not None:
        refuse(f"the script changes {conflict} before importing it")
    _enter(present)


def in_child(work: Callable[[Refuse], None], succeed_me: bool) -> str | None:
    """Run `work` in a child, and return its reason if it refuses. This process stays clean.

    With `succeed_me`, a child that does not refuse returns in place of this process, which exits.
    """
    reader, writer = os.pipe()
    # Collections in the child would copy, and go through, all that is already imported.
    gc.freeze()
    child = os.fork()
    if child == 0:

        def refuse(reason: str) -> NoReturn:
            os.write(writer, b"!" + reason.encode(errors="replace"))
            os._exit(0)

        os.close(reader)
        work(refuse)
        os.write(writer, b".")
        if not succeed_me:
            os._exit(0)
        os.close(writer)
        return None
    os.close(writer)
    has_answered = select.select([reader], [], [], IMPORT_TIMEOUT_S)[0]
    report = os.read(reader, 1 << 16).decode(errors="replace") if has_answered else ""
    os.close(reader)
    if report == "." and succeed_me:
        os._exit(0)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    if report == ".":
        return None
    return report[1:] or "importing it apart from the script crashed or hung"


def _enter(wanted: dict[str, str]) -> None:
    for key, value in changes(conditions(), wanted).items():
        if key == CPUS:
            os.sched_setaffinity(0, ast.literal_eval(wanted[key]))
        elif key == ARGUMENTS:
            sys.argv[1:] = ast.literal_eval(wanted[key])
        elif key == LOGGING:
            logging = __import__("logging")
            logging.root.handlers[:] = [logging.NullHandler()] if value == "True" else []
        elif key == SEEDED:
            mark_seeded(random, value == "True")
        elif key == MAIN_ALIAS and value == "True":
            __import__("multiprocessing")
        elif key not in (STREAMS, MAIN_ALIAS):
            set_variable(key, value)
