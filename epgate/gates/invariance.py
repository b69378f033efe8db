"""Are a token's bytes the same whatever its neighbours, its position and its rank?"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from epgate.gates.core.case import Case, CaseBuilder, RoutingSample
from epgate.gates.core.context import RankContext
from epgate.gates.probes import PROBES, Probes
from epgate.gates.routing import Routes, route

# (tokens a rank, the neighbours' routing)
COMPANY = (
    (PROBES, "balanced"),
    (1, "balanced"),
    (7, "hot-expert"),
    (33, "skewed"),
    (130, "balanced"),
    (520, "balanced"),
)


def cases(setting: CaseBuilder) -> Iterator[Case]:
    sizes = {"hidden": setting.width(64), "max_tokens": setting.tokens(max(tokens for tokens, _ in COMPANY))}
    yield setting.case("the same tokens in other company", sizes=sizes)


def run(trial: RankContext) -> None:
    geometry, rng = trial.geometry, np.random.default_rng(trial.seed)
    probes = Probes(trial, trial.open(), "batch_invariant")
    ids = np.stack([rng.permutation(geometry.experts)[: geometry.top_k] for _ in range(PROBES)])
    for number, (wanted, routing) in enumerate(COMPANY):
        tokens = min(wanted, geometry.max_tokens)
        routes = route(RoutingSample(routing), replace(geometry, max_tokens=tokens), trial.world, trial.seed + number)
        probe_of = np.full((trial.world, tokens), -1)
        for rank in range(trial.world):
            # The last place is the ragged end of a tile.
            places = [tokens - 1, *rng.permutation(tokens - 1)[: PROBES - 1]]
            probe_of[rank, places] = rng.permutation(PROBES)[: len(places)]
        flat = probe_of.flatten()
        routes = Routes(np.where(flat[:, None] >= 0, ids[flat], routes.ids), routes.counts)
        probes.send(f"among {tokens} tokens routed {routing}", routes, flat)
    probes.publish()
