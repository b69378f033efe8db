"""Is it right on both sides of tile and narrow-integer limits, and at the extremes of K and E/R?"""

from collections.abc import Iterator

from epgate.gates.core.case import Case, CaseBuilder, RoutingSample
from epgate.gates.core.context import RankContext
from epgate.gates.flight import BOTH
from epgate.gates.redundant.flights import Stepwise
from epgate.gates.redundant.gradients import Ledger
from epgate.gates.redundant.inputs import intermediate, sized, wired, wired_batch
from epgate.gates.redundant.loaded import Loaded


def cases(setting: CaseBuilder) -> Iterator[Case]:
    world = setting.world
    small = {"hidden": setting.width(32), "intermediate": intermediate(setting, 8)}
    for hidden, inner in ((8, 40), (264, 8)):
        sizes = {"hidden": setting.width(hidden), "intermediate": intermediate(setting, inner)}
        yield sized(setting, f"H={sizes['hidden']}, I={sizes['intermediate']}", sizes=sizes, backward=True)
    for label, sizes in (
        ("one token a rank", {"max_tokens": 1}),
        ("K=32", {"top_k": 32, "experts": setting.experts(64), "max_tokens": 4}),
        ("one expert a rank", {"experts": world, "top_k": min(2, world)}),
        ("expert ids past 255", {"experts": setting.experts(272), "top_k": 2}),
    ):
        yield sized(setting, label, sizes={**small, **sizes}, backward="expert a rank" in label)
    # With K=1 and one hot expert, every rank's one group has exactly `max_tokens` rows.
    for rows in (127, 128, 129, 257):
        sizes = {**small, "top_k": 1, "max_tokens": rows}
        yield sized(
            setting, f"K=1, {rows} rows a group", RoutingSample("hot-expert", rows % 3), sizes, backward=rows == 129
        )


def run(trial: RankContext) -> None:
    subject, experts = trial.open(), wired(trial.scene)
    batch = wired_batch(trial.scene, experts)
    if trial.params["backward"] and trial.declared.limits.backward:
        ledger = Ledger(trial, subject, experts)
        ledger.backward(Stepwise(ledger.loaded, batch, BOTH).fly())
    else:
        Stepwise(Loaded(trial, subject, experts.weights), batch).fly()
