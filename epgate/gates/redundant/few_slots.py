"""With fewer slots than borrowed experts, is the answer still right?"""

from collections.abc import Iterator

import numpy as np

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import NotMeasured, RankContext
from epgate.gates.redundant.flights import Stepwise, require_slot_use
from epgate.gates.redundant.inputs import sized, wired, wired_batch
from epgate.gates.redundant.loaded import Loaded, open_with_slots
from epgate.gates.redundant.slots import probe
from epgate.gates.routing import Routes

LOCAL_EXPERTS = 4


def cases(setting: CaseBuilder) -> Iterator[Case]:
    geometry = setting.geometry
    sizes = {
        "experts": setting.experts(max(geometry.experts, LOCAL_EXPERTS * setting.world, 2 * geometry.top_k)),
        "max_tokens": max(geometry.max_tokens, 2 * LOCAL_EXPERTS),
    }
    yield sized(setting, "one slot", sizes=sizes, slots=1)


def _spread_thin(trial: RankContext, starved: int) -> Routes:
    """One rank's experts get nothing and all others the same, so that it must borrow many to fill its share."""
    geometry = trial.geometry
    homes = np.arange(geometry.experts) // (geometry.experts // trial.world)
    others = np.random.default_rng([trial.seed, starved]).permutation(np.flatnonzero(homes != starved))
    ids = np.resize(others, (trial.world * geometry.max_tokens, geometry.top_k))
    return Routes(ids, np.full(trial.world, geometry.max_tokens))


def run(trial: RankContext) -> None:
    if trial.world == 1:
        raise NotMeasured("one rank has nobody to borrow from")
    subject, flights = open_with_slots(trial, trial.params["slots"]), []
    # The second layer borrows the same experts as the first, and the third others.
    for step, starved in enumerate((0, 0, trial.world - 1)):
        trial.check.step = step
        experts = wired(trial.scene, step)
        loaded = Loaded(trial, subject, experts.weights)
        asked = trial.params["slots"]
        trial.check.that("setup", loaded.slots == asked, f"built with slots={asked}, it has {loaded.slots} slots")
        flights.append(probe(Stepwise(loaded, wired_batch(trial.scene, experts, _spread_thin(trial, starved)))))
        trial.tick()
    require_slot_use(trial, flights)
    if not any(flight.groups.without_slot for flight in flights) and not trial.check.findings:
        raise NotMeasured("no rank borrowed more experts than it has slots")
