"""The exceptions of the training API."""

import sys


class RecoveryError(RuntimeError):
    """The state cannot be restored, and going on would be wrong."""

    __module__ = "remuster"


class TransientError(RuntimeError):
    """Raise this in a step to have all ranks redo it."""

    # The signature table knows it by this name.
    __module__ = "remuster"


class Interrupted(BaseException):
    """Unwinds `train` on the agent's order. It is not an `Exception`, which scripts catch."""


def warn(text: str) -> None:
    sys.stderr.write(f"remuster: WARNING: {text}\n")
