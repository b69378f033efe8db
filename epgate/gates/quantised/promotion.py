"""Do a GEMM's sums move to FP32 as often as the subject declares? Without FP8 activations they must always be there.

Each sum opens with a large term and ends with its opposite. The one small term that makes the result lies a whole
interval from both. An accumulator of 13 bits that holds it together with a large term loses all of it.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from epgate.gates.block.batch import BlockBatch, uniform_batch
from epgate.gates.block.driver import sized
from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.chunks import Ints
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance, Sizes
from epgate.gates.experts.batch import ExpertBatch, ordinary_batch
from epgate.gates.experts.diagonal import zero_weights
from epgate.gates.inputs import rows
from epgate.gates.inputs.routing import Routes, routes_of
from epgate.gates.inputs.sizes import fitted
from epgate.gates.quantised.encoding import Spread
from epgate.gates.quantised.stacks import quantises_activations
from epgate.oracles.bounds import growth
from epgate.oracles.quantised import INSTRUCTION
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry, ceil_div, round_up

# How much larger the large term is: past 13 bits after the point, and for the other formats past BF16.
_LARGE = {True: 2.0**14, False: 2.0**10}
# FP32 keeps 9 bits of the small term or more, and the activation may treble what is lost.
_DRIFT = growth(bf16=6)
_TOKENS = (1, 2, 256)  # in the world: a kernel may use other instructions for few rows than for many
_PAST_A_SPLIT = 1152, 32  # widths: a kernel for few rows may split a sum this long, and add the parts in BF16
_GEMMS = {"first": "hidden", "down": "intermediate"}  # each with the width that it sums over


def _interval(geometry: Geometry, declared: Declaration) -> int:
    return declared.limits.promotion_interval if quantises_activations(geometry) else INSTRUCTION


def cases(builder: CaseBuilder) -> Iterator[Case]:
    interval = _interval(builder.geometry, builder.declared)
    long, short = (round_up(2 * interval + 1, 128), 128) if quantises_activations(builder.geometry) else _PAST_A_SPLIT
    for gemm, width in _GEMMS.items():
        widths = (long, short) if gemm == "first" else (short, long)
        listed: dict[str, Sizes] = {"the run's sizes": {}}
        for tokens in _TOKENS:
            label = f"{tokens} tokens" if tokens > 1 else "1 token"
            if builder.declared.kind == "block":
                listed[label] = sized(builder, *widths, tokens)
            else:
                listed[label] = fitted(builder, *widths, 2, 1, ceil_div(tokens, builder.world))
        for label, sizes in listed.items():
            case = builder.case(f"the {gemm} GEMM, at {label}", None, sizes, gemm=gemm)
            # A sum of two intervals or less cannot keep the terms apart.
            if getattr(case.geometry, width) > 2 * interval:
                yield case


def _experts(large: bool, spec: InputSpec, routes: Routes) -> ExpertBatch:
    """For x of ones, on which every gate and up value is 2."""
    geometry, first = spec.geometry, spec.case.params["gemm"] == "first"
    at = _interval(geometry, spec.declared) if geometry.format != "bf16" else 0  # a shared expert has plain sums

    def weights(some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
        gate_up, down = zero_weights(geometry, len(some), device)
        long, short = (gate_up, down) if first else (down, gate_up)
        long[:, :, at] = short[:, :, 0] = 2.0
        if large and at:
            size = 2 * _LARGE[quantises_activations(geometry)]
            long[:, :, 0], long[:, :, -1] = size, -size
        return gate_up, down

    batch = ordinary_batch(spec, routes)
    ones = rows.constant(1.0, geometry.hidden)
    return replace(batch, x=ones, experts=weights, biases=None, encoding=Spread(spec.seed), drift=_DRIFT)


def _batch(spec: InputSpec, large: bool) -> ExpertBatch | BlockBatch:
    routes = routes_of(spec)
    if spec.declared.kind != "block":
        return _experts(large, spec, routes)
    return uniform_batch(spec, routes, partial(_experts, large))


def run(context: RankContext) -> None:
    instance, findings = Instance(context), context.check.findings
    call = instance.call(_batch(context.spec, large=True)).run(oracle=False)
    # The large terms cancel, and a bound that counted them would allow anything.
    small, before = _batch(context.spec, large=False).with_ids(call.batch.routes.ids), len(findings)
    call.batch = small.with_ids(call.batch.routes.ids)  # less those past a capacity
    call.compare()
    cause = "If the other gates pass, it keeps partial sums in less than FP32"
    if quantises_activations(context.geometry):
        interval = context.declared.limits.promotion_interval
        cause = (
            f"If the other gates pass, it sums more than {interval} FP8 products before it moves the sum to FP32. "
            'Declare limits = {"promotion_interval": N}, or False if it never does'
        )
    findings[before:] = [replace(one, message=f"{one.message}. {cause}") for one in findings[before:]]
