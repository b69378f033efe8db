"""Which waiver covers a failure, and whether it still holds."""

from datetime import UTC, datetime
from typing import Literal

from epgate.receipts.policy import Waiver
from epgate.receipts.requirement import Requirement, routing_of
from epgate.receipts.schema import Result

WaiverState = Literal["used", "expired", "unused"]


def holds(waiver: Waiver, now: datetime) -> bool:
    """To the end of its day in UTC, so that every machine agrees."""
    return now.astimezone(UTC).date() <= waiver.until


def waiver_for(requirement: Requirement, result: Result) -> Waiver | None:
    """Of those that name this result's mode, the one that lasts longest. It may have expired."""
    naming = (
        waiver
        for waiver, routings in requirement.waivers.items()
        if waiver.gate == result.gate and (routings is None or routing_of(result) in routings)
    )
    return max(naming, key=lambda waiver: waiver.until, default=None)


def excuses(requirement: Requirement, result: Result, now: datetime) -> bool:
    waiver = waiver_for(requirement, result) if result.verdict == "failed" else None
    return waiver is not None and holds(waiver, now)
