"""Are gradients right when other forward passes come before the backward, and under activation recompute?"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils import checkpoint

from epgate.gates.batch import exact_batch
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.flight import BOTH, Flight
from epgate.gates.round_trip import new_flight


def cases(setting: CaseBuilder) -> Iterator[Case]:
    yield setting.case("three forwards, then their backwards", how="queued")
    yield setting.case("recompute", how="recompute", reentrant=False)
    if setting.routing == "balanced":
        yield setting.case("reentrant recompute", how="recompute", reentrant=True)


def run(trial: RankContext) -> None:
    subject = trial.open()
    if trial.params["how"] == "recompute":
        flight = new_flight(trial, subject, exact_batch(trial.scene), BOTH)
        flight.backward(_recomputed(flight, trial.params["reentrant"]))
        return
    # Two of one shape and a shorter one, which come back in the order of neither a queue nor a stack.
    shorter = replace(trial.case, geometry=replace(trial.geometry, max_tokens=-(-trial.geometry.max_tokens // 2)))
    scenes = [trial.scene.reseeded(step, case) for step, case in enumerate((trial.case, trial.case, shorter))]
    flights = [new_flight(trial, subject, exact_batch(scene), BOTH) for scene in scenes]
    for flight in flights:
        flight.dispatch()
        flight.combine()
    for flight in (flights[1], flights[0], flights[2]):
        flight.backward()
        flight.recheck()


def _recomputed(flight: Flight, reentrant: bool) -> Tensor:
    # A combine's rows are the gate's own leaves, so they are laid out once.
    repeats_dispatch = flight.trial.declared.kind == "transport"
    if not repeats_dispatch:
        flight.dispatch()

    def block(one: Tensor) -> Tensor:
        if repeats_dispatch:
            flight.dispatch()
        # The last step saves a tensor, so every rank starts its recompute at the same point.
        return flight.combine() * one

    one = torch.ones((), dtype=torch.bfloat16, device=flight.trial.device, requires_grad=reentrant)
    with checkpoint.set_checkpoint_early_stop(False):
        out: Tensor = checkpoint.checkpoint(block, one, use_reentrant=reentrant, preserve_rng_state=True)
    return out
