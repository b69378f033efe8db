"""Is every gradient right, element by element, with exact zeros for inactive slots and idle experts?"""

from collections.abc import Iterator
from dataclasses import replace

from epgate.gates.common import boundaries, payload
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.experts import activation, forward

# The forward gates whose inputs are sent back too, under the balanced routing.
_ALSO = {"activation": activation, "boundaries": boundaries, "payload": payload}


def cases(builder: CaseBuilder) -> Iterator[Case]:
    for case in forward.cases(builder, draws=2 if builder.routing in ("balanced", "hot-expert") else 1):
        yield replace(case, params={**case.params, "wants": True})
    if builder.routing == "balanced":
        for name, gate in _ALSO.items():
            for case in gate.cases(builder):
                if not case.params.get("serving"):
                    params = {**case.params, "wants": True, "inputs": name}
                    yield replace(case, label=f"{name}: {case.label}", params=params)


def run(context: RankContext) -> None:
    _ALSO.get(context.params.get("inputs", ""), forward).run(context)
