"""Do replica gradients reach home exactly once, and are the slots clear for the next microbatch?"""

from collections.abc import Callable, Iterator
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from epgate.gates.batch import Batch
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.check import axes
from epgate.gates.core.context import Abandoned, RankContext
from epgate.gates.flight import BOTH
from epgate.gates.redundant.flights import Stepwise, Whole, require_slot_use
from epgate.gates.redundant.inputs import forcing, sized, wired, wired_batch
from epgate.gates.redundant.loaded import PROJECTIONS, Loaded
from epgate.oracles.wired import Wired

START = 3.0  # in the home rows before the first backward, which must add to it


def cases(setting: CaseBuilder) -> Iterator[Case]:
    for draw in setting.draws(1):
        yield sized(setting, f"draw {draw.number}", draw)
    if setting.routing == "skewed":
        yield sized(setting, "two layers, then one more microbatch under activation recompute", layers=True)
        yield sized(setting, "frozen input and router", wants=())


class Ledger:
    """A trainable layer, and what its home rows' gradients must hold by now."""

    def __init__(self, trial: RankContext, subject: object, experts: Wired) -> None:
        self.trial, self.experts = trial, experts
        self.loaded = Loaded(trial, subject, experts.weights, trainable=True)
        self.due: dict[int, list[Tensor]] = {}
        for expert, row in self.loaded.rows(self.loaded.home, "grad_rows").items():
            self.due[expert] = [torch.full(part.shape, START, dtype=torch.float64) for part in row]
            for part in row:
                part.data.add_(START)

    def backward(self, flight: Whole) -> None:
        flight.backward()
        batch, check, loaded = flight.batch, self.trial.check, self.loaded
        for expert, row in loaded.rows(loaded.home, "grad_rows").items():
            tokens, slots = np.nonzero(batch.routes.ids == expert)
            d_y = batch.grad(tokens, slots) * batch.weights[tokens, slots][:, None]
            steps = self.experts.weight_gradient(batch.x(tokens, slots), expert, d_y)
            for name, got, due, step in zip(PROJECTIONS, row, self.due[expert], steps, strict=True):
                what = f"the {name} gradient of expert {expert}, which has {len(tokens)} routes,"
                due += step
                check.near("backward", what, got, due, 0.0, axes("row", "column"), explain=_how(got, due, step))
        for number, row in loaded.rows(loaded.slot_rows, "grad_rows").items():
            for name, got in zip(PROJECTIONS, row, strict=True):
                cleared = f"the {name} gradient of slot {number - loaded.slot_rows.start} is not zero after backward"
                check.that("backward", not got.any(), f"{cleared}, so the next microbatch would send it home again")


def _how(got: Tensor, due: Tensor, step: Tensor) -> Callable[[Tensor], str]:
    def explain(_: Tensor) -> str:
        if not step.any():
            return "Nothing flowed to this expert, so its gradient must not change"
        share = float(((got.detach().cpu() - due + step) * step).sum() / step.square().sum())
        hint = "was lost" if share < 0.99 else "was added twice" if share > 1.01 else "is wrong"
        return f"It grew by {share:.2f} times this microbatch's gradient: a replica's part {hint}"

    return explain


def _recomputed(loaded: Loaded, batch: Batch) -> Whole:
    """A forward whose backward gets a second pass's activations. Importing `torch.utils.checkpoint` takes seconds."""
    first, saved, numbers = Whole(loaded, batch, BOTH), list[Tensor](), count()
    with saved_tensors_hooks(lambda _: next(numbers), saved.__getitem__):
        first.combine()
    with saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), lambda _: torch.empty(0)):
        Whole(loaded, batch, BOTH).combine()
    wanted = next(numbers)
    changed = f"recomputing saved {len(saved)} tensors for backward, where the first pass saved {wanted}"
    if not loaded.trial.check.that("backward", len(saved) == wanted, changed):
        raise Abandoned
    return first


def run(trial: RankContext) -> None:
    subject, scene, wants = trial.open(), trial.scene, trial.params.get("wants", BOTH)
    ledger = Ledger(trial, subject, wired(scene))
    flights = [Stepwise(ledger.loaded, wired_batch(scene, ledger.experts), wants).fly()]
    if trial.params.get("layers"):
        # Where layers share their slots, the first layer's copies are gone by the time of its backward.
        later = Ledger(trial, subject, wired(scene, 1))
        flights.append(Stepwise(later.loaded, wired_batch(scene, later.experts, forcing(scene)), wants).fly())
        later.backward(flights[1])
    ledger.backward(flights[0])
    trial.tick()
    trial.check.step = 1
    batch = wired_batch(scene.reseeded(1), ledger.experts, forcing(scene))
    if trial.params.get("layers"):
        ledger.backward(_recomputed(ledger.loaded, batch))
    elif not flights[0].groups.slots_used:
        flights.append(Stepwise(ledger.loaded, batch, wants).fly())
        ledger.backward(flights[1])
    require_slot_use(trial, flights)
