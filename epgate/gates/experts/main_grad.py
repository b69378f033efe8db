"""Does backward add both weight gradients into `main_grad` in FP32, and refuse a buffer of another shape?"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from epgate.gates.core.case import Case, CaseBuilder, RoutingSample
from epgate.gates.core.context import RankContext, SubjectError
from epgate.gates.experts.bench import Bench, Call, set_main_grad
from epgate.gates.experts.microbatches import split
from epgate.gates.experts.problem import Problem, Steps
from epgate.gates.experts.sizes import oblong, own_case, small
from epgate.gates.experts.views import VIEWS
from epgate.gates.experts.whole import whole_problem
from epgate.gates.wgrad.accumulator import ROOM, Accumulator
from epgate.oracles.experts import DIFFERENTIABLE, EXPERT_WEIGHTS, OUT

TOKENS = 200  # in the world
STEPS = Steps(up=2 * Steps.gate)  # both halves of the first projection's gradient then step by the same unit


def cases(setting: CaseBuilder) -> Iterator[Case]:
    tokens = -(-TOKENS // setting.world)
    yield own_case(setting, "three microbatches", RoutingSample("empty-experts"), {"max_tokens": tokens})
    for routing in ("balanced", "hot-expert", "all-empty"):
        yield setting.case(f"H = I, {routing}", RoutingSample(routing), small(setting, tokens), again=True)
    for layout in VIEWS:
        yield setting.case(f"main_grad as {layout}", None, small(setting, tokens), layout=layout)
    for name in EXPERT_WEIGHTS:
        yield setting.case(f"{name}.main_grad transposed", None, oblong(setting, tokens), transposed=name)


def run(trial: RankContext) -> None:
    bench = Bench(trial)
    problem = _wide_sums(whole_problem(trial.geometry, bench.routes(), trial.seed, STEPS), trial.seed)
    if name := trial.params.get("transposed"):
        _refuses_transposed(bench, problem, name)
        return
    calls = split(bench, problem)
    try:
        _accumulates(bench, problem, calls)
    except SubjectError as error:
        if "layout" not in trial.params or not error.is_refusal:
            raise
        trial.check.count("refusal", 1)
        trial.notes.add(f"refuses main_grad as {trial.params['layout']}")
    if trial.params.get("again"):
        # An optimizer may give the same weights a new buffer.
        trial.check.step = 1
        _accumulates(bench, problem, [Call(bench, call.problem, DIFFERENTIABLE, calls[0]) for call in calls])


def _wide_sums(problem: Problem, seed: int) -> Problem:
    """Each token's own arithmetic stays exact in BF16, but a sum over tokens needs twice the bits."""
    oracle = problem.oracle()
    exact = ~(problem.slack(oracle, OUT).any(dim=1) | problem.slack(oracle, "x").any(dim=1))
    largest = max(float(oracle.size(name).max()) / _unit(name) for name in EXPERT_WEIGHTS)
    bits = np.random.default_rng([seed, 19]).choice([0, 0, 4, 8, 9], len(exact))
    scale = torch.from_numpy(np.exp2(np.minimum(bits, int(np.log2(ROOM / max(largest, 1))))))
    return replace(problem, grad=problem.grad * (scale * exact).bfloat16()[:, None])


def _unit(name: str) -> float:
    return float(STEPS.unit(name, 1).min())


def _accumulates(bench: Bench, problem: Problem, calls: list[Call]) -> None:
    trial, leaves = bench.trial, {name: calls[0].inputs[name] for name in EXPERT_WEIGHTS}
    buffers = {name: Accumulator(leaf.shape, _unit(name), trial.seed, trial.device) for name, leaf in leaves.items()}
    view = VIEWS.get(trial.params.get("layout", ""), lambda tensor: tensor)
    given = {name: view(buffer.tensor) for name, buffer in buffers.items()}
    for name, leaf in leaves.items():
        set_main_grad(leaf, given[name])
    # A layout may be refused, but only before anything is written.
    before = {name: tensor.clone() for name, tensor in given.items()} if "layout" in trial.params else {}
    try:
        calls[0].forward()
        calls[1].forward().backward()
        calls[0].backward()
        calls[2].forward().backward()
    except SubjectError:
        for name, start in before.items():
            trial.check.bits("backward", f"{name}.main_grad, written before the refusal,", given[name], start)
        raise

    owed = bench.owed(problem)
    for name in EXPERT_WEIGHTS:
        replaced = f"{name}.main_grad was replaced; the optimizer still holds the old buffer"
        trial.check.that("backward", getattr(leaves[name], "main_grad", None) is given[name], replaced)
        buffers[name].check(trial.check, "backward", f"{name}.main_grad")
        if given[name] is not buffers[name].tensor:
            buffers[name].tensor.copy_(given[name])
        buffers[name].take_away_start()
        set_main_grad(leaves[name], buffers[name].tensor)
        calls[0].judge_expert_gradient(name, owed, rigid=True)


def _both_passes(call: Call) -> None:
    call.forward().backward()


def _refuses_transposed(bench: Bench, problem: Problem, wrong: str) -> None:
    trial = bench.trial
    for stored_so in (True, False):
        call, buffers = Call(bench, problem, DIFFERENTIABLE), {}
        for name in EXPERT_WEIGHTS:
            experts, rows, columns = call.inputs[name].shape
            shape = (experts, columns, rows) if name == wrong and stored_so else (experts, rows, columns)
            buffers[name] = Accumulator(shape, _unit(name), trial.seed, trial.device)
            tensor = buffers[name].tensor
            set_main_grad(call.inputs[name], tensor.transpose(1, 2) if name == wrong and not stored_so else tensor)
        what = f"a {wrong}.main_grad with its last two axes exchanged"
        trial.refuses("backward", what, partial(_both_passes, call))
        for name, buffer in buffers.items():
            buffer.check_intact(trial.check, f"{name}.main_grad")
