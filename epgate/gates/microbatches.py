"""Are gradients right when other forward passes come before the backward, and under activation recompute?"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils import checkpoint

from epgate.gates.batch import exact_batch
from epgate.gates.case import Case, Setting
from epgate.gates.flight import BOTH, Flight
from epgate.gates.round_trip import new_flight
from epgate.gates.trial import Trial


def cases(setting: Setting) -> Iterator[Case]:
    yield setting.case("two forwards, then their backwards", how="queued")
    yield setting.case("recompute", how="recompute", reentrant=False)
    if setting.routing == "balanced":
        yield setting.case("reentrant recompute", how="recompute", reentrant=True)


def run(trial: Trial) -> None:
    subject = trial.open()
    flights = [new_flight(trial, subject, exact_batch(trial.scene.reseeded(step)), BOTH) for step in range(2)]
    if trial.params["how"] == "recompute":
        flights[0].backward(_recomputed(flights[0], trial.params["reentrant"]))
        return
    for flight in flights:
        flight.dispatch()
        flight.combine()
    for flight in flights:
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
