"""A receipt cut down to what the admission decision reads. A folder may hold a million results."""

import functools
from typing import Literal

from epgate.receipts.schema import Receipt, Result


def for_judging(receipt: Receipt) -> Receipt:
    """Its passes lose their counts, digests and times, which makes them equal, and so shared, between receipts."""
    return receipt.model_copy(update={"results": tuple(_lean(result, receipt.format) for result in receipt.results)})


def _lean(result: Result, format: int) -> Result:
    if result.outcome != "passed":
        return result
    notes = result.notes if format == 1 else ()  # there, they tell which sizes ran
    shared = _pass(result.gate, result.routing, result.routing_sha256, result.direction, result.kept, notes)
    return shared.model_copy(update={"invariants": result.invariants}) if result.invariants else shared


@functools.lru_cache(maxsize=4096)
def _pass(
    gate: str,
    routing: str,
    sha256: str | None,
    direction: Literal["forward", "backward"],
    kept: bool,
    notes: tuple[str, ...],
) -> Result:
    return Result(
        gate=gate,
        routing=routing,
        routing_sha256=sha256,
        direction=direction,
        verdict="passed",
        cases=1,
        elements=1,
        notes=notes,
        kept=kept,
    )
