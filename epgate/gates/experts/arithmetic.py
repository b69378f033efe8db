"""Do the GEMMs sum in FP32 and round to nearest, and is the sum over slots the declared program?"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates.combine.diagnosis import explain_sum
from epgate.gates.core.call import Call
from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.check import Bounded, axes
from epgate.gates.core.chunks import Ints
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance, Sizes, batch_of
from epgate.gates.experts.batch import ExpertBatch
from epgate.gates.experts.diagonal import diagonal_batch, factors_of, pairs_of, width
from epgate.gates.experts.form import exact_point, formula, halves, odd_part, power_above, power_below
from epgate.gates.experts.probe import arriving, weighted_sum
from epgate.gates.inputs import rows
from epgate.gates.inputs.batch import Batch
from epgate.gates.inputs.routing import routes_for, routes_of
from epgate.gates.inputs.scripted import WITNESS_TOKENS, witness_tokens
from epgate.gates.inputs.sizes import fitted, model_widths
from epgate.gates.inputs.witnesses import FAMILIES
from epgate.gates.quantised.stacks import quantises_activations
from epgate.gates.quantised.terms import MODERATE, tokens_a_call
from epgate.oracles import bounds
from epgate.oracles.activations.formula import Monomial
from epgate.oracles.combine import PROGRAMS, Slots, narrowed
from epgate.oracles.experts import weighted_sum_slack
from epgate.subjects.protocols import Geometry

FREE_ORDER_FAMILIES = ("lone", "ties", "below-one", "wide")  # the rest tell legal programs apart
LONG_SUMS = (1032, 520, 2, 1)  # H, I, E, K: past the tile sizes at which partial sums are stored
# H, I, E, K. A vectorised sum, torch's included, changes its order in a row's tail and over many slots.
OTHER_ORDERS = {"ragged width": (136, 16, 32, 8), "many slots": (64, 16, 32, 20)}
TF32 = 2.0**-10  # what an FP32 intermediate may lose on its way into a tensor core


def cases(builder: CaseBuilder) -> Iterator[Case]:
    sizes = model_widths(builder, 24 * builder.world)
    if builder.geometry.format != "bf16":
        yield from _quantised_cases(builder, sizes)
        return
    for family in FREE_ORDER_FAMILIES if builder.declared.reduction == "any_order" else FAMILIES:
        if family != "tiny" or _takes_any_term(builder.geometry):
            yield builder.case(family, None, sizes, family=family)
    if builder.declared.reduction != "any_order":
        for label, shape in OTHER_ORDERS.items():
            yield builder.case(f"cancelling, {label}", None, fitted(builder, *shape, 13), family="cancelling")
    if builder.geometry.hidden > 1:
        yield builder.case("one rounding, to nearest", None, sizes, check="rounding")
    yield builder.case("GEMM sums that cancel", None, sizes, check="accumulator")
    yield builder.case("long GEMM sums that cancel", None, fitted(builder, *LONG_SUMS, 9), check="accumulator")
    # With one token a kernel splits its sums to fill the GPU.
    yield builder.case("long GEMM sums, while decoding", None, fitted(builder, *LONG_SUMS, 1), check="accumulator")


def _quantised_cases(builder: CaseBuilder, sizes: Sizes) -> Iterator[Case]:
    """`promotion` asks about the GEMMs' sums."""
    free, lone = builder.declared.reduction == "any_order", builder.case("lone products", None, sizes, check="codes")
    yield lone
    if free and not tokens_a_call(lone.geometry):
        return
    for family in FREE_ORDER_FAMILIES if free else (family for family in FAMILIES if family != "tiny"):
        if not (free and quantises_activations(builder.geometry)) or family == "below-one":
            yield builder.case(family, None, sizes, family=family)


def batches(spec: InputSpec) -> Iterator[Batch]:
    """There is none for a sum over slots, which is read from several calls."""
    if check := spec.case.params.get("check"):
        makers = {"rounding": _rounding_batch, "accumulator": _accumulator_batch}
        yield makers[check](spec) if check in makers else batch_of(spec, "every code")


def run(context: RankContext) -> None:
    if "check" in context.params:
        run_on(context, next(batches(context.spec)))
    else:
        _slot_sum(Instance(context))


def run_on(context: RankContext, batch: Batch) -> None:
    judge = {"rounding": _rounding, "accumulator": _accumulator}.get(context.params["check"])
    call = Instance(context).call(batch).run(oracle=judge is None)
    if judge:
        judge(call)


