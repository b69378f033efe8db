"""Are a token's bytes the same at every world size?

Where a run has several worlds, the supervisor compares the same tokens' bytes between them. Within one world the
gate imitates others: what a world size changes for a token is which of its experts share a rank, so the same terms
go to experts in the same order, spread over many ranks and then packed onto few. That gives the token other ids, on
which a free order may fairly depend, so a subject that declares no order is then sent sums that are exact in FP32.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.probes import PROBES, Probes
from epgate.gates.routing import Routes


def cases(setting: CaseBuilder) -> Iterator[Case]:
    sizes = {"hidden": setting.width(64), "max_tokens": PROBES}
    yield setting.case("the same tokens on other ranks' experts", sizes=sizes, imitate=True)
    yield replace(setting.case("the same tokens at each world", sizes=sizes, imitate=False), across_worlds=True)


def run(trial: RankContext) -> None:
    experts, k, rng = trial.geometry.experts, trial.geometry.top_k, np.random.default_rng(trial.seed)
    imitate, steps = trial.params["imitate"], np.arange(k)
    free = imitate and trial.declared.reduction == "any_order"
    probes = Probes(trial, trial.open(), "world_invariant", exact_in_fp32=free)
    order = np.stack([rng.permutation(k) for _ in range(PROBES)])
    probe_of = np.tile(np.arange(PROBES), trial.world)
    # Each probe's experts are another distance apart, so that some share a rank at one world and not at the next.
    apart = np.maximum(experts // k >> np.arange(PROBES), 1)[:, None]
    placements = {"with its experts spread over the ranks": order * apart}
    if imitate:
        ends = np.where(steps < k // 2, steps, experts - k + steps)
        placements["with its experts packed together, as at a smaller world"] = order
        placements["with its experts at the two ends of the world"] = ends[order]
    for how, ids in placements.items():
        probes.send(how, Routes(ids[probe_of], np.full(trial.world, PROBES)), probe_of)
    probes.publish()
