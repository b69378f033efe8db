"""Batches of small whole numbers and dense weights, on which every order and every rounding gives the same answer.

Underneath is a sparse layer: each channel reads one column for its gate and one for its up value, and each column
of the output reads few channels. Gate and up values lie where the activation is exact (see `steps`), so the layer is
a polynomial. Each projection of each expert has a wiring of its own.

Every column and every channel then gets a twin that holds the same value, and every weight that is not wired is +1
or -1, with the opposite sign at each twin. Inside a GEMM these cancel exactly, forward and backward. No input,
activation or weight is zero, so one weight that is misread or left out moves a result by a whole unit.
"""

from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.case import InputSpec
from epgate.gates.core.chunks import Ints
from epgate.gates.experts.batch import ExpertBatch, ExpertWeights, Wiring, remembered, tabled
from epgate.gates.experts.form import formula
from epgate.gates.experts.steps import Steps as Steps
from epgate.gates.experts.twins import Projection, Twins, random_signs
from epgate.gates.inputs import rows
from epgate.gates.inputs.batch import from_a_file
from epgate.gates.inputs.routing import Routes

_WEIGHTS = np.array([0, 1, 2, 3, -1, -2], np.float32)
_INPUT_WEIGHTS = np.array([0, 1, 2, 1, 1, 2], np.float32)  # a negative one would shut the gate
_GRADIENT_COLUMNS = 8  # the most of a token's that get a gradient, twins aside
_TERMS_A_WEIGHT = 12  # that meet in a weight's gradient, on average
_ALL_BITS = np.concatenate([np.arange(129, 256, 2), np.ones(320)])  # one value in six uses all 8 bits


