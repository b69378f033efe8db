"""Is what lies outside the contract either refused or answered rightly?"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext, SubjectError
from epgate.gates.redundant.flights import Stepwise, Whole
from epgate.gates.redundant.inputs import forcing, routes_named, sized, wired, wired_batch
from epgate.gates.redundant.loaded import Loaded
from epgate.gates.routing import Routes

Attempt = Callable[[], object]


def _whole(
    loaded: Loaded, routes: Routes | None = None, present: Callable[[str, Tensor], Tensor] | None = None
) -> Attempt:
    scene = loaded.trial.scene
    flight = Whole(loaded, wired_batch(scene, wired(scene), routes))
    flight.present = present or flight.present
    return flight.combine


def _strided(loaded: Loaded) -> Attempt:
    return _whole(loaded, present=lambda _, tensor: torch.stack([tensor, tensor.flip(0)], dim=2)[:, :, 0])


def _sliced(loaded: Loaded) -> Attempt:
    return _whole(loaded, present=lambda _, tensor: torch.nn.functional.pad(tensor, (1, 2, 1, 0), value=1)[1:, 1:-2])


def _narrow_ids(loaded: Loaded) -> Attempt:
    return _whole(loaded, present=lambda name, tensor: tensor.int() if name == "expert_ids" else tensor)


def _repeated_ids(loaded: Loaded) -> Attempt:
    routes = forcing(loaded.trial.scene)
    routes.ids[::2, -1] = routes.ids[::2, 0]
    return _whole(loaded, routes)


def _stray_ids(stray: Callable[[int], int], loaded: Loaded) -> Attempt:
    """The one right answer is to treat such a slot as inactive."""
    routes, value = forcing(loaded.trial.scene), stray(loaded.trial.geometry.experts)
    for rank in range(loaded.trial.world):
        routes.ids[routes.span(rank)][::3, 0] = -1
    return _whole(loaded, routes, lambda name, ids: ids.masked_fill(ids < 0, value) if name == "expert_ids" else ids)


def _too_many_tokens(loaded: Loaded) -> Attempt:
    trial = loaded.trial
    return _whole(loaded, routes_named(trial.scene, "hot-expert", tokens=trial.geometry.max_tokens + 1))


def _updated(reach: Callable[[Tensor], Tensor], loaded: Loaded) -> Attempt:
    """After a step has cached its copies, the caller overwrites the weights. A stale answer is wrong."""
    scene = loaded.trial.scene
    _whole(loaded, forcing(scene))()
    newer = wired(scene, 1)
    for weight, values in zip((loaded.w_gate_up, loaded.w_down), newer.weights(torch.tensor(loaded.home)), strict=True):
        reach(weight).copy_(values)
    return Whole(loaded, wired_batch(scene, newer, forcing(scene))).combine


def _two_in_flight(loaded: Loaded) -> Attempt:
    scene = loaded.trial.scene
    flights = [
        Stepwise(loaded, wired_batch(scene.reseeded(n), wired(scene), routes_named(scene, "hot-expert", n)))
        for n in range(2)
    ]

    def interleave() -> None:
        for flight in flights:
            flight.dispatch()
            flight.prefetch()
        for flight in flights:
            flight.compute()
            flight.check_outputs(cause="The second batch in flight has taken the slots of the first")
        for flight in flights[::-1]:
            flight.combine()

    return interleave


_ATTEMPTS: dict[str, Callable[[Loaded], Attempt]] = {
    "strided views": _strided,
    "sliced views": _sliced,
    "int32 ids": _narrow_ids,
    "repeated ids": _repeated_ids,
    "id E": partial(_stray_ids, lambda experts: experts),
    "id -2": partial(_stray_ids, lambda _: -2),
    "id 2^32": partial(_stray_ids, lambda _: 2**32),
    "more than max_tokens": _too_many_tokens,
    "weights changed in place": partial(_updated, lambda weight: weight),
    "weights changed through .data": partial(_updated, lambda weight: weight.data),
    "a second batch in flight": _two_in_flight,
}


def cases(setting: CaseBuilder) -> Iterator[Case]:
    return (sized(setting, name, attempt=name) for name in _ATTEMPTS)


def run(trial: RankContext) -> None:
    name = trial.params["attempt"]
    attempt = _ATTEMPTS[name](Loaded(trial, trial.open(), wired(trial.scene).weights))
    try:
        attempt()
    except SubjectError as error:
        if not error.is_refusal:
            raise
        trial.check.count("refusal", 1)
        trial.notes.add(f"refused: {name}")
