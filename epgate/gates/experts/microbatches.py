"""Are gradients right as trainers take them: several passes live, recomputed, partly frozen, after an update?"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import Abandoned, RankContext
from epgate.gates.experts.bench import Bench, Call
from epgate.gates.experts.problem import Problem
from epgate.gates.experts.sequence import one_input_changed
from epgate.gates.experts.sizes import small
from epgate.gates.experts.views import VIEWS
from epgate.gates.experts.whole import whole_problem
from epgate.oracles.experts import DIFFERENTIABLE, EXPERT_WEIGHTS


def cases(setting: CaseBuilder) -> Iterator[Case]:
    for label in _SCHEDULES:
        yield setting.case(label, None, small(setting, max(8, 32 // setting.world)), schedule=label)


def run(trial: RankContext) -> None:
    bench = Bench(trial)
    _SCHEDULES[trial.params["schedule"]](bench, whole_problem(trial.geometry, bench.routes(), trial.seed))


def split(bench: Bench, problem: Problem) -> list[Call]:
    """Three microbatches on the same weights. Two have one shape, as a buffer kept between calls would need."""
    counts = problem.routes.counts
    rank = np.repeat(np.arange(bench.world), counts)
    part = np.array([0, 1, 0, 1, 2, 0, 1, 2])[(np.arange(len(rank)) - (np.cumsum(counts) - counts)[rank]) % 8]
    calls: list[Call] = []
    for number in range(3):
        tokens = np.flatnonzero(part == number)
        subset = problem.subset(tokens, np.bincount(rank[tokens], minlength=bench.world))
        calls.append(Call(bench, subset, DIFFERENTIABLE, calls[0] if calls else None))
    return calls


def _live(bench: Bench, problem: Problem) -> None:
    """One instance serves two layers. All six forward passes come first, and the backward ones out of order."""
    layers = [problem, whole_problem(bench.geometry, bench.routes(bench.trial.case.draw, 1), bench.trial.seed + 1)]
    calls = [call.forward() for pair in zip(*(split(bench, layer) for layer in layers), strict=True) for call in pair]
    for number in (0, 5, 3, 4, 1, 2):
        calls[number].backward()
    for call in calls:
        call.judge(expert_gradients=False)
    for layer, call in zip(layers, calls[:2], strict=True):
        owed = bench.owed(layer)
        for name in EXPERT_WEIGHTS:
            call.judge_expert_gradient(name, owed)


def _updated(bench: Bench, problem: Problem) -> None:
    """The same leaves serve step after step. Gradients of earlier steps are kept, and must not change."""
    leaves: dict[str, Tensor] = {}
    kept: list[tuple[str, Tensor, Tensor]] = []
    for step, current in enumerate(one_input_changed(problem)):
        bench.check.step = step
        call = Call(bench, current, DIFFERENTIABLE)
        for name, leaf in leaves.items():
            leaf.data.copy_(call.inputs[name])
            leaf.grad = None
            if hasattr(leaf, "main_grad"):
                leaf.main_grad.zero_()
        call.inputs.update(leaves)
        leaves = call.solve().inputs
        kept += [(name, leaf.grad, leaf.grad.clone()) for name, leaf in leaves.items() if leaf.grad is not None]
    for name, grad, first in kept:
        bench.check.bits("backward", f"the gradient of {name} in an earlier step, overwritten since,", grad, first)


def _recomputed(bench: Bench, problem: Problem) -> None:
    """As `torch.utils.checkpoint` does, whose import would cost each rank seconds: backward gets a second pass's."""
    call, saved, count = Call(bench, problem, DIFFERENTIABLE), list[Tensor](), [0]

    def forget(_: Tensor) -> int:
        count[0] += 1
        return count[0] - 1

    with saved_tensors_hooks(forget, saved.__getitem__):
        call.forward()
    Call(bench, one_input_changed(problem)[2]).solve()
    with saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), lambda _: torch.empty(0)):
        bench.forward(*call.inputs.values())
    changed = f"recomputing saved {len(saved)} tensors for backward, where the first pass saved {count[0]}"
    if not bench.check.that("backward", len(saved) == count[0], changed):
        raise Abandoned
    call.backward().judge()


def _frozen(bench: Bench, problem: Problem) -> None:
    for wants in (*([name] for name in DIFFERENTIABLE), ["x", "weights"], EXPERT_WEIGHTS):
        Call(bench, problem, wants).solve()


def _strided(bench: Bench, problem: Problem) -> None:
    """Autograd itself makes such gradients, behind a slice, a transpose or a sum, so they cannot be refused."""
    for layout in ("a slice of wider rows", "stored with its last two axes exchanged"):
        call = Call(bench, problem, DIFFERENTIABLE)
        call.grad = VIEWS[layout](call.grad)
        call.solve()
    for row in (problem.grad[:1], problem.grad.abs().max().reshape(1, 1)):
        call = Call(bench, replace(problem, grad=row.expand_as(problem.grad)), DIFFERENTIABLE)
        call.grad = row.to(bench.trial.device).expand_as(call.grad)
        call.solve()


_SCHEDULES: dict[str, Callable[[Bench, Problem], None]] = {
    "six microbatches live": _live,
    "weights updated in place": _updated,
    "activation recompute": _recomputed,
    "some inputs frozen": _frozen,
    "a strided gradient": _strided,
}
