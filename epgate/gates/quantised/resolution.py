"""Does the down GEMM's input keep E4M3's three bits of fraction? With two, as in E5M2, it is still within a code.

One group of channels has activations that climb in small steps through nearly a binade, and each output is one of
them. Whatever the scale and the rounding, E4M3 has seven codes or more there, and E5M2 has five at most.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from epgate.gates.block.batch import BlockBatch, scaled_branch, uniform_batch
from epgate.gates.block.driver import sized
from epgate.gates.capture.routing import RealRouting
from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.chunks import CPU, Ints, moved
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance
from epgate.gates.experts.batch import ExpertBatch, ordinary_batch
from epgate.gates.experts.diagonal import zero_weights
from epgate.gates.experts.form import formula, power_below
from epgate.gates.inputs import rows
from epgate.gates.inputs.routing import Routes, routes_of
from epgate.gates.inputs.sizes import fitted
from epgate.gates.quantised.encoding import Spread
from epgate.gates.quantised.stacks import quantises_activations
from epgate.oracles.interval import Interval
from epgate.subjects.protocols import Geometry, ceil_div

# For each channel of the smallest group, how many equal weights its gate adds up: every format holds those. The last
# is the group's largest, so that no scale saturates the others.
_WEIGHTS = np.array([*range(32, 63), 128])
_SPAN = 1.95  # so that rounding to BF16 on the way does not stretch it past a binade
_E5M2_CODES = 5
_LEAST_BEND = 2.0**-4  # under a lower clamp the activations may lie below a recipe's floor
_TOKENS = (1, 96)  # in the world


def cases(builder: CaseBuilder) -> Iterator[Case]:
    if not quantises_activations(builder.geometry) or formula(builder.geometry).gate.bend < _LEAST_BEND:
        return
    for tokens in _TOKENS:
        if builder.declared.kind == "block":
            sizes = sized(builder, 128, 128, tokens)
        else:
            sizes = fitted(builder, 128, 128, 2, 1, ceil_div(tokens, builder.world))
        if sizes["hidden"] >= _WEIGHTS.max():
            label = f"the codes of the down GEMM's input, {'while decoding' if tokens == 1 else 'with many tokens'}"
            yield builder.case(label, None, sizes, resolution=True)


def _gate_weight(geometry: Geometry) -> float:
    """The gates stay below any clamp, where every curve rises at least as fast as they do."""
    return power_below(min(formula(geometry).gate.bend, 1.0)) / int(_WEIGHTS.max())


def _experts(spec: InputSpec, routes: Routes, only: int | None = None) -> ExpertBatch:
    """For x of ones. With `only`, every other expert returns zeros."""
    geometry = spec.geometry
    summed = np.arange(geometry.hidden) < np.resize(_WEIGHTS, geometry.intermediate)[:, None]

    def weights(some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
        (gate_up, down), at = zero_weights(geometry, len(some), device), torch.arange(geometry.hidden, device=device)
        gate_up[:, : geometry.intermediate] = moved(summed, device) * _gate_weight(geometry)
        gate_up[:, geometry.intermediate :, 0] = 1.0
        down[:, at, at % geometry.intermediate] = 1.0
        return gate_up, down if only is None else down * moved(some == only, device)[:, None, None]

    batch, ones = ordinary_batch(spec, routes), rows.constant(1.0, geometry.hidden)
    shares = torch.ones_like(batch.weights)
    return replace(batch, x=ones, weights=shares, experts=weights, biases=None, encoding=Spread(spec.seed))


def _block(spec: InputSpec, routes: Routes) -> BlockBatch:
    """One slot alone gives the output: several, each with a scale of its own, would add up to finer steps."""
    batch = uniform_batch(spec, routes, _experts)
    if gating := batch.routed.gating:
        router = RealRouting(gating, batch.x, spec.geometry.top_k, CPU).router(np.arange(1))
        alone = _experts(spec, batch.routed.experts.routes, only=int(router.choice(spec.geometry.top_k)[0, 0]))
        batch = replace(batch, routed=replace(batch.routed, experts=alone))
    return replace(batch, shared=batch.shared and scaled_branch(batch.shared, 0.0))


def run(context: RankContext) -> None:
    geometry, is_block = context.geometry, context.declared.kind == "block"
    call = Instance(context).call((_block if is_block else _experts)(context.spec, routes_of(context.spec))).run()
    due = formula(geometry).gate.value(Interval(torch.from_numpy(_WEIGHTS * _gate_weight(geometry)))).value
    channels, out = int((due <= _SPAN * due[0]).sum()), call.out.detach().cpu()
    for token in range(len(out)) if is_block else call.intact.tolist():
        found = len(out[token, :channels].float().unique())
        coarse = (
            f"the output of token {token} has {found} distinct values in its first {channels} columns, whose "
            f"activations rise through nearly a binade; required more than {_E5M2_CODES}. The down GEMM's input is "
            "kept in fewer bits than E4M3 has, as by a cast to E5M2"
        )
        if not context.check.that(call.stage, found > _E5M2_CODES, coarse):
            break
