"""Runs a script of `tests/frameworks` with steps of 0.2 s, and kills a rank where the file `strike-RANK` says.

The pause comes before the update, where a GPU would be at work. A file named `hurry` calls it off.
A file named `bad-NODE` breaks the GPU of that node.
"""

import importlib
import os
import runpy
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch

SCRIPTS = Path(__file__).resolve().parent.parent / "tests/frameworks"
STEP_S = 0.2
ORDER = Path(f"strike-{os.environ['RANK']}")


def is_ordered(moment: str) -> bool:
    return ORDER.exists() and ORDER.read_text() == moment


def die() -> None:
    ORDER.unlink()
    os.kill(os.getpid(), signal.SIGKILL)


def copy(targets: list[torch.Tensor], sources: list[torch.Tensor], **options: Any) -> None:
    """A snapshot is written by a thread of its own, and restored by the main one."""
    if is_ordered(
        "restore" if threading.current_thread() is threading.main_thread() else "snapshot"
    ):
        half = len(targets) // 2 + 1
        copy_all(targets[:half], sources[:half], **options)
        die()
    copy_all(targets, sources, **options)


def audit(event: str, arguments: tuple[Any, ...]) -> None:
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    path = str(arguments[0]) if is_write else ""
    if any(part in path for part in ("checkpoint-", "ckpt")) and is_ordered("save"):
        die()


def happen(point: str, _step: int) -> None:
    if point == "update" and os.path.exists(f"bad-{os.environ.get('REMUSTER_NODE')}"):
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    if point == "update" and not os.path.exists("hurry"):
        time.sleep(STEP_S)
    # Lightning writes its file under a temporary name, after this hook.
    if point == "save" and is_ordered("save"):
        die()


script = SCRIPTS / f"with_{sys.argv.pop(1)}.py"
sys.path.insert(0, str(SCRIPTS))
copy_all = torch._foreach_copy_
vars(torch)["_foreach_copy_"] = copy
sys.addaudithook(audit)
vars(importlib.import_module("common"))["happen"] = happen
runpy.run_path(str(script), run_name="__main__")
