"""Are a token's bytes the same at every world size?

What a world size changes for one token is which of its experts share a rank. So the same terms are sent to
experts in the same order, spread over many ranks and then packed onto few. Where a run has several worlds, the
supervisor also compares them directly.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from epgate.gates.case import Case, Setting
from epgate.gates.probes import PROBES, Probes
from epgate.gates.routing import Routes
from epgate.gates.trial import Trial


def cases(setting: Setting) -> Iterator[Case]:
    sizes = {"hidden": setting.width(64), "max_tokens": PROBES}
    yield replace(setting.case("the same tokens on other ranks' experts", sizes=sizes), across_worlds=True)


def run(trial: Trial) -> None:
    experts, k, rng = trial.geometry.experts, trial.geometry.top_k, np.random.default_rng(trial.seed)
    probes = Probes(trial, trial.open(), "world_invariant")
    order = np.stack([rng.permutation(k) for _ in range(PROBES)])
    probe_of = np.tile(np.arange(PROBES), trial.world)
    steps = np.arange(k)
    for how, chosen in (
        ("with its experts spread over the ranks", steps * (experts // k)),
        ("with its experts packed together, as at a smaller world", steps),
        ("with its experts at the two ends of the world", np.where(steps < k // 2, steps, experts - k + steps)),
    ):
        probes.send(how, Routes(chosen[order][probe_of], np.full(trial.world, PROBES)), probe_of)
    probes.publish()
