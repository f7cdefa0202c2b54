"""The exceptions of the training API."""

import sys

# How gloo and the store say that a peer has gone.
PEER_LOST = ("by peer", "gloo/transport/tcp", "Broken pipe", "connectFullMesh")


class RecoveryError(RuntimeError):
    """The state cannot be restored, and going on would be wrong."""

    __module__ = "remuster"
    # A final error is one that no restart can fix.
    is_final = False


def final(text: str) -> RecoveryError:
    error = RecoveryError(text)
    error.is_final = True
    return error


class NotFinite(RecoveryError):
    """The weights are not finite, so the checkpoint was set aside rather than displace a good one."""


class Withheld(RecoveryError):
    """A rank no longer has the state that was to be written."""


class Diverged(RecoveryError):
    """The ranks' states differ, so no rank can restore another, and only a checkpoint will do."""

    @classmethod
    def at(cls, step: int) -> "Diverged":
        return cls(
            f"the ranks' weights or optimizer states differ at step {step}, though they were the "
            "same at first; if that is meant, pass replicated=False to remuster.State"
        )


class TransientError(RuntimeError):
    """Raise this in a step to have all ranks redo it."""

    # The table of error signatures matches it as `remuster.TransientError`.
    __module__ = "remuster"


class Interrupted(BaseException):
    """Unwinds `train` on the agent's order. It is not an `Exception`, which scripts catch."""


def is_peer_lost(error: BaseException) -> bool:
    return any(text in str(error) for text in PEER_LOST)


def warn(text: str) -> None:
    sys.stderr.write(f"remuster: WARNING: {text}\n")
