"""Is unusual input answered correctly or refused? A wrong answer, a hang and a crash all fail."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext, SubjectError
from epgate.gates.experts.bench import Bench, Call
from epgate.gates.experts.problem import Problem
from epgate.gates.experts.sizes import small
from epgate.gates.experts.views import VIEWS
from epgate.gates.experts.whole import whole_problem
from epgate.gates.routing import dealt
from epgate.oracles.experts import EXPERT_WEIGHTS

INPUTS = ("x", "expert_ids", "weights", *EXPERT_WEIGHTS)
# Last, since on a GPU a stray index ends the process.
ODDITIES = (
    "int32 ids",
    "broadcast weights",
    "junk weights",
    "repeated ids",
    "more than max_tokens",
    "ids out of range",
)


def cases(setting: CaseBuilder) -> Iterator[Case]:
    sizes = small(setting, max(3, 24 // setting.world))
    for name in INPUTS:
        yield setting.case(f"views of {name}", None, sizes, viewed=name)
    for oddity in ODDITIES:
        if oddity != "junk weights" or setting.declared.limits.inactive_slots:
            yield setting.case(oddity, None, sizes, oddity=oddity)


def run(trial: RankContext) -> None:
    bench = Bench(trial)
    problem = whole_problem(trial.geometry, bench.routes(), trial.seed)
    name = trial.params.get("viewed")
    for what, call in _views(bench, problem, name) if name else _oddities(bench, problem, trial.params["oddity"]):
        before = len(trial.check.findings)
        try:
            call.solve()
        except SubjectError as error:
            required = "required the right answer, or a refusal: ValueError, TypeError or NotImplementedError"
            if trial.check.that(error.stage, error.is_refusal, f"raised {error}; {required}", "refusal"):
                trial.notes.add(f"refuses {what}")
        found = trial.check.findings
        found[before:] = [replace(finding, message=f"given {what}: {finding.message}") for finding in found[before:]]
        if found and not bench.on_ranks:
            return
    # Neither a refusal nor odd input may leave the instance broken.
    Call(bench, problem).solve()


def _views(bench: Bench, problem: Problem, name: str) -> Iterator[tuple[str, Call]]:
    for layout, view in VIEWS.items():
        if name in EXPERT_WEIGHTS or "innermost" not in layout:
            call = Call(bench, problem, bench.gradients_if_any())
            call.inputs[name] = view(call.inputs[name]).detach()
            yield f"{name} as {layout}", call


def _oddities(bench: Bench, problem: Problem, oddity: str) -> Iterator[tuple[str, Call]]:
    geometry, seed, wants = bench.geometry, bench.trial.seed, bench.gradients_if_any()
    ids, counts = problem.routes.ids, problem.routes.counts
    if oddity == "int32 ids":
        call = Call(bench, problem, wants)
        call.inputs["expert_ids"] = call.inputs["expert_ids"].int()
        yield oddity, call
    elif oddity == "broadcast weights":
        call = Call(bench, replace(problem, weights=problem.weights[:1].expand_as(problem.weights)), wants)
        call.inputs["weights"] = call.inputs["weights"][:1].clone().expand(len(call.grad), -1).detach()
        yield "routing weights with a stride of zero", call
    elif oddity == "junk weights":
        inactive = np.arange(ids.size).reshape(ids.shape) % 4 == 1
        problem = whole_problem(geometry, dealt(np.where(inactive, -1, ids), bench.world), seed)
        problem.weights[inactive] = torch.tensor([torch.nan, torch.inf]).repeat(ids.size)[: int(inactive.sum())]
        yield "NaN and infinite routing weights on inactive slots", Call(bench, problem)
    elif oddity == "repeated ids":
        # Some kernels sort differently past a few hundred tokens.
        large = replace(geometry, max_tokens=min(bench.trial.declared.limits.max_tokens or 2**31, 300 // bench.world))
        for target, size in ((bench, geometry), (Bench(bench.trial, bench.trial.open(large)), large)):
            repeated = np.resize(ids, (size.max_tokens * bench.world, geometry.top_k))
            repeated[::2, -1] = repeated[::2, 0]
            repeated[1::5] = repeated[1::5, :1]
            yield oddity, Call(target, whole_problem(geometry, dealt(repeated, bench.world), seed), wants)
    elif oddity == "more than max_tokens":
        for tokens in (geometry.max_tokens + 1, 3 * geometry.max_tokens + 2):
            routes = dealt(np.resize(ids, (tokens * bench.world, geometry.top_k)), bench.world)
            yield "more tokens than max_tokens", Call(bench, whole_problem(geometry, routes, seed), wants)
    else:
        # No expert has such an id, so the only right answer leaves the slot out. Each rank has one.
        stray = np.zeros(ids.shape, bool)
        stray[1::3, -1] = stray[np.cumsum(counts) - 1, 0] = True
        problem = whole_problem(geometry, dealt(np.where(stray, -1, ids), bench.world), seed)
        for bad in (geometry.experts, geometry.experts + 3, -2, 2**32 + 1):
            call = Call(bench, problem, wants)
            call.inputs["expert_ids"].masked_fill_(torch.from_numpy(stray[call.span]).to(bench.trial.device), bad)
            yield f"the id {bad} with {geometry.experts} experts", call
