"""Is the sum the declared program, and no neighbour of it?"""

from collections.abc import Iterator

from epgate.gates.batch import WITNESS_TOKENS, Batch, witness_batch
from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.context import RankContext
from epgate.gates.flight import BOTH
from epgate.gates.round_trip import round_trip
from epgate.gates.witnesses import FAMILIES

PRODUCTION_WIDTHS = (2880, 4096, 7168)
LONG_SUM = 8  # a short sum cannot tell a BF16 accumulator from a legal rounding


def cases(setting: CaseBuilder) -> Iterator[Case]:
    tokens = {"max_tokens": max(setting.geometry.max_tokens, -(-WITNESS_TOKENS // setting.world))}
    for family in FAMILIES:
        yield setting.case(family, sizes=tokens, family=family, wants=BOTH if family in ("lone", "cancelling") else ())
    if setting.geometry.top_k < LONG_SUM:
        sizes = {**tokens, "top_k": LONG_SUM, "experts": setting.experts(max(LONG_SUM, setting.geometry.experts))}
        for family in ("swamping", "cancelling"):
            yield setting.case(f"{family}, K={LONG_SUM}", sizes=sizes, family=family)
    if setting.declared.kind == "combine":
        for hidden in sorted({setting.width(hidden) for hidden in PRODUCTION_WIDTHS}):
            for family in ("residual", "cancelling", "double-rounding", "ties"):
                yield setting.case(f"{family}, H={hidden}", sizes={**tokens, "hidden": hidden}, family=family)


def batch(scene: InputSpec) -> Batch:
    return witness_batch(scene, scene.case.params["family"])


def run(trial: RankContext) -> None:
    round_trip(trial, batch(trial.scene))