def whole_batch(
    spec: InputSpec,
    routes: Routes,
    steps: Steps | None = None,
    *,
    gradient: Literal["thinned", "sparse", "dense"] = "thinned",
    all_bits: bool = False,
) -> ExpertBatch:
    """The output's gradient is "dense", "sparse" in each token, or "thinned" further where an expert has many rows.

    With `all_bits` some values of every input use all 8 bits. Rounded twins would no longer cancel, so there are none.
    """
    geometry, steps, rng = spec.geometry, steps or Steps(), np.random.default_rng([spec.seed, 12])
    experts, seed = geometry.experts, 8 * spec.seed
    columns = Twins(geometry.hidden, not all_bits, random_signs(rng, geometry.hidden), rng)
    channels = Twins(geometry.intermediate, not all_bits, np.ones(geometry.intermediate, np.float32), rng)
    sizes = torch.from_numpy(_ALL_BITS) if all_bits else torch.tensor([1.0, 2.0])
    on_input, most = geometry.weight_on_input, int(sizes.max())
    wire = most if all_bits else columns.places.shape[1]
    steps = steps.fitted(geometry, most ** (1 + on_input) * wire + geometry.bias * most)
    units, curves = steps.units(geometry, columns.factor, channels.factor), formula(geometry)
    first = [(curve.exact, step) for curve, step in ((curves.gate, steps.gate), (curves.up, steps.up)) if curve]
    # On a plateau there is no slope, so there a third of the channels are wired to 0, in gate and up by turns.
    turn = np.random.default_rng([spec.seed, 26]).integers(0, 3, (experts, channels.count), dtype=np.int8)
    biases = []

    def projection(number: int, step: float) -> Projection:
        """0 is the gate, 1 up and 2 down, which leaves no column and no channel out."""
        wires = np.arange(max(columns.count, channels.count))
        column = rng.permuted(np.tile(wires % columns.count, (experts, 1)), axis=1)
        channel = np.broadcast_to(wires % channels.count, column.shape)
        # Signs go by channel, so that no term of a channel's gradient cancels another.
        values = np.take_along_axis(random_signs(rng, experts, channels.count), channel, axis=1) ** bool(number)
        values = values * rng.choice(_ALL_BITS, values.shape).astype(np.float32) if all_bits else values
        if number == 2:
            return Projection((columns, channels), column, channel, values, step, seed + number)
        if geometry.bias:  # of its wire's sign, so that nothing cancels
            times = rng.choice(_ALL_BITS, turn.shape) if all_bits else rng.integers(0, 2, turn.shape) * columns.factor
            bias = np.sign(values[:, : channels.count]) * times * step * steps.source(geometry)
            biases.append(channels.spread(torch.from_numpy(bias).bfloat16(), -1))
        if not first[number][0].power:
            values = values * (np.take_along_axis(turn, channel, axis=1) != number)
        kept = (part[:, : channels.count] for part in (channel, column, values))
        return Projection((channels, columns), next(kept), next(kept), next(kept), step, seed + number)

    parts, down = [projection(number, step) for number, (_, step) in enumerate(first)], projection(2, steps.down)

    def stacks(dense: bool, some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
        return torch.cat([part(some, device, dense) for part in parts], dim=1), down(some, device, dense)

    def with_down_bias() -> ExpertWeights:
        multiples = rng.choice(_ALL_BITS if all_bits else np.arange(1.0, 6), (experts, columns.count))
        bias = multiples * random_signs(rng, *multiples.shape) * units["expert output"]
        return tabled(torch.cat(biases, dim=1), columns.spread(torch.from_numpy(bias).bfloat16(), -1))

    x = rows.picked(seed + 3, columns.count, sizes * steps.x)
    grad = rows.picked(seed + 4, columns.count, sizes * steps.grad)
    # The more rows a token's experts have, the fewer of its columns get a gradient.
    busiest = np.append(routes.rows_by_expert(experts), 1)[routes.ids].max(axis=1, initial=1)
    room = _TERMS_A_WEIGHT * min(columns.count, channels.count) / (busiest if gradient == "thinned" else 1.0)
    marked = np.broadcast_to(
        columns.count if gradient == "dense" else np.minimum(_GRADIENT_COLUMNS, room), len(busiest)
    )
    periods = rows.anywhere(torch.from_numpy(np.ceil(columns.count / marked).astype(np.int32)))

    def sparse_grad(tokens: Tensor, slots: Tensor) -> Tensor:
        period, key = periods(tokens.device)[tokens][:, None], rows.mixed(seed + 5, tokens)[:, None]
        skipped = torch.arange(columns.count, dtype=torch.int32, device=tokens.device) % period != (key >> 1) % period
        values = grad(tokens, slots).masked_fill_(skipped, 0.0)
        return columns.spread(values if gradient == "dense" else values.mul_(1 - 2 * (key & 1)), -1)

    # Inactive slots have weights too, and an active slot of weight zero still has a gradient.
    weights = rng.choice(
        _INPUT_WEIGHTS if on_input else _WEIGHTS, routes.ids.shape, p=[0.04, 0.3, 0.25, 0.2, 0.13, 0.08]
    )
    if all_bits:
        lone = np.arange(geometry.top_k) == rng.integers(0, geometry.top_k, (len(weights), 1))
        weights = (lone * rng.choice(_ALL_BITS, weights.shape)).astype(np.float32)
    return ExpertBatch(
        routes=routes,
        weights=torch.from_numpy(weights * np.float32(steps.weights)),
        x=rows.tabulated(lambda tokens, slots: columns.spread(x(tokens, slots), -1), len(weights), geometry.hidden),
        grad=rows.tabulated(sparse_grad, len(weights), geometry.hidden),
        experts=remembered(partial(stacks, True), geometry),
        biases=with_down_bias() if geometry.bias else None,
        gated=geometry.activation.gated,
        wiring=Wiring(remembered(partial(stacks, False), geometry), units, steps.inexact(geometry)),
        literal=from_a_file(spec),
    )


def covering_batch(spec: InputSpec, routes: Routes) -> ExpertBatch:
    """For routes that give each expert a row or two. Every weight bears on the output and on the gradient of x,
    and no element of a weight's gradient is zero."""
    batch = whole_batch(spec, routes, gradient="dense")
    return replace(batch, weights=batch.weights.abs().clamp(Steps.weights, 2 * Steps.weights))
