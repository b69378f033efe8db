"""What do the subject's own GEMMs and activation make of dense weights? Only another subject can say if it agrees."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.case import RoutingSample
from epgate.gates.core.context import RankContext
from epgate.gates.experts.bench import Bench, Call
from epgate.gates.experts.problem import Problem, ordinary_problem
from epgate.gates.identify.sums import record
from epgate.gates.routing import route

TOKENS = 12
LARGE = 2.0**14  # added to a sum of about 1, it leaves FP32 with little more than BF16's precision


def _problem(trial: RankContext) -> Problem:
    """Each token has one slot of weight 1, so that the sum over slots has no say."""
    routes = route(RoutingSample("balanced"), replace(trial.geometry, max_tokens=TOKENS), 1, trial.seed)
    problem = ordinary_problem(trial.geometry, routes, trial.seed)
    return replace(problem, weights=torch.eye(trial.geometry.top_k)[torch.arange(TOKENS) % trial.geometry.top_k])


def _cancelling(problem: Problem) -> Problem:
    """Two large terms of every GEMM sum cancel, which brings the order of the rest into the leading bits."""
    x, gate_up, down = problem.x.clone(), problem.gate_up.clone(), problem.down.clone()
    x[:, -1] = x[:, 0]
    halves = gate_up.unflatten(1, (2, -1))
    halves[:, :, -1] = halves[:, :, 0]
    for matrix in (gate_up, down):
        matrix[:, :, 0] *= LARGE
        matrix[:, :, -1] = -matrix[:, :, 0]
    return replace(problem, x=x, gate_up=gate_up, down=down)


def run(trial: RankContext) -> None:
    bench, problem = Bench(trial), _problem(trial)
    if trial.params["cancelling"]:
        problem = _cancelling(problem)

    def ask(part: Tensor, again: bool) -> Tensor:
        mine = problem.subset(np.tile(part.numpy(), bench.world), np.full(bench.world, len(part)))
        return Call(bench, mine).forward().out

    record(trial, TOKENS, ask, trial.geometry.max_tokens)
