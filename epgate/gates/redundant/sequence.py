"""Does one instance stay right over many calls, with changing layers, plans and shapes, and no barriers?"""

import time
from collections.abc import Iterator

from torch import Tensor

from epgate.gates.case import Case, Setting
from epgate.gates.catalogue import ROUTINGS
from epgate.gates.redundant.flights import Whole
from epgate.gates.redundant.inputs import intermediate, routes_named, scaled_down, wired, wired_batch
from epgate.gates.redundant.loaded import Loaded
from epgate.gates.trial import Trial

ROUNDS = 100
KEPT = 32  # results that are checked again at the end
DELAY = 0.05  # seconds


def cases(setting: Setting) -> Iterator[Case]:
    # A GPU's races need real sizes to show. On the CPU these would only cost time.
    small = {"hidden": setting.width(32), "intermediate": intermediate(setting, 8), "top_k": 3, "max_tokens": 8}
    rounds = ROUNDS + setting.soak
    yield scaled_down(setting, f"{rounds} rounds", small if setting.device == "cpu" else {}, rounds=rounds)


def run(trial: Trial) -> None:
    scene, most = trial.scene, trial.geometry.max_tokens
    subject, experts = trial.open(), [wired(scene, layer) for layer in range(2)]
    layers = [Loaded(trial, subject, one.weights) for one in experts]
    names = [name for name in ROUTINGS if name != "dropped-slots" or trial.declared.limits.inactive_slots]
    buffers: dict[str, Tensor] = {}

    def refill(name: str, tensor: Tensor) -> Tensor:
        buffer = buffers.setdefault(name, tensor.new_empty(most, tensor.shape[1]))
        return buffer[: len(tensor)].copy_(tensor)

    flights: list[Whole] = []
    rounds = trial.params["rounds"]
    for step in range(rounds + 1):
        trial.check.step = step
        if step == rounds:
            trial.close(subject)
            subject = trial.open()
            layers = [Loaded(trial, subject, one.weights) for one in experts]
        # Two rounds in a row have one routing, on the same layer or on both.
        pair, layer = step // 2, step // 3 % 2
        tokens = most if pair % 2 else 1 + pair // 2 % most
        routes = routes_named(scene.reseeded(pair), names[pair % len(names)], pair // len(names) % 3, tokens)
        flight = Whole(layers[layer], wired_batch(scene.reseeded(step), experts[layer], routes))
        flight.present, flight.earlier = refill, flights[-1] if flights else None
        if step % 10 == 3 and trial.rank == step // 10 % trial.world:
            time.sleep(DELAY)
        flight.combine()
        flight.earlier = None
        flights = [*flights[: KEPT - 1], flight]
        trial.tick()
    for flight in flights:
        flight.recheck()
