"""Is every gradient right, element by element, with exact zeros for inactive slots and idle experts?"""

from collections.abc import Iterator
from dataclasses import replace

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.experts import activation, boundaries, forward, payload
from epgate.oracles.experts import DIFFERENTIABLE

# The forward gates whose inputs are sent back too, under the balanced routing.
_ALSO = {"activation": activation, "boundaries": boundaries, "payload": payload}


def cases(setting: CaseBuilder) -> Iterator[Case]:
    yield from forward.cases(setting, draws=2 if setting.routing in ("balanced", "hot-expert") else 1)
    if setting.routing == "balanced":
        for name, gate in _ALSO.items():
            for case in gate.cases(setting):
                if not case.params.get("forward_only"):
                    yield replace(case, label=f"{name}: {case.label}", params={**case.params, "inputs": name})


def run(trial: RankContext) -> None:
    _ALSO.get(trial.params.get("inputs", ""), forward).run(trial, DIFFERENTIABLE)
