"""Do all 8 bits and the whole exponent range get through, and does NaN stay where it was put?"""

from collections.abc import Collection, Iterator

import numpy as np
import torch

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.experts.bench import Bench, Call
from epgate.gates.experts.problem import Steps
from epgate.gates.experts.sizes import own_case, small
from epgate.gates.experts.whole import whole_problem
from epgate.gates.routing import dealt

# Far outside FP16 and FP8, on each side and for each input, and well inside FP32 for every product.
RANGES = {
    "large values": Steps(x=2.0**20, gate=2.0**4, up=2.0**17, down=2.0**-30, weights=2.0**17, grad=2.0**-30),
    "small values": Steps(x=2.0**-26, gate=2.0**32, up=2.0**-26, down=2.0**20, weights=2.0**-26, grad=2.0**20),
}
NAN, INF = float("nan"), float("inf")
TOKENS = 192  # in the world


def cases(setting: CaseBuilder) -> Iterator[Case]:
    tokens = -(-TOKENS // setting.world)
    yield own_case(setting, "every bit of the significand", sizes={"max_tokens": tokens}, full_bits=True)
    for label in RANGES:
        yield setting.case(label, None, small(setting, -(-tokens // 4)), range=label)
    for label in ("NaN tokens", "NaN experts"):
        yield setting.case(label, None, small(setting, -(-tokens // 4)), poison=label)


def run(trial: RankContext, wants: Collection[str] = ()) -> None:
    bench = Bench(trial)
    if poison := trial.params.get("poison"):
        (_poison_tokens if poison == "NaN tokens" else _poison_experts)(bench, wants)
        return
    steps, full_bits = RANGES.get(trial.params.get("range", "")), bool(trial.params.get("full_bits"))
    Call(bench, whole_problem(trial.geometry, bench.routes(), trial.seed, steps, full_bits=full_bits), wants).solve()


def _among(bench: Bench, pool: np.ndarray, seed: int) -> np.ndarray:
    """Ids for a full world of tokens, drawn from these experts if there are K of them."""
    geometry, rng = bench.geometry, np.random.default_rng([bench.trial.seed, seed])
    pool = pool if len(pool) >= geometry.top_k else np.arange(geometry.experts)
    return rng.permuted(np.tile(pool, (geometry.max_tokens * bench.world, 1)), axis=1)[:, : geometry.top_k].copy()


def _poison_tokens(bench: Bench, wants: Collection[str]) -> None:
    """The first and last token of each rank, where a clamped or wrapped index lands, and every seventh."""
    geometry = bench.geometry
    # Poisoned tokens keep to the experts in the middle, so that the others' gradients can be judged.
    doomed = (np.arange(geometry.top_k) + geometry.experts // 2) % geometry.experts
    ids = _among(bench, np.arange(geometry.experts), 0)
    place = np.arange(len(ids)) % geometry.max_tokens
    poisoned = (place % 7 == 0) | (place == geometry.max_tokens - 1)
    ids[poisoned] = doomed
    if bench.trial.declared.limits.inactive_slots:
        ids[np.flatnonzero(poisoned)[1::2]] = -1  # padding
        ids[~poisoned & (place % 3 == 0), -1] = -1
    problem = whole_problem(geometry, dealt(ids, bench.world), bench.trial.seed)
    at = torch.from_numpy(np.flatnonzero(poisoned))
    values = torch.tensor([NAN, NAN, INF, -INF], dtype=torch.bfloat16)[torch.arange(len(at)) % 4]
    problem.x[at] = problem.grad[at] = values[:, None]
    problem.weights[at] = 1.0
    call = Call(bench, problem, wants)
    call.sound_tokens = torch.from_numpy(~poisoned[call.span])
    call.sound_experts = ~torch.isin(bench.local, torch.from_numpy(doomed))
    call.solve()
    # An overflow that is turned back into a number would go unseen by the trainer.
    routed = (problem.x[:, 0].isnan() & (problem.ids >= 0).any(dim=1))[call.span]
    for stage, what, got in (("experts", "output", call.out), ("backward", "gradient", call.gradient("x"))):
        if got is not None:
            hidden = int((~got.detach().cpu()[routed].isnan()).sum())
            bench.check.that(stage, not hidden, f"the {what} of NaN tokens holds {hidden} numbers, expected only NaN")


def _poison_experts(bench: Bench, wants: Collection[str]) -> None:
    """The first and last expert, where an id of -1 lands, have no rows. A third has a few."""
    geometry = bench.geometry
    doomed = np.array([0, geometry.experts - 1, geometry.experts // 2])
    ids = _among(bench, np.setdiff1d(np.arange(geometry.experts), doomed), 1)
    ids[(np.arange(len(ids)) % 9 == 4) & ~(ids == doomed[2]).any(axis=1), 0] = doomed[2]
    if bench.trial.declared.limits.inactive_slots:
        ids[1::3, -1] = -1
        ids[2::11] = -1
    problem = whole_problem(geometry, dealt(ids, bench.world), bench.trial.seed)
    problem.gate_up[doomed] = problem.down[doomed] = NAN
    call = Call(bench, problem, wants)
    call.sound_tokens = torch.from_numpy(~np.isin(ids[call.span], doomed).any(axis=1))
    call.sound_experts = ~torch.isin(bench.local, torch.from_numpy(doomed))
    call.solve()
