"""Do the GEMMs sum in FP32 and round to nearest, and is the sum over slots the declared program?"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from epgate.gates.batch import WITNESS_TOKENS, witness_tokens
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.check import axes
from epgate.gates.core.context import RankContext
from epgate.gates.diagnosis import explain_sum
from epgate.gates.experts.bench import Bench, Call
from epgate.gates.experts.diagonal import diagonal_problem, width
from epgate.gates.experts.probe import weighted_sum
from epgate.gates.experts.problem import Problem, bf16, live_channels
from epgate.gates.experts.sizes import fitted, own_case
from epgate.gates.routing import route
from epgate.gates.witnesses import FAMILIES
from epgate.oracles import bounds
from epgate.oracles.combine import PROGRAMS, Slots
from epgate.oracles.experts import SATURATED, weighted_sum_slack

FREE_ORDER_FAMILIES = ("lone", "ties", "below-one", "wide")  # the rest tell legal programs apart
LONG_SUMS = (1032, 520, 2, 1)  # H, I, E, K: past the tile sizes at which partial sums are stored
# H, I, E, K. A vectorised sum, torch's included, changes its order in a row's tail and over many slots.
OTHER_ORDERS = {"ragged width": (136, 16, 32, 8), "many slots": (64, 16, 32, 20)}
TF32 = 2.0**-10  # what an FP32 intermediate may lose on its way into a tensor core


def cases(setting: CaseBuilder) -> Iterator[Case]:
    for family in FREE_ORDER_FAMILIES if setting.declared.reduction == "any_order" else FAMILIES:
        yield own_case(setting, family, family=family)
    if setting.declared.reduction != "any_order":
        for label, sizes in OTHER_ORDERS.items():
            yield setting.case(f"cancelling, {label}", None, fitted(setting, *sizes, 13), family="cancelling")
    if setting.geometry.hidden > 1:
        yield own_case(setting, "one rounding, to nearest", check="rounding")
    yield own_case(setting, "GEMM sums that cancel", check="accumulator")
    yield setting.case("long GEMM sums that cancel", None, fitted(setting, *LONG_SUMS, 9), check="accumulator")


def run(trial: RankContext) -> None:
    {"rounding": _rounding, "accumulator": _accumulator}.get(trial.params.get("check", ""), _slot_sum)(Bench(trial))


def _slot_sum(bench: Bench) -> None:
    trial, geometry = bench.trial, bench.geometry
    terms, weights = witness_tokens(trial.params["family"], geometry, trial.seed)
    terms = terms + 0.0  # no GEMM returns -0 for certain
    ids = torch.from_numpy(route(trial.case.draw, geometry, 1, trial.seed).ids)
    ids = ids[torch.arange(WITNESS_TOKENS) % len(ids)]
    if trial.declared.limits.inactive_slots and geometry.top_k > 2:
        ids[-1, 1] = -1
    reduction = trial.declared.reduction
    if reduction == "any_order":
        # A weight that BF16 holds leaves a lone product no freedom.
        weights[::2] = weights[::2].bfloat16().float()
    slots = Slots(terms, weights, ids, torch.from_numpy(np.append(bench.homes, -1))[ids])
    got = weighted_sum(trial, bench.subject, terms, ids, weights)
    trial.check.output(got)

    def explain(wrong: Tensor) -> str:
        return explain_sum(got, wrong, slots, None)

    where = axes("token", "column")
    if reduction == "any_order":
        products = slots.products()
        slack = weighted_sum_slack(products, weights)
        trial.check.near("combine", "the weighted sum", got, products.sum(dim=1), slack, where, explain=explain)
    else:
        want = PROGRAMS[reduction](slots)
        trial.check.bits("combine", f"the {reduction} sum", got, want, where, explain=explain)


def _rounding(bench: Bench) -> None:
    """Of an output's six factors, two use all 8 bits. Wherever they meet, their product is rounded just once."""
    routes, count = bench.routes(), width(bench.geometry)
    rng, tokens = np.random.default_rng([bench.trial.seed, 13]), len(routes.ids)

    def full(used: np.ndarray) -> Tensor:
        return torch.from_numpy(np.where(used, (2 * rng.integers(64, 128, used.shape) + 1) / 128, 1.0))

    # By channel: each of the three projections, each pair of them, or none. By token: the routing weight.
    in_weights = (np.arange(count) % 7 >> np.arange(3)[:, None]) & 1 == 1
    in_router = np.arange(tokens) % 3 == 0
    left = 2 - in_weights.sum(axis=0) - in_router[:, None]
    first = rng.random((tokens, count)) < 0.5
    in_x = np.stack([(left == 2) | (left == 1) & first, (left == 2) | (left == 1) & ~first], axis=1)
    x, factors, weights = full(in_x), full(in_weights), full(in_router)
    x[:, 0] *= SATURATED
    x[:, 1] *= torch.from_numpy(rng.choice([-1.0, 1.0], (tokens, count)))
    exact = x.prod(dim=1) * factors.prod(dim=0) * weights[:, None]
    # Where three meet, two roundings come before the last.
    slack = exact.abs() * torch.where(torch.from_numpy(left < 0), bounds.growth(bf16=2), TF32)
    call = Call(bench, diagonal_problem(bench, routes, x, weights, factors)).forward()
    what, span = "a product of BF16 numbers, which must be rounded to nearest,", call.span
    bench.check.near("experts", what, call.out[:, :count], exact[span], slack[span], axes("token", "column"))


