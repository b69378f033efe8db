"""Is the activation SiLU, and its derivative SiLU's, at every gate value that matters?"""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import NotMeasured, RankContext
from epgate.gates.experts.bench import Bench, Call
from epgate.gates.experts.diagonal import diagonal_problem, width
from epgate.gates.experts.sizes import own_case, small
from epgate.oracles.experts import SATURATED, silu, silu_slope

TOKENS = 128  # in the world


def cases(setting: CaseBuilder) -> Iterator[Case]:
    tokens = -(-TOKENS // setting.world)
    if setting.geometry.hidden > 1:
        yield own_case(setting, "a sample of gate values")
    yield setting.case("every gate value", None, small(setting, tokens), every=True)


def gate_values() -> Tensor:
    """Every BF16 number from 1/256 to 256 in both signs, zero, and powers of two that are tiny or huge; shuffled."""
    dense = torch.arange(119 << 7, 135 << 7, dtype=torch.int16).view(torch.bfloat16).double()
    sizes = torch.cat([dense, 2.0 ** torch.arange(-40.0, 41, 4, dtype=torch.float64)])
    values = torch.cat([sizes, -sizes[sizes <= 256], sizes[:1] * 0])
    return values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))]


def run(trial: RankContext, wants: Collection[str] = ()) -> None:
    bench, count = Bench(trial), width(trial.geometry)
    if not count:
        raise NotMeasured("a gate and an up value need a column each, and H is 1")
    routes, values = bench.routes(), gate_values()
    shape = len(routes.ids), count
    for start in range(0, len(values) if trial.params.get("every") else 1, shape[0] * count):
        gates = values[(start + torch.arange(shape[0] * count)) % len(values)].view(shape)
        x = torch.stack([gates, torch.ones_like(gates)], dim=1)
        call = Call(bench, diagonal_problem(bench, routes, x, torch.ones(len(x)), torch.ones(3, count)), wants)
        _judge(call, "experts", "SiLU", call.forward().out[:, :count], gates, *silu(gates))
        if wants and (d_x := call.backward().gradient("x")) is not None:
            _judge(call, "backward", "the gradient of the up value", d_x[:, count : 2 * count], gates, *silu(gates))
            _judge(call, "backward", "the derivative of SiLU", d_x[:, :count], gates, *silu_slope(gates), slope=True)
        trial.tick()


def _judge(
    call: Call, stage: str, what: str, got: Tensor, gates: Tensor, exact: Tensor, slack: Tensor, slope: bool = False
) -> None:
    gates, exact, slack = gates[call.span], exact[call.span], slack[call.span]
    if not slope:
        slack = slack.masked_fill(gates >= SATURATED, 0.0)
    call.check.output(got)
    call.check.near(stage, what, got, exact, slack, lambda at: f"gate {float(gates[at]):g}, with up 1")
