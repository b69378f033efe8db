"""Cases and batches for subjects that bring their own experts."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates import fields
from epgate.gates.batch import Batch, routes_of
from epgate.gates.core.case import Case, CaseBuilder, InputSpec, RoutingSample
from epgate.gates.routing import Ints, Routes
from epgate.oracles.wired import Wired

MOST_WEIGHTS = 2**24  # in one layer, over all ranks; with copies and FP32 gradients each costs about 25 bytes
GRADIENT_COLUMNS = 8  # non-zero in a token's output gradient, so that no sum in backward outgrows BF16


def sized(
    setting: CaseBuilder,
    label: str,
    draw: RoutingSample | None = None,
    sizes: dict[str, int] | None = None,
    **params: Any,
) -> Case:
    """A case whose intermediate size is scaled down until a layer fits. The plan and the routes do not depend on it.

    Its `notes` go into the receipt when a layer is loaded.
    """
    case = setting.case(label, draw, sizes, **params)
    geometry, step = case.geometry, math.lcm(8, setting.declared.limits.intermediate_multiple)
    most = max(step, MOST_WEIGHTS // (3 * geometry.experts * geometry.hidden) // step * step)
    if geometry.intermediate <= most:
        return case
    notes = [*params.get("notes", ()), f"intermediate scaled down from {geometry.intermediate} to {most}"]
    return replace(case, geometry=replace(geometry, intermediate=most), params={**params, "notes": notes})


def scaled_down(setting: CaseBuilder, label: str, most: dict[str, int], **params: Any) -> Case:
    """A case that caps these sizes of the geometry, and says so."""
    asked = vars(setting.geometry)
    sizes = {name: size for name, size in most.items() if size < asked[name]}
    notes = [f"{name} scaled down from {asked[name]} to {size}" for name, size in sizes.items()]
    return sized(setting, label, sizes=sizes, notes=notes, **params)


def intermediate(setting: CaseBuilder, wanted: int) -> int:
    """The nearest intermediate size at or above `wanted` that the subject's declared limits allow."""
    step = setting.declared.limits.intermediate_multiple
    return -(-wanted // step) * step


def routes_named(scene: InputSpec, routing: str, number: int = 0, tokens: int | None = None) -> Routes:
    """A built-in routing in place of the case's own, perhaps with another number of tokens."""
    geometry = scene.case.geometry
    geometry = geometry if tokens is None else replace(geometry, max_tokens=tokens)
    return routes_of(replace(scene, case=replace(scene.case, geometry=geometry, draw=RoutingSample(routing, number))))


def forcing(scene: InputSpec) -> Routes:
    """Every token to the same K neighbouring experts, which no plan can balance without slots."""
    return routes_named(scene, "hot-expert", scene.seed % 2)


def dense(scene: InputSpec, experts: Tensor) -> tuple[Tensor, Tensor]:
    """Normal weights, [n,2I,H] and [n,H,I]. Every sum is inexact, so a change of order shows."""
    hidden, intermediate = scene.case.geometry.hidden, scene.case.geometry.intermediate
    values = np.empty((len(experts), 3 * intermediate, hidden), np.float32)
    for expert, into in zip(experts.tolist(), values, strict=True):
        np.random.default_rng([scene.seed, expert]).standard_normal(dtype=np.float32, out=into)
    w_gate_up, w_down = (torch.from_numpy(values) * hidden**-0.5).bfloat16().split(2 * intermediate, dim=1)
    return w_gate_up.contiguous(), w_down.mT.contiguous()


def wired(scene: InputSpec, layer: int = 0) -> Wired:
    geometry = scene.case.geometry
    return Wired.draw(8 * scene.seed + layer, geometry.experts, geometry.hidden, geometry.intermediate)


def wired_batch(scene: InputSpec, experts: Wired, routes: Routes | None = None, nan_every: int = 0) -> Batch:
    """Tokens on which `experts` are exact, with the logical top-k answer for every route, forward and backward."""
    routes = routes or routes_of(scene)
    hidden = scene.case.geometry.hidden
    powers = np.random.default_rng([scene.seed, 2]).integers(-1, 2, routes.ids.shape)
    weights = torch.from_numpy(np.exp2(powers).astype(np.float32))
    everyone = np.arange(len(routes.ids))
    rows = fields.integers(4 * scene.seed, hidden, 2)(everyone, 0 * everyone)
    skipped = (np.arange(hidden) + everyone[:, None]) % -(-hidden // GRADIENT_COLUMNS) > 0
    signs = rows.flip(1).sign_().masked_fill_(torch.from_numpy(skipped), 0)
    rows[:, ::2].abs_()
    if nan_every:
        rows[::nan_every] = float("nan")

    def x(tokens: Ints, _: Ints) -> Tensor:
        return rows.index_select(0, torch.from_numpy(tokens))

    def grad(tokens: Ints, _: Ints) -> Tensor:
        return signs.index_select(0, torch.from_numpy(tokens))

    def outputs(tokens: Ints, slots: Ints) -> Tensor:
        return experts.forward(x(tokens, slots), torch.from_numpy(routes.ids[tokens, slots]))

    def row_grads(tokens: Ints, slots: Ints) -> Tensor:
        d_y = grad(tokens, slots) * weights[tokens, slots][:, None]
        return experts.input_gradient(x(tokens, slots), torch.from_numpy(routes.ids[tokens, slots]), d_y)

    return Batch(routes, weights, x, outputs, grad, row_grads, literal=True)
