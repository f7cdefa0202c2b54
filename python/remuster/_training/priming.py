"""Finds a script that begins to fetch ahead within its first step, which no recovery can repeat.

That step takes more batches than later ones. So does one that also evaluates, and the lines of code
that take the batches tell the two apart.
"""

from __future__ import annotations

import collections
import inspect
import linecache
import re
import sys
from types import CodeType, FrameType
from typing import TYPE_CHECKING, NamedTuple

from remuster._training.errors import final

if TYPE_CHECKING:
    from remuster._training.pitfalls import Pitfalls

STEPS = 4
REMEDY = "take the first batch before the loop, and an evaluation's under torch.no_grad()"


class Line(NamedTuple):
    code: CodeType
    number: int

    def is_iterator(self) -> bool:
        return bool(self.code.co_flags & inspect.CO_GENERATOR) or self.code.co_name == "__next__"

    def tests_for_none(self) -> bool:
        """Whether the line is under a test such as `if batch is None:`, which is true again on each entry."""
        lines = (linecache.getline(self.code.co_filename, self.number - back) for back in (0, 1))
        return any(re.search(r"\bif \w+ is (not )?None\b", line) for line in lines)


# The lines that led to a batch, from the one in the loop's body inwards.
Site = tuple[Line, ...]


class Priming:
    def __init__(self) -> None:
        # Generators among these, such as a progress bar, are suspended while a step runs.
        self._around = {frame.f_code for frame in _frames()}
        # For each step, the sites by sampler and gradient mode.
        self._steps: list[dict[tuple[int, bool], list[Site]]] = [collections.defaultdict(list)]

    def note_take(self, source: tuple[int, bool]) -> None:
        site: list[Line] = []
        for frame in _frames():
            site.insert(0, Line(frame.f_code, frame.f_lineno))
            if frame.f_code in self._around:
                break
        self._steps[-1][source].append(tuple(site))

    def end_step(self, is_last: bool) -> bool:
        """Count a step, and return whether enough steps have been seen."""
        if is_last or len(self._steps) == STEPS:
            return True
        self._steps.append(collections.defaultdict(list))
        return False

    def judge(self, pitfalls: Pitfalls) -> None:
        first, *rest = self._steps
        for source, sites in first.items():
            counts = {len(step[source]) for step in rest}
            if len(counts) != 1 or not 0 < counts.pop() < len(sites):
                continue
            usual = {site for step in rest for site in step[source]}
            extra = [site for site in sites if site not in usual]
            callers = set(map(_caller, usual))
            for site in extra:
                if _caller(site) in callers or (site == sites[0] and site[0].tests_for_none()):
                    raise final(
                        f"line {site[0].number} of {site[0].code.co_filename} begins to fetch "
                        "ahead from a remuster.Sampler within the first step, so a recovery would "
                        f"skip a batch; {REMEDY}"
                    )
            # A queue that is being filled, or a batch that comes first, may have another reason.
            if not extra or sites[0] in extra:
                pitfalls.caution("the first step seems to fetch batches ahead", REMEDY)


def _caller(site: Site) -> Site:
    """The part of a site that asks an iterator for one batch, however many that takes."""
    inner = (depth for depth, line in enumerate(site) if depth and line.is_iterator())
    return site[: next(inner, len(site))]


def _frames() -> list[FrameType]:
    """The stack frames outside remuster, from the innermost outwards."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith("remuster."):
            frames.append(frame)
        frame = frame.f_back
    return frames
