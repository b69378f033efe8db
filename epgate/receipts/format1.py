"""Reads a receipt of format 1 as one of today's.

Format 2 only adds optional fields, with one change of meaning. Format 1 gave the model's geometry even where less of
it ran, and said so in the notes of each result.
"""

import re

from epgate.receipts.schema import Receipt, Result

_SHARE = re.compile(r"tested (?P<ran>[1-9]\d*) of (?P<whole>\d+) (?P<size>experts)\b")
_SCALED = re.compile(r"(?P<size>experts|intermediate) scaled down from (?P<whole>\d+) to (?P<ran>[1-9]\d*)\b")


def migrate(receipt: Receipt) -> Receipt:
    """The receipt with the geometry that ran. The one that it gave is kept as `whole_geometry`."""
    whole = receipt.setting.geometry
    results = [result for result in receipt.results if result.cases]
    ran = {}
    # These two notes were written for all the cases at the run's own size.
    for pattern, size in ((_SHARE, "experts"), (_SCALED, "intermediate")):
        if found := [count for result in results for count in _noted(result, pattern, size, getattr(whole, size))]:
            ran[size] = min(found)
    # This one was a single gate's choice, so it speaks for the receipt only where that holds nothing else.
    fewer = [_noted(result, _SCALED, "experts", whole.experts) for result in results]
    if fewer and all(fewer):
        ran["experts"] = min(map(min, fewer))
    if not ran:
        return receipt
    setting = receipt.setting.model_copy(update={"geometry": whole.model_copy(update=ran), "whole_geometry": whole})
    return receipt.model_copy(update={"setting": setting})


def ran_fewer_experts(receipt: Receipt, result: Result) -> bool:
    """Whether this one result of a migrated receipt still ran fewer experts than the geometry gives."""
    return receipt.format == 1 and bool(_noted(result, _SCALED, "experts", receipt.setting.geometry.experts))


def _noted(result: Result, pattern: re.Pattern[str], size: str, whole: int) -> list[int]:
    matches = filter(None, map(pattern.match, result.notes))
    return [int(match["ran"]) for match in matches if match["size"] == size and match["whole"] == str(whole)]
