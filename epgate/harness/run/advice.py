"""Names the limit that would put a failed mode out of reach. It decides nothing."""

from collections.abc import Collection

from epgate.gates.core.catalogue import ROUTING_NEEDS
from epgate.receipts.schema import Result
from epgate.subjects.declaration import LIMITED_KINDS

_NEEDS = {
    "unequal_tokens": "the same number of tokens on every rank",
    "inactive_slots": "every slot to be active",
    "subgroups": "the default process group",
}
_SIZES = 'If it is not meant for such sizes, declare a limit, as in limits = {"width_multiple": 128, "max_top_k": 8}'


def with_advice(reason: str, gate: str, routing: str, kind: str, world: int, earlier: Collection[Result]) -> str:
    if "declare " in reason:  # the gate knew better
        return reason
    if gate == "boundaries" and " raised in setup" in reason:
        return f"{reason}\n{_SIZES}"
    limit = "subgroups" if gate == "subgroups" else ROUTING_NEEDS.get(routing)
    if limit is None or (limit == "unequal_tokens" and (world == 1 or kind not in LIMITED_KINDS[limit])):
        return reason
    fails_anyway = any(
        it.verdict == "failed" and it.routing == "balanced" and gate in (it.gate, "subgroups") for it in earlier
    )
    copes = gate != "subgroups" and any(it.verdict == "passed" and it.routing == routing for it in earlier)
    if fails_anyway or copes:
        return reason
    return f'{reason}\nIf it is meant to need {_NEEDS[limit]}, declare limits = {{"{limit}": False}}'