def _takes_any_term(geometry: Geometry) -> bool:
    """Whether the activation can be 1, and a routing weight can undo a term's scale."""
    gate = formula(geometry).gate.exact
    return bool(gate.power) and gate.most == math.inf and not geometry.weight_on_input


def _slot_sum(instance: Instance) -> None:
    context, geometry, check = instance.context, instance.geometry, instance.check
    terms, weights = witness_tokens(context.params["family"], geometry, context.seed)
    terms = terms + 0.0  # no GEMM returns -0 for certain
    ids = torch.from_numpy(routes_for(context.spec, np.array([WITNESS_TOKENS])).ids)
    if context.declared.limits.inactive_slots and geometry.top_k > 2:
        ids[-1, 1] = -1
    reduction = context.declared.reduction
    if reduction == "any_order":
        # A weight that BF16 holds leaves a lone product no freedom.
        weights[::2] = weights[::2].bfloat16().float()
        if quantises_activations(geometry):  # any other weight could move an activation off its code
            weights = 2.0 ** (torch.frexp(weights).exponent - torch.arange(geometry.top_k) % 3)
    if geometry.format != "bf16":
        terms = arriving(geometry, terms)
    if geometry.weight_on_input:  # the sum itself is then unweighted
        terms, weights = (terms * weights[:, :, None]).bfloat16(), torch.ones_like(weights)
    if not _takes_any_term(geometry):
        terms = terms.masked_fill((terms.abs() > MODERATE) | (terms.abs() < 1 / MODERATE), 0.0)
    got, ids = weighted_sum(instance, terms, ids, weights)
    given = Slots(arriving(geometry, terms), weights, ids, torch.from_numpy(np.append(instance.homes, -1))[ids])
    slots = given if context.declared.limits.fp32_routing_weights else replace(given, weights=narrowed(weights))
    check.output(got)

    def explain(wrong: Tensor) -> str:
        return explain_sum(got, wrong, given, None, context.declared)

    where = axes("token", "column")
    if reduction == "any_order":
        products = slots.products()
        # An activation of several bits makes three roundings optional: of its product, of the output, and after that.
        more = 3 * (odd_part(exact_point(geometry).activation) > 1)
        want = Bounded(products.sum(dim=1), weighted_sum_slack(products, slots.weights, more))
        check.near("combine", "the weighted sum", got, want, where, explain=explain)
    else:
        check.bits("combine", f"the {reduction} sum", got, PROGRAMS[reduction](slots), where, explain=explain)


def _scale(exact: Monomial) -> float:
    """A power of two that takes a product of three numbers from 1 to 2 to where this curve is exact."""
    if exact.shift:
        return 0.0
    return power_below(exact.most / 8) if exact.most < math.inf else power_above(max(exact.least, 1))


def _rounding_batch(spec: InputSpec) -> ExpertBatch:
    """Of an output's six factors, two use all 8 bits. Wherever they meet, their product is rounded just once."""
    routes, count, curves = routes_of(spec), width(spec.geometry), formula(spec.geometry)
    rng, tokens = np.random.default_rng([spec.seed, 13]), len(routes.ids)

    def full(used: np.ndarray) -> Tensor:
        return torch.from_numpy(np.where(used, (2 * rng.integers(64, 128, used.shape) + 1) / 128, 1.0))

    # By channel: each of the three projections, each pair of them, or none. By token: the routing weight.
    in_weights = (np.arange(count) % 7 >> np.arange(3)[:, None]) & 1 == 1
    in_router = np.arange(tokens) % 3 == 0
    left = 2 - in_weights.sum(axis=0) - in_router[:, None]
    first = rng.random((tokens, count)) < 0.5
    in_x = np.stack([(left == 2) | (left == 1) & first, (left == 2) | (left == 1) & ~first], axis=1)
    x, factors, weights = full(in_x), full(in_weights), full(in_router)
    signs = torch.from_numpy(rng.choice([-1.0, 1.0], (tokens, count)))
    for half, curve in enumerate(filter(None, (curves.gate, curves.up))):
        x[:, half] *= _scale(curve.exact) * (signs if half else 1.0)
    return diagonal_batch(spec.geometry, routes, x, weights, factors)


