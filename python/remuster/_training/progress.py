"""Tells the agent of the loop's steps, in place of the hook that counts an optimizer's."""

from __future__ import annotations

import time

from remuster import _rank, _saves, _steps


def mute() -> None:
    """Stop counting an optimizer's steps. Loading a sharded state makes one, which is no progress."""
    _steps.StepCounter.muted = True


def take_over(step: int, keeps_count: bool = False) -> None:
    """With `keeps_count`, the steps of an earlier loop stay among those that this attempt has made."""
    mute()
    if _rank.page is not None:
        made = min(_rank.page[_rank.STEPS], step) if keeps_count else 0
        _rank.page[_rank.STEPS], _rank.page[_rank.RESUMED_FROM] = made, step - made


def take_over_checkpoints() -> None:
    """Turn off the checkpoint guard. A `State` resumes by itself, whatever the script saves on its own."""
    if _saves.guard is not None:
        _saves.guard.stand_down()


def note_resumed() -> None:
    """Tell the checkpoint guard that the script has not started over."""
    if _saves.guard is not None:
        _saves.guard.note_resumed()


def hand_back() -> None:
    _steps.StepCounter.muted = False


def count_step(count: int = 1) -> None:
    if _rank.page is not None:
        _rank.page[_rank.STEPS] += count
    show_work()


def show_work() -> None:
    """Record finished work. The first call ends an incident's downtime."""
    page = _rank.page
    if page is not None:
        now = time.monotonic_ns()
        page[_rank.FIRST_BEAT_NS] = page[_rank.FIRST_BEAT_NS] or now
        page[_rank.LAST_BEAT_NS] = now


def beat() -> None:
    """Record a heartbeat, unless it would be the first, which would end the downtime too early."""
    if _rank.page is not None and _rank.page[_rank.FIRST_BEAT_NS]:
        show_work()
