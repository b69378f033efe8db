"""Does one instance stay right over many unlike calls, with no barrier between them?"""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from epgate.gates.batch import random_batch, routes_of
from epgate.gates.core.case import Case, CaseBuilder, RoutingSample
from epgate.gates.core.catalogue import ROUTINGS
from epgate.gates.core.context import RankContext
from epgate.gates.flight import Flight
from epgate.gates.round_trip import gradients_if_any, new_flight
from epgate.gates.routing import Routes

ROUNDS = {"transport": 132, "combine": 300}
KEPT_ROUNDS = 150  # whose results are held, to be checked again later
EMPTY_TURNS = (4, 14, 28)
DELAY_SECONDS = 0.03


def cases(setting: CaseBuilder) -> Iterator[Case]:
    # A GPU's races need real row sizes to show. On the CPU these would only cost time.
    small = {"hidden": setting.width(min(setting.geometry.hidden, 32)), "top_k": min(setting.geometry.top_k, 4)}
    rounds = ROUNDS[setting.declared.kind] + setting.soak
    yield setting.case(f"{rounds} rounds", sizes=small if setting.device == "cpu" else {}, rounds=rounds)


class _Buffers:
    """Hands out the same tensors at the same addresses again and again, refilled, as a serving loop does."""

    def __init__(self) -> None:
        self._storage: dict[str, Tensor] = {}
        self._views: dict[tuple[str, torch.Size], Tensor] = {}

    def __call__(self, name: str, tensor: Tensor) -> Tensor:
        if name not in self._storage or len(self._storage[name]) < tensor.numel():
            self._storage[name] = tensor.new_empty(2 * tensor.numel())
        view = self._storage[name][: tensor.numel()].view(tensor.shape)
        return self._views.setdefault((name, tensor.shape), view).copy_(tensor)


def _routes(trial: RankContext, rounds: int) -> Iterator[Routes]:
    """In threes: a new shape; the same shape with new routing; the same routing with new data."""
    skipped = {"all-empty"} if trial.declared.limits.inactive_slots else {"all-empty", "dropped-slots"}
    names = [name for name in ROUTINGS if name not in skipped]
    rng = np.random.default_rng(trial.seed)
    for turn in range(-(-rounds // 3)):
        tokens = trial.geometry.max_tokens if turn % 5 == 1 else int(rng.integers(1, trial.geometry.max_tokens + 1))
        draw = RoutingSample(names[turn % len(names)], turn // len(names) % 2)
        case = replace(trial.case, geometry=replace(trial.geometry, max_tokens=tokens), draw=draw)
        routes = routes_of(trial.scene.reseeded(turn, case))
        # An empty round can hide a fault that comes at a certain call, so they are few, and none is a round number.
        yield Routes(routes.ids[:0], 0 * routes.counts) if turn in EMPTY_TURNS else routes
        routes = Routes(rng.permuted(rng.permutation(routes.ids), axis=1), routes.counts)
        yield routes
        yield routes


def run(trial: RankContext) -> None:
    subject, buffers, rounds = trial.open(), _Buffers(), trial.params["rounds"]
    kept: deque[Flight] = deque()
    for step, routes in zip(range(1, rounds + 1), _routes(trial, rounds), strict=False):
        trial.check.step = step
        wants = gradients_if_any(trial) if step % 11 in (9, 10) else ()
        flight = new_flight(trial, subject, random_batch(trial.scene.reseeded(step), routes), wants)
        flight.earlier = kept[-1] if kept else None
        if not wants:
            flight.present = buffers
        # Now and then one rank falls behind, before any one stage, while the others press on.
        late = trial.world > 1 and step % 7 == 0 and step // 7 % trial.world == trial.rank
        stages = [flight.dispatch, flight.combine, *([flight.backward] if wants else [])]
        for point, stage in enumerate(stages):
            if late and point == (2 if wants else step // 7 % 3 % 2):
                time.sleep(DELAY_SECONDS)
            with torch.set_grad_enabled(bool(wants) or step % 2 == 0):
                stage()
        flight.earlier = None
        kept.append(flight)
        if len(kept) > KEPT_ROUNDS:
            kept.popleft().recheck()
        trial.tick()
    for flight in kept:
        flight.recheck()
