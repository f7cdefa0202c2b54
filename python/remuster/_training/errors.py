"""The exceptions of the training API."""

import sys


class RecoveryError(RuntimeError):
    """The state cannot be restored, and going on would be wrong."""

    __module__ = "remuster"


class Diverged(RecoveryError):
    """No one rank can speak for the others, so only a checkpoint will do."""

    @classmethod
    def at(cls, step: int) -> "Diverged":
        return cls(
            f"the ranks' weights or optimizer states differ at step {step}, though they were the "
            "same at first; if that is meant, pass replicated=False to remuster.State"
        )


class TransientError(RuntimeError):
    """Raise this in a step to have all ranks redo it."""

    # The signature table knows it by this name.
    __module__ = "remuster"


class Interrupted(BaseException):
    """Unwinds `train` on the agent's order. It is not an `Exception`, which scripts catch."""


def warn(text: str) -> None:
    sys.stderr.write(f"remuster: WARNING: {text}\n")
