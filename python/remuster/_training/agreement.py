"""Chooses the boundary at which a group resumes, from what each rank has brought."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from remuster._training.errors import Diverged, RecoveryError


class Offer(NamedTuple):
    # The digest of the replicated state at each step that the rank can restore.
    holds: dict[int, int]
    # The steps for which the rank has a record: its own, or that of the rank that it replaces.
    records: set[int]
    # For a survivor, the size of its last group and the number of steps that it has finished.
    world_size: int | None
    finished: int | None
    # The running checksum of the weights in each of those records, by step.
    trails: dict[int, int]


class Plan(NamedTuple):
    step: int
    digest: int
    source: int
    receivers: list[int]
    world_size_before: int
    steps_lost: int


def choose_step(
    held: Collection[int], records: Sequence[set[int]], finished: int
) -> tuple[int, int]:
    """Return the step to resume at, and how many committed steps that loses.

    The choice is the latest step among those for which the most ranks have a record. Ranks are at most one
    boundary apart, so it is never before the last committed step, if any rank still holds that.
    """
    step = max(held, key=lambda step: (sum(step in own for own in records), step))
    reached = [finished in own for own in records if own]
    committed = finished - (any(reached) and not all(reached))
    return step, max(committed - step, 0)


def plan(offers: Sequence[Offer]) -> Plan:
    held = {step for offer in offers for step in offer.holds}
    if not held:
        raise RecoveryError("no surviving rank holds the state of a finished step")
    world_size = next(offer.world_size for offer in offers if offer.holds) or len(offers)
    finished = min(offer.finished for offer in offers if offer.finished is not None)
    step, steps_lost = choose_step(held, [offer.records for offer in offers], finished)
    holders = [rank for rank, offer in enumerate(offers) if step in offer.holds]
    digests = {offers[rank].holds[step] for rank in holders}
    trails = {offer.trails[step] for offer in offers if step in offer.trails}
    if len(digests) > 1 or len(trails) > 1:
        raise Diverged.at(step)
    receivers = [rank for rank, offer in enumerate(offers) if step not in offer.holds]
    return Plan(step, digests.pop(), holders[0], receivers, world_size, steps_lost)
