"""Are the activation and its slopes the formula's, at every gate and up value that matters?"""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from epgate.gates.core.call import Call
from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.check import Bounded, NotMeasured
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance
from epgate.gates.experts.diagonal import diagonal_batch, pairs_of, width
from epgate.gates.experts.form import formula
from epgate.gates.experts.lookalike import rule_out_lookalike
from epgate.gates.inputs.batch import Batch
from epgate.gates.inputs.routing import routes_of
from epgate.gates.inputs.sizes import model_widths, small
from epgate.gates.quantised.stacks import quantises_activations
from epgate.gates.quantised.values import sweeping_batch
from epgate.oracles.activations.formula import IDENTITY, Formula
from epgate.oracles.interval import Interval
from epgate.subjects.protocols import ceil_div

TOKENS = 128  # in the world
DECODING_CALLS = 4  # of one token a rank, for which a kernel often has another path
SMALL_LIMIT = 1.5  # at 7 or 10, clamping before SiLU and after it differ by less than BF16 resolves


def cases(builder: CaseBuilder) -> Iterator[Case]:
    if builder.geometry.hidden > 1:
        yield builder.case("a sample of gate values", None, model_widths(builder, 24 * builder.world))
    case = builder.case("every gate value", None, small(builder, ceil_div(TOKENS, builder.world)), every=True)
    yield case
    if not quantises_activations(builder.geometry):  # there `codes` has such calls
        yield builder.case("gate values while decoding", None, small(builder, 1), calls=DECODING_CALLS, serving=True)
    if (activation := builder.geometry.activation).limit not in (None, SMALL_LIMIT):
        yield replace(
            case,
            label=f"geometry.activation.limit = {SMALL_LIMIT}",
            geometry=replace(case.geometry, activation=replace(activation, limit=SMALL_LIMIT)),
            params={"every": True, "may_refuse": True},
        )


def gate_values() -> Tensor:
    """Every BF16 number from 1/256 to 256 in both signs, zero, and powers of two that are tiny or huge; shuffled."""
    dense = torch.arange(119 << 7, 135 << 7, dtype=torch.int16).view(torch.bfloat16).double()
    sizes = torch.cat([dense, 2.0 ** torch.arange(-40.0, 41, 4, dtype=torch.float64)])
    values = torch.cat([sizes, -sizes[sizes <= 256], sizes[:1] * 0])
    return values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))]


def _pairs(curves: Formula) -> Tensor:
    """[n,2]: each gate value with one up value, and, if up has a curve too, each up value with some gate."""
    gates = gate_values()
    if curves.up is None or curves.up is IDENTITY:
        return torch.stack([gates, torch.ones_like(gates)], dim=1)
    turn = torch.arange(len(gates))
    ups = gates.where(gates <= 256, gates * (1 - 2 * (turn % 2)))
    # Inside the bend and past it, in both signs.
    beside = [
        (torch.tensor(parts).double() * curve.bend).bfloat16().double()[turn % len(parts)]
        for curve, parts in ((curves.up, (0.5, 0.5, 3.0, -0.75, -3.0)), (curves.gate, (0.5, 2.0, -0.125)))
    ]
    return torch.stack([gates, beside[0], beside[1], ups], dim=1).view(-1, 2)


def batches(spec: InputSpec) -> Iterator[Batch]:
    geometry, params, routes = spec.geometry, spec.case.params, routes_of(spec)
    if quantises_activations(geometry):  # then x cannot hold every value, and the oracle has the bounds
        yield sweeping_batch(spec, routes)
        return
    if not (count := width(geometry)):
        return
    values, tokens = _pairs(formula(geometry)), len(routes.ids)
    starts = range(0, len(values), tokens * count)
    for start in starts if params.get("every") else starts[: params.get("calls") or 1]:
        x = values[(start + torch.arange(tokens * count)) % len(values)].view(tokens, count, 2).mT
        yield diagonal_batch(geometry, routes, x, torch.ones(tokens), torch.ones(3, count))


def run(context: RankContext) -> None:
    if not (width(context.geometry) or quantises_activations(context.geometry)):
        raise NotMeasured("a gate and an up value need a column each, and H is 1")
    _sweep(context, batches(context.spec))


def run_on(context: RankContext, batch: Batch) -> None:
    _sweep(context, [batch])


def _sweep(context: RankContext, batches: Iterable[Batch]) -> None:
    # A kernel may be built for its model's limit, if it says so.
    with context.right_or_refused(context.case.label) if context.params.get("may_refuse") else nullcontext():
        instance = Instance(context)
        for batch in batches:
            if quantises_activations(context.geometry):
                instance.call(batch).run()
            else:
                _judge(instance.call(batch, context.params.get("wants", False)).run(oracle=False))
            context.tick()


def _judge(call: Call[Any]) -> None:
    count, curves, name = width(call.geometry), formula(call.geometry), call.geometry.activation.name
    at, x = call.intact, pairs_of(call)
    value, by_gate, by_up = _expected(curves, x[:, 0], x[:, 1])
    _compare(call, "experts", name, call.out[at, :count], x, value)
    if not call.context.params.get("calls"):  # one token has too few values to tell
        rule_out_lookalike(call, curves, x[:, 0])
    if (d_x := call.results.get("x")) is not None:
        if by_up:
            _compare(call, "backward", f"the slope of {name} in up", d_x[at, count : 2 * count], x, by_up)
        _compare(call, "backward", f"the slope of {name}" + " in the gate" * bool(by_up), d_x[at, :count], x, by_gate)


def _expected(curves: Formula, gates: Tensor, ups: Tensor) -> tuple[Interval, Interval, Interval | None]:
    """The activation, and its slopes in the gate and in the up value."""
    gate, up, exact = Interval(gates, 0 * gates), Interval(ups, 0 * ups), curves.gate.exact
    value, slope = curves.gate.value(gate), curves.gate.slope(gate)
    if exact.least and exact.power == 1:
        value = Interval(value.value, value.slack.masked_fill(gates >= exact.least, 0.0))
    if curves.up is None or curves.up is IDENTITY:  # and so 1
        return value, slope, value if curves.up else None
    return value * curves.up.value(up), slope * curves.up.value(up), value * curves.up.slope(up)


def _compare(call: Call[Any], stage: str, what: str, got: Tensor, x: Tensor, want: Interval) -> None:
    def where(at: tuple[int, ...]) -> str:
        gate, up = x[at[0], :, at[1]].tolist()
        return f"gate {gate:g}, with up {up:g}" if call.geometry.activation.gated else f"{gate:g}"

    call.check.output(got)
    call.check.near(stage, what, got, Bounded(want.value, want.slack), where)
