"""The exceptions of the training API."""

import sys

# How gloo and the store say that a peer has gone.
PEER_LOST = ("by peer", "gloo/transport/tcp", "Broken pipe", "connectFullMesh")


class RecoveryError(RuntimeError):
    """The state cannot be restored, and going on would be wrong."""

    __module__ = "remuster"
    # No restart can mend it.
    is_final = False


def final(text: str) -> RecoveryError:
    error = RecoveryError(text)
    error.is_final = True
    return error


class NotFinite(RecoveryError):
    """A checkpoint was set aside, so as not to displace one from which training can go on."""


class Withheld(RecoveryError):
    """A rank no longer has the state that was to be written."""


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


def is_peer_lost(error: BaseException) -> bool:
    return any(text in str(error) for text in PEER_LOST)


def warn(text: str) -> None:
    sys.stderr.write(f"remuster: WARNING: {text}\n")
