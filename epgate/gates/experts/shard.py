"""Given one rank's shard of the experts and an `expert_map`, does it compute its own routes and no foreign one?"""

from collections.abc import Collection, Iterator

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.chunks import Ints
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance, batch_of
from epgate.gates.experts.call import ExpertCall
from epgate.gates.inputs.routing import Routes, routes_of
from epgate.gates.inputs.sizes import small

SHARDS = 4  # so that a local id, a global id and their difference are all unlike
PLACEMENTS = ("the first shard", "a middle shard", "the last shard", "round robin", "shuffled", "no route is local")


def cases(builder: CaseBuilder) -> Iterator[Case]:
    yield builder.case("a middle shard, at the run's sizes", placement="a middle shard")
    for placement in PLACEMENTS:
        yield builder.case(placement, None, small(builder, 160), placement=placement)


def _held(placement: str, local: int, rng: np.random.Generator) -> Ints:
    """The global id of each local expert."""
    if placement == "shuffled":
        return rng.permutation(SHARDS * local)[:local]
    if placement == "round robin":
        return np.arange(local) * SHARDS + 1
    return np.arange(local) + local * {"the first shard": 0, "the last shard": SHARDS - 1}.get(placement, 1)


class _ShardCall(ExpertCall):
    """To the oracle a foreign slot is inactive. The subject is given the global ids."""

    def __init__(self, instance: Instance, routes: Routes, expert_map: Ints, wants: Collection[str]) -> None:
        local = Routes(np.append(expert_map, -1)[routes.ids], routes.counts)
        super().__init__(instance, batch_of(instance.spec, routes=local), wants)  # type: ignore[arg-type]
        self._map, self._global = expert_map, routes.ids
        self.present = lambda name, tensor: tensor.new_tensor(routes.ids) if name == "expert_ids" else tensor

    def keywords(self) -> dict[str, Tensor]:
        expert_map = self.give("expert_map", lambda: torch.tensor(self._map, dtype=torch.int32, device=self.device))
        return {**super().keywords(), "expert_map": expert_map}

    def at_token(self, at: tuple[int, ...]) -> str:
        return f"{super().at_token(at)} of the shard, from global ids {self._global[at[0]].tolist()}"


def run(context: RankContext) -> None:
    instance, placement, local = Instance(context), context.params["placement"], context.geometry.experts
    rng = np.random.default_rng([context.seed, 24])
    dropped = ["dropped-slots"] if context.declared.limits.inactive_slots else []
    # The second map is another, as after experts were moved between ranks.
    for context.check.step, routing in enumerate(["balanced", *(dropped or ["balanced"])]):
        held = np.roll(_held(placement, local, rng), context.check.step)
        expert_map = np.full(SHARDS * local, -1)
        expert_map[held] = np.arange(local)
        spec = context.spec.routed(routing).reseeded(context.check.step)
        if placement == "no route is local":
            routes = routes_of(spec)
            routes.ids[:] = np.append(np.flatnonzero(expert_map < 0)[-local:], -1)[routes.ids]
        else:
            routes = routes_of(spec.resized(experts=SHARDS * local))
        _ShardCall(instance, routes, expert_map, instance.gradients()).run()
        context.tick()
