"""Dense batches of small whole numbers that lose nothing when activations are quantised to E4M3.

As in `experts.whole`, a sparse layer lies under dense weights that cancel between twins. Besides, each group that is
quantised together has an anchor: a place whose value, 7 times a power of two, is the group's largest. Every recipe
then takes a power of two for its scale, and E4M3 holds the rest. Anchors differ between groups and tokens, and so do
those scales. No dense weight reads an anchor, so every partial sum stays within a 13-bit accumulator.

Only SiLU and GELU can give an anchor exactly. With another activation every open channel has the same magnitude, so
whatever a program makes of that one number scales an expert's whole output, and twins still cancel.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.case import InputSpec
from epgate.gates.core.chunks import Ints, moved
from epgate.gates.experts.batch import ExpertBatch, Wiring, remembered, tabled
from epgate.gates.experts.form import formula, power_above, power_below
from epgate.gates.experts.steps import Steps
from epgate.gates.experts.twins import Projection, Twins, random_signs
from epgate.gates.inputs import rows
from epgate.gates.inputs.batch import from_a_file
from epgate.gates.inputs.routing import Routes
from epgate.gates.quantised.encoding import LEVELS, Spread
from epgate.oracles.activations.formula import IDENTITY, Formula
from epgate.oracles.experts import OUT
from epgate.oracles.formats import QUANTISED_FORMATS
from epgate.oracles.interval import SATURATED, Interval
from epgate.oracles.quantised import E4M3_STEP
from epgate.subjects.protocols import Geometry

_WEIGHTS = np.array([0, 1, 2, -1, -2], np.float32)  # powers of two, which may come before the quantisation or after
_ANCHOR = 56.0  # the least, in steps of x. Times the least gate, it tops any other channel's 6 x 6


class _Anchored:
    """An axis of anchors and twins. It has one anchor in each group, and one more if the twins would be odd."""

    def __init__(self, size: int, group: int, rng: np.random.Generator, signed: bool) -> None:
        starts = np.arange(0, size, group)
        anchors = starts + rng.integers(0, np.minimum(group, size - starts))
        if (size - len(anchors)) % 2:
            anchors = np.append(anchors, rng.choice(np.setdiff1d(np.arange(size), anchors)))
        rest = np.setdiff1d(np.arange(size), anchors)
        self.anchors, signs = anchors, random_signs(rng, len(rest)) ** signed
        self.twins = Twins(len(rest), True, signs, rng)
        self.first_twins, self.signs = rest[: self.twins.count], signs
        self._order = rows.anywhere(torch.from_numpy(np.argsort(np.concatenate([rest, anchors]))))

    def placed(self, twins: Tensor, axis: int = -1, anchors: Tensor | None = None) -> Tensor:
        """Values for all the twins and for the anchors, by default zeros, each in its place."""
        shape = list(twins.shape)
        shape[axis] = len(self.anchors)
        joined = torch.cat([twins, twins.new_zeros(shape) if anchors is None else anchors], dim=axis)
        return joined.index_select(axis, self._order(twins.device))


def has_lossless_batch(geometry: Geometry) -> bool:
    """Twins need room beside the anchors, and a shifted up value must be able to reach zero."""
    up = formula(geometry).up
    return min(geometry.hidden, geometry.intermediate) >= 3 and not (up and up.exact.most < up.exact.shift)


def passes_anchors(curves: Formula) -> bool:
    return curves.up is IDENTITY and curves.gate.exact.power == 1 and bool(curves.gate.exact.least)


def open_channel(curves: Formula) -> tuple[float, ...]:
    """A gate value past every bend, and an up value if there is one: the least that a twin pair gives."""
    if curves.up is None:
        return (2.0,)
    gate = power_above(max(2 * SATURATED, curves.gate.exact.least, 2 * curves.gate.bend))
    up = curves.up.exact
    return gate, up.shift or (power_above(up.least) if up.least else power_below(min(up.most / 2, 1.0)))


def _drift(curves: Formula) -> float:
    """How far an open channel's activation may be from its value, quantisation included, as a share of it."""
    gate, *up = (Interval(torch.tensor(value).double(), torch.zeros(())) for value in open_channel(curves))
    act = curves.gate.value(gate) * curves.up.value(up[0]) if curves.up else curves.gate.value(gate)
    ends = torch.stack([act.value - act.slack, act.value + act.slack])
    mantissa, exponent = torch.frexp(ends)
    # Under a power of two it goes to the nearest code, unless the OCP rule saturates it.
    codes = torch.ldexp((mantissa * 16).round() / 16, exponent)
    moves = torch.cat([ends, codes, ends * (1 - E4M3_STEP * (mantissa.max() > 7 / 8))]) / act.value - 1
    return float(moves.abs().max())