def _rounding(call: Call[Any]) -> None:
    x, factors = pairs_of(call), factors_of(call)
    weights = call.batch.weights[call.span][call.intact].sum(dim=1, keepdim=True).double()
    in_x, in_weights, in_router = ((torch.frexp(part).mantissa.abs() > 0.5).int() for part in (x, factors, weights))
    curves, point, on_input = formula(call.geometry), exact_point(call.geometry), call.geometry.weight_on_input
    # How many factors of 8 bits meet in each output. Only a power of its argument passes them through a curve.
    met = in_weights[2] + in_router * (1 - on_input) + int(odd_part(point.activation) > 1)
    exact = factors[2] * (1.0 if on_input else weights)
    for half, curve in enumerate(filter(None, (curves.gate, curves.up))):
        argument = x[:, half] * factors[half] * (weights if on_input else 1.0)
        power = 0 if curve.exact.shift else curve.exact.power
        met += power * (in_x[:, half] + in_weights[half] + on_input * in_router)
        exact = exact * (curve.exact.factor * argument.sign() * argument.abs() ** power + curve.exact.shift)
    # Where more than two meet, a rounding for each but one comes before the last.
    slack = exact.abs() * torch.where(met > 2, (1 + bounds.BF16) ** (met - 1).double() - 1, TF32)
    what, got = "a product of BF16 numbers, which must be rounded to nearest,", call.out[call.intact, : x.shape[2]]
    call.check.near("experts", what, got, Bounded(exact, slack), axes("token", "column"))


def _cancelling(rng: np.random.Generator, length: int) -> Tensor:
    """Eight rows of whole numbers that BF16 holds. Each ends in 0 and sums to 0, and its partial sums grow large."""
    first = rng.integers(65, 256, (8, (length - 1) // 2))
    terms = np.concatenate([first, np.zeros((8, (length - 1) % 2), np.int64), -first[:, ::-1]], axis=1)
    terms[4:] = rng.permuted(terms[4:], axis=1)  # so that no order of adding pairs each term with its opposite
    return torch.from_numpy(np.pad(terms, ((0, 0), (0, 1)))).bfloat16()


def _accumulator_batch(spec: InputSpec) -> ExpertBatch:
    """Every sum of every GEMM climbs far past 8 bits and returns to a small number. In FP32 it is exact."""
    geometry, routes = spec.geometry, routes_of(spec)
    rng, (tokens, slots) = np.random.default_rng([spec.seed, 14]), routes.ids.shape
    hidden, inner = geometry.hidden, geometry.intermediate
    wide, narrow = _cancelling(rng, hidden), _cancelling(rng, inner)
    point, first_rows = exact_point(geometry), halves(geometry) * inner
    scale = power_below(point.activation)
    picks = torch.from_numpy(rng.integers(0, 8, (geometry.experts, first_rows + hidden)))
    totals = torch.from_numpy(rng.integers(-7, 8, (geometry.experts, hidden))).double()

    def experts(some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
        """With x all ones, each activation is exact, and each expert's output goes by the small total of a row."""
        first, second = picks[some].to(device).split([first_rows, hidden], dim=1)
        gate_up, down = wide.to(device)[first], narrow.to(device)[second]
        gate_up[:, :, -1], down[:, :, -1] = 1.0, totals[some].to(down)
        gate_up[:, :inner] *= point.gate
        gate_up[:, inner:] *= point.up
        return gate_up, down.div_(scale)

    ones, chosen = rows.constant(1.0, hidden), np.arange(tokens) % slots
    weights = torch.from_numpy(np.arange(slots) == chosen[:, None]).float()
    return ExpertBatch(routes=routes, weights=weights, x=ones, grad=ones, experts=experts, literal=True)


def _accumulator(call: Call[Any]) -> None:
    geometry, activation, at = call.geometry, exact_point(call.geometry).activation, call.intact.numpy()
    chosen = call.ids[at, call.batch.weights[call.span][at].numpy().argmax(axis=1)]
    exact, scale = torch.zeros(len(at), geometry.hidden, dtype=torch.float64), power_below(activation)
    climb = 0.0
    for expert in np.unique(chosen):
        (down,) = call.batch.experts(expert[None], call.device)[1]
        exact[torch.from_numpy(chosen == expert)] = activation * down[:, -1].double().cpu()
        climb = max(climb, scale * float(down[:, :-1].abs().sum(dim=1, dtype=torch.float32).max()) / 2 + 8)
    cause = "If the other gates pass, a GEMM keeps its partial sums in less than FP32"
    if call.device.type == "cuda":
        cause += " (cuBLAS does unless allow_bf16_reduced_precision_reduction is off)"
    # An activation of several bits leaves FP32 less room, and past 24 bits its sums round too.
    factor = activation / scale
    slack = 2 * climb * factor * bounds.growth(fp32=2 * geometry.intermediate) * (climb * odd_part(factor) > 2**24)
    want = Bounded(exact, slack)
    call.check.near("experts", "the output", call.out[at], want, axes("token", "column"), explain=lambda _: cause)
