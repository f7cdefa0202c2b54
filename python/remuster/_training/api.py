"""The public names."""

from remuster._training.errors import RecoveryError, TransientError
from remuster._training.parallel import ddp
from remuster._training.sampler import Sampler
from remuster._training.state import State, recoverable

__all__ = ["RecoveryError", "Sampler", "State", "TransientError", "ddp", "recoverable"]
