"""Tells the agent of the loop's steps, in place of the hook that counts an optimizer's."""

from __future__ import annotations

import time

from remuster import _rank


def take_over(step: int) -> None:
    _rank.StepCounter.muted = True
    if _rank.page is not None:
        _rank.page[_rank.STEPS], _rank.page[_rank.RESUMED_FROM] = 0, step


def hand_back() -> None:
    _rank.StepCounter.muted = False


def count_step() -> None:
    page = _rank.page
    if page is not None:
        page[_rank.STEPS] += 1
        now = time.monotonic_ns()
        page[_rank.FIRST_BEAT_NS] = page[_rank.FIRST_BEAT_NS] or now
        page[_rank.LAST_BEAT_NS] = now


def beat() -> None:
    """A sign of life between two steps. The first must be a step, since it ends a downtime."""
    page = _rank.page
    if page is not None and page[_rank.FIRST_BEAT_NS]:
        page[_rank.LAST_BEAT_NS] = time.monotonic_ns()
