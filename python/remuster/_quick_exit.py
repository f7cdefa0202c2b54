"""Ends a rank that was told to stop and has then failed, without taking the interpreter apart.

A framework's SIGTERM handler keeps a rank alive until it finds its peer gone and raises. Freeing
PyTorch's modules one by one would then take several times as long as the restart that waits for it.
"""

from __future__ import annotations

import _io
import atexit
import contextlib
import ctypes
import gc
import os
import sys
from typing import Any

_is_leaving = False


def leave() -> None:
    """From within the first exit handler, run the others, write out open files, and exit with code 1."""
    global _is_leaving
    if _is_leaving:
        return  # The calling handler is among those that run here.
    _is_leaving = True
    # What a warm rank shares with the fork server holds no open file, and is slow to go through.
    atexit.unregister(gc.unfreeze)
    atexit._run_exitfuncs()
    files: list[Any] = [item for item in gc.get_objects() if issubclass(type(item), _io._IOBase)]
    # A warm rank's standard streams are frozen, and so hidden from the collector.
    files += [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    # Text goes into compressors, which write their trailer on closing, and those into buffers.
    texts = [file for file in files if isinstance(file, _io.TextIOWrapper)]
    compressors = [file for file in files if type(file).__module__ in ("gzip", "bz2", "lzma")]
    for group, method in ((texts, "flush"), (compressors, "close"), (files, "flush")):
        for file in group:
            with contextlib.suppress(Exception):
                if file.writable():
                    getattr(file, method)()
    ctypes.CDLL(None).fflush(None)
    os._exit(1)
