"""Does one instance stay right over many calls, with changing layers, plans and shapes, and no barriers?"""

import time
from collections.abc import Iterator
from itertools import groupby

from torch import Tensor

from epgate.gates.batch import Batch
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.catalogue import ROUTINGS
from epgate.gates.core.context import RankContext
from epgate.gates.redundant.flights import Whole
from epgate.gates.redundant.inputs import intermediate, routes_named, scaled_down, wired, wired_batch
from epgate.gates.redundant.loaded import Loaded
from epgate.oracles.wired import Wired

ROUNDS = 100
KEPT = 32  # results that are checked again at the end
AHEAD = 20  # rounds whose inputs and answers are made together, so that little lies between two calls
DELAY = 0.05  # seconds


def cases(setting: CaseBuilder) -> Iterator[Case]:
    # A GPU's races need real sizes to show. On the CPU these would only cost time.
    small = {"hidden": setting.width(32), "intermediate": intermediate(setting, 8), "top_k": 3, "max_tokens": 8}
    rounds = ROUNDS + setting.soak
    yield scaled_down(setting, f"{rounds} rounds", small if setting.device == "cpu" else {}, rounds=rounds)


def _rounds(trial: RankContext, experts: list[Wired], steps: range) -> Iterator[tuple[int, Batch]]:
    """Each round's layer and batch. Two rounds in a row have one routing, on the same layer or on both."""
    scene, most = trial.scene, trial.geometry.max_tokens
    names = [name for name in ROUTINGS if name != "dropped-slots" or trial.declared.limits.inactive_slots]
    for pair, both in groupby(steps, lambda step: step // 2):
        tokens = most if pair % 2 else 1 + pair // 2 % most
        routes = routes_named(scene.reseeded(pair), names[pair % len(names)], pair // len(names) % 3, tokens)
        for step in both:
            layer = step // 3 % 2
            yield layer, wired_batch(scene.reseeded(step), experts[layer], routes)


def run(trial: RankContext) -> None:
    rounds, experts = trial.params["rounds"], [wired(trial.scene, layer) for layer in range(2)]
    buffers: dict[str, Tensor] = {}
    kept: list[Whole] = []

    def refill(name: str, tensor: Tensor) -> Tensor:
        if name not in buffers:
            buffers[name] = tensor.new_empty(trial.geometry.max_tokens, tensor.shape[1])
        return buffers[name][: len(tensor)].copy_(tensor)

    # The last round is a second instance's.
    for steps in (range(rounds), range(rounds, rounds + 1)):
        subject = trial.open()
        layers = [Loaded(trial, subject, one.weights) for one in experts]
        for start in range(0, len(steps), AHEAD):
            stretch = steps[start : start + AHEAD]
            flights = [Whole(layers[layer], batch) for layer, batch in _rounds(trial, experts, stretch)]
            for flight in flights:
                flight.foresee()
            for step, flight in zip(stretch, flights, strict=True):
                trial.check.step = step
                flight.present, flight.earlier = refill, kept[-1] if kept else None
                if step % 10 == 3 and trial.rank == step // 10 % trial.world:
                    time.sleep(DELAY)
                flight.combine()
                flight.earlier = None
                kept = [*kept[: KEPT - 1], flight]
                trial.tick()
        trial.close(subject)
    for flight in kept:
        flight.recheck()