def lossless_batch(spec: InputSpec, routes: Routes, steps: Steps) -> ExpertBatch:
    """Of the `steps`, those of x, the down projection and the routing weights count."""
    geometry, rng, seed = spec.geometry, np.random.default_rng([spec.seed, 42]), 8 * spec.seed
    group, experts = QUANTISED_FORMATS[geometry.format].activation_group or geometry.hidden, geometry.experts
    columns, channels = (
        _Anchored(geometry.hidden, group, rng, True),
        _Anchored(geometry.intermediate, group, rng, False),
    )
    across, along, curves = columns.twins, channels.twins, formula(geometry)
    exact, on_input, opened = passes_anchors(curves), geometry.weight_on_input, open_channel(curves)
    source, wires = steps.source(geometry), np.arange(max(across.count, along.count))
    channel, biases = np.broadcast_to(wires % along.count, (experts, len(wires))), []

    def wired_columns() -> Ints:
        return rng.permuted(np.tile(wires % across.count, (experts, 1)), axis=1)

    def projection(number: int, value: float) -> Projection:
        """0 is the gate, and 1 up."""
        signs = random_signs(rng, experts, along.count) ** bool(number)
        biased = rng.integers(0, 2, signs.shape)
        # Past a bend only a channel at zero shows a small error. There a bias takes the wire's place.
        shut = (rng.random(signs.shape) < 0.25) & (not exact and not (number and curves.up and curves.up.exact.shift))
        bias = signs * biased * value * (exact | shut)
        biases.append(channels.placed(along.spread(torch.from_numpy(bias).bfloat16(), -1)))
        wiring = channel[:, : along.count], wired_columns()[:, : along.count], signs * ~shut
        return Projection((along, across), *wiring, value / 2 / source, seed + number)

    first = [projection(number, value) for number, value in enumerate(opened)]
    down = Projection(
        (across, along), wired_columns(), channel, random_signs(rng, *channel.shape), steps.down, seed + 2
    )
    # An anchor channel's gate reads one twin, and its up value an anchor column.
    reads = rng.integers(0, across.count, (experts, len(channels.anchors)))
    anchor_wires = [
        (columns.first_twins[reads], columns.signs[reads]),
        (rng.choice(columns.anchors, reads.shape), random_signs(rng, *reads.shape)),
    ]

    def stacks(dense: bool, some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
        parts = [channels.placed(columns.placed(part(some, device, dense)), 1) for part in first]
        for part, value, (column, sign) in zip(parts, opened, anchor_wires, strict=True) if exact else ():
            flat = (np.arange(len(some))[:, None] * part.shape[1] + channels.anchors) * part.shape[2] + column[some]
            part.view(-1)[moved(flat.ravel(), device)] = moved(sign[some].ravel() * value / 2 / source, device).to(part)
        return torch.cat(parts, dim=1), _with_anchor_rows(columns, channels.placed(down(some, device, dense)))

    sizes = rows.picked(seed + 3, across.count, torch.tensor([1.0, 2.0 if exact else -1.0]) * steps.x)
    anchors = rows.picked(seed + 4, len(columns.anchors), _ANCHOR * steps.x * 2.0 ** torch.arange(LEVELS))

    def x(tokens: Tensor, slots: Tensor) -> Tensor:
        return columns.placed(across.spread(sizes(tokens, slots), -1), anchors=anchors(tokens, slots))

    weights = rng.choice(_WEIGHTS, routes.ids.shape, p=[0.04, 0.4, 0.3, 0.16, 0.1])
    if on_input:  # a negative weight would shut the gate; beside a bias or a bend, another size would not be held
        weights = np.abs(weights) if exact and not geometry.bias else np.ones_like(weights)
    unit = 2 * float(np.prod(opened)) * steps.down
    down_bias = rng.integers(-5, 6, (experts, geometry.hidden)) * (unit if exact else steps.down)
    return ExpertBatch(
        routes=routes,
        weights=torch.from_numpy(weights * np.float32(steps.weights)),
        x=x,
        grad=x,
        experts=remembered(partial(stacks, True), geometry),
        biases=tabled(torch.cat(biases, dim=1), torch.from_numpy(down_bias)) if geometry.bias else None,
        gated=geometry.activation.gated,
        wiring=Wiring(
            remembered(partial(stacks, False), geometry),
            {OUT: unit * (1.0 if on_input else steps.weights)},
            frozenset(() if exact else [OUT]),
        ),
        encoding=Spread(spec.seed),
        drift=0.0 if exact else _drift(curves),
        literal=from_a_file(spec),
    )


def _with_anchor_rows(columns: _Anchored, down: Tensor) -> Tensor:
    """The output needs no anchors, so their columns repeat others."""
    return columns.placed(down, 1, down[:, torch.arange(len(columns.anchors), device=down.device) % down.shape[1]])
