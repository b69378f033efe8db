"""Is the activation SiLU, and its derivative SiLU's, at every gate value that matters?"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from epgate.gates.core.call import Call
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.check import Bounded, NotMeasured
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance
from epgate.gates.experts.diagonal import diagonal_batch, width
from epgate.gates.inputs.routing import routes_of
from epgate.gates.inputs.sizes import model_widths, small
from epgate.oracles.activations.swiglu import silu, silu_slope
from epgate.oracles.interval import SATURATED, Interval
from epgate.subjects.protocols import ceil_div

TOKENS = 128  # in the world


def cases(builder: CaseBuilder) -> Iterator[Case]:
    if builder.geometry.hidden > 1:
        yield builder.case("a sample of gate values", None, model_widths(builder, 24 * builder.world))
    yield builder.case("every gate value", None, small(builder, ceil_div(TOKENS, builder.world)), every=True)


def gate_values() -> Tensor:
    """Every BF16 number from 1/256 to 256 in both signs, zero, and powers of two that are tiny or huge; shuffled."""
    dense = torch.arange(119 << 7, 135 << 7, dtype=torch.int16).view(torch.bfloat16).double()
    sizes = torch.cat([dense, 2.0 ** torch.arange(-40.0, 41, 4, dtype=torch.float64)])
    values = torch.cat([sizes, -sizes[sizes <= 256], sizes[:1] * 0])
    return values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))]


def run(context: RankContext) -> None:
    instance, count = Instance(context), width(context.geometry)
    if not count:
        raise NotMeasured("a gate and an up value need a column each, and H is 1")
    routes, values = routes_of(context.spec), gate_values()
    shape = len(routes.ids), count
    for start in range(0, len(values) if context.params.get("every") else 1, shape[0] * count):
        gates = values[(start + torch.arange(shape[0] * count)) % len(values)].view(shape)
        x = torch.stack([gates, torch.ones_like(gates)], dim=1)
        batch = diagonal_batch(context.geometry, routes, x, torch.ones(len(x)), torch.ones(3, count))
        call = instance.call(batch, context.params.get("wants", False)).run(oracle=False)
        gates = gates[call.span]
        act, slope = (curve(Interval(gates, 0 * gates)) for curve in (silu, silu_slope))
        value = Bounded(act.value, (act.largest - act.value.abs()).masked_fill(gates >= SATURATED, 0.0))
        _compare(call, "experts", "SiLU", call.out[:, :count], gates, value)
        if (d_x := call.results.get("x")) is not None:
            _compare(call, "backward", "the gradient of the up value", d_x[:, count : 2 * count], gates, value)
            _compare(
                call,
                "backward",
                "the derivative of SiLU",
                d_x[:, :count],
                gates,
                Bounded(slope.value, slope.largest - slope.value.abs()),
            )
        context.tick()


def _compare(call: Call[Any], stage: str, what: str, got: Tensor, gates: Tensor, want: Bounded) -> None:
    call.check.output(got)
    call.check.near(stage, what, got, want, lambda at: f"gate {float(gates[at]):g}, with up 1")
