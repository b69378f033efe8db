"""The failures that count against a requirement."""

from collections.abc import Iterable

from epgate.receipts.decision import FailedResult
from epgate.receipts.difference import world_dependent
from epgate.receipts.required import Catalogue
from epgate.receipts.requirement import Evidence, Requirement, routing_of
from epgate.receipts.schema import Result


def failures_in(
    requirement: Requirement, current: Iterable[Evidence], catalogue: Catalogue
) -> tuple[list[FailedResult], int]:
    """The failures that deny, and the number of others. A failure does not expire, and needs no complete run."""
    found, elsewhere = [], 0
    for item in current:
        receipt, setting = item.receipt, item.receipt.setting
        failed = [result for result in receipt.results if result.verdict == "failed"]
        if not failed:
            continue
        started = setting.topology is not None
        matches = not requirement.mismatch(receipt, links=started and setting.world > 1, failing=True)
        modes = catalogue(receipt.subject)
        worlds = requirement.rule.world
        # A subject that is told of no world, or that never loaded, fails at all of them.
        world = all(mode.world_blind for mode in modes) or worlds is None or setting.world in worlds
        for result in failed:
            # A crash outside any gate, on loading or at teardown, cannot be narrowed away.
            chosen = not in_a_gate(result) or requirement.selects(result.gate, routing_of(result), result.direction)
            if matches and world and chosen:
                found.append(FailedResult(item.source, receipt, result))
            else:
                elsewhere += 1
    return found, elsewhere


def failures_across_worlds(requirement: Requirement, usable: Iterable[Evidence]) -> list[FailedResult]:
    worlds = requirement.rule.world
    required = {id(item.receipt): item for item in usable if worlds is None or item.receipt.setting.world in worlds}
    return [
        FailedResult(required[id(receipt)].source, receipt, result)
        for receipt, result in world_dependent(item.receipt for item in required.values())
        if requirement.selects(result.gate, routing_of(result), result.direction)
    ]


def in_a_gate(result: Result) -> bool:
    return result.routing != "none" or result.routing_sha256 is not None
