"""Where the script stands among its loops, beyond the count of steps."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Position:
    """The script's position, which is stored in each record."""

    # How many calls of a recoverable function have returned.
    calls: int = 0
    # The `total` of each loop that the script has broken out of.
    left_early: list[int] = field(default_factory=list)
    # How far each `epochs` loop has come, in the order in which they began.
    epochs: list[int] = field(default_factory=list)