def _cancelling(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Whole numbers that BF16 holds. Along the last axis they sum to zero, and their partial sums grow large."""
    half = shape[-1] // 2
    first = rng.integers(65, 256, (*shape[:-1], half), dtype=np.int16)
    return np.concatenate([first, np.zeros((*shape[:-1], shape[-1] % 2), np.int16), -first[..., ::-1]], axis=-1)


def _accumulator(bench: Bench) -> None:
    """Every sum of every GEMM climbs far past 8 bits and returns to a small number. In FP32 it is exact."""
    geometry, routes = bench.geometry, bench.routes()
    rng, (tokens, slots) = np.random.default_rng([bench.trial.seed, 14]), routes.ids.shape
    live, channels = live_channels(geometry, rng)
    experts, hidden = geometry.experts, geometry.hidden

    def sums_to(total: np.ndarray, length: int) -> np.ndarray:
        # Two shuffles, so that no order of adding pairs each term with its opposite.
        noise = _cancelling(rng, 8, length - 1)
        noise[4:] = rng.permuted(noise[4:], axis=1)
        return np.concatenate([noise[rng.integers(0, 8, total.shape)], total[..., None].astype(np.int16)], axis=-1)

    # With x all ones, each gate is 64, each activation 1, and each expert's output the small total of a row.
    totals = rng.integers(-7, 8, (experts, hidden))
    gate, up = (sums_to(np.ones((experts, live)), hidden) * np.float32(scale) for scale in (SATURATED, 1 / SATURATED))
    weights = torch.from_numpy(np.arange(slots) == np.arange(tokens)[:, None] % slots).float()
    x = torch.ones(tokens, hidden, dtype=torch.bfloat16)
    problem = Problem(
        routes, x, weights, bf16(np.concatenate([gate, up], axis=1)), bf16(sums_to(totals, live)), x, channels
    )
    call = Call(bench, problem).forward()
    exact = torch.from_numpy(totals[routes.ids[np.arange(tokens), np.arange(tokens) % slots]]).double()
    bench.check.near(
        "experts",
        "the output",
        call.out,
        exact[call.span],
        0.0,
        axes("token", "column"),
        explain=lambda _: (
            "If the other gates pass, a GEMM keeps its partial sums in less than FP32"
            + " (cuBLAS does unless allow_bf16_reduced_precision_reduction is off)"
            * (bench.trial.device.type == "cuda")
        ),
    )
