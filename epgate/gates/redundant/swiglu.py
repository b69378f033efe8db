"""On weights that reach the curve of SiLU, do the output and every gradient match the unsharded layer?"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from epgate.gates import fields
from epgate.gates.batch import routes_of
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.check import axes
from epgate.gates.core.context import Abandoned, RankContext
from epgate.gates.redundant.flights import forward
from epgate.gates.redundant.inputs import scaled_down
from epgate.gates.redundant.loaded import PROJECTIONS, Loaded
from epgate.gates.redundant.unsharded import Unsharded
from epgate.gates.routing import Routes
from epgate.oracles import bounds

TAPS = 16  # non-zero weights in a row of gate or up
# Roundings to BF16 that a term may meet. Forward: the sigmoid, SiLU, the product with up, the weighted row, and one
# rank's partial sum. Backward has the gradient of each of those, and may add a token's slots in BF16.
FORWARD, BACKWARD = 5, 10


def cases(setting: CaseBuilder) -> Iterator[Case]:
    # The FP64 layer is dear, so it gets few experts.
    experts = setting.experts(2 * max(setting.world, setting.geometry.top_k))
    yield scaled_down(setting, "curved experts", {"experts": experts})


def _curved(trial: RankContext, experts: Tensor) -> tuple[Tensor, Tensor]:
    """On small whole numbers, gate and up are exact halves, and each output is one activation times one weight."""
    hidden, intermediate = trial.geometry.hidden, trial.geometry.intermediate
    w_gate_up = np.zeros((len(experts), 2 * intermediate, hidden), np.float32)
    w_down = np.zeros((len(experts), hidden, intermediate), np.float32)
    for expert, gate_up, down in zip(experts.tolist(), w_gate_up, w_down, strict=True):
        rng, taps = np.random.default_rng([trial.seed, expert]), (2 * intermediate, TAPS)
        np.put_along_axis(gate_up, rng.integers(hidden, size=taps), rng.integers(2, size=taps) - 0.5, axis=1)
        down[np.arange(hidden), rng.integers(intermediate, size=hidden)] = 2.0 ** rng.integers(-2, 2, hidden)
    return torch.from_numpy(w_gate_up).bfloat16(), torch.from_numpy(w_down).bfloat16()


def _world(trial: RankContext, routes: Routes) -> Unsharded:
    everyone, hidden = np.arange(len(routes.ids)), trial.geometry.hidden
    x, grad = (fields.integers(trial.seed + n, hidden, 2)(everyone, 0 * everyone) for n in range(2))
    weights = torch.from_numpy(np.random.default_rng(trial.seed).uniform(0.1, 1.5, routes.ids.shape)).float()
    return Unsharded(x, torch.from_numpy(routes.ids), weights, grad, partial(_curved, trial))


def _forward(loaded: Loaded, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    out: Tensor = loaded.trial.call("combine", forward, loaded.subject, loaded.layer, x, ids, weights)
    if not loaded.trial.check.tensor("combine", "the output", out, x.shape, torch.bfloat16):
        raise Abandoned
    return out


def run(trial: RankContext) -> None:
    check, geometry, limits, routes = trial.check, trial.geometry, trial.declared.limits, routes_of(trial.scene)
    whole, mine = _world(trial, routes), routes.span(trial.rank)
    loaded = Loaded(trial, trial.open(), whole.source, trainable=limits.backward)
    x, ids, weights = whole.inputs(mine, trial.device)
    out = _forward(loaded, x.requires_grad_(limits.backward), ids, weights.requires_grad_(limits.backward))
    value, size = whole.of_tokens(mine)
    sums = geometry.hidden + 2 * geometry.intermediate + routes.ids.size
    # A subject that adds the slots in BF16 declares so.
    additions = geometry.top_k if trial.declared.reduction == "bf16_by_expert" else 0
    slack = size.out * bounds.growth(bf16=FORWARD + additions, fp32=sums)
    check.near("experts", "the output", out, value.out, slack, axes("token", "column"))
    if limits.deterministic:
        again = _forward(loaded, x.detach(), ids, weights.detach())
        check.bits("combine", "the output of a rerun", again, out.detach(), axes("token", "column"))
    if not limits.backward:
        return
    trial.call("backward", torch.autograd.backward, out, whole.grad[mine].to(trial.device))
    for name, leaf, exact, magnitude, roundings in (
        ("x", x, value.d_x, size.d_x, BACKWARD + geometry.top_k),
        ("the routing weights", weights, value.d_weights, size.d_weights, FORWARD),
    ):
        found, what = leaf.grad, f"the gradient of {name}"
        if check.that("backward", found is not None, f"{name} got no gradient") and found is not None:
            slack = magnitude * bounds.growth(bf16=roundings, fp32=sums)
            check.near("backward", what, found, exact, slack, axes("token", "column"))
    value, size = whole.of_experts(loaded.home)
    for expert, row in loaded.rows(value.d_down, "grad_rows").items():
        exacts, magnitudes = ((*layer.d_gate_up[expert].chunk(2), layer.d_down[expert]) for layer in (value, size))
        for name, got, exact, magnitude in zip(PROJECTIONS, row, exacts, magnitudes, strict=True):
            slack = magnitude * bounds.growth(bf16=BACKWARD, fp32=sums)
            check.near("backward", f"the {name} gradient of expert {expert}", got, exact, slack, axes("row", "column"))
