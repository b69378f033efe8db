"""What a tolerance test would see of an `experts` or `layer` subject. It is no gate, and judges nothing."""

import torch
from torch import Tensor

from epgate.gates.core.case import RoutingSample
from epgate.gates.core.check import Checker
from epgate.gates.core.context import RankContext
from epgate.gates.experts.bench import Bench, Call
from epgate.gates.experts.problem import ordinary_problem
from epgate.oracles.experts import EXPERT_WEIGHTS, OUT


def plain_run(trial: RankContext) -> list[tuple[Tensor, Tensor]]:
    """(got, FP64 reference) on the CPU, for random balanced input: this rank's output, then any gradients.

    The case's parameter `gradients` can turn those off. A missing one counts as zeros. No finding is recorded, but a
    malformed output raises `Abandoned`.
    """
    bench = Bench(trial)
    bench.check = Checker(trial.device)  # its findings are dropped
    problem = ordinary_problem(trial.geometry, bench.routes(RoutingSample("balanced")), trial.seed)
    call = Call(bench, problem, bench.gradients_if_any() if trial.params.get("gradients", True) else ()).forward()
    pairs = [(call.out.detach().to("cpu", copy=True), call.owed.exact(OUT))]
    if call.wants:
        call.backward()
    for name in call.wants:
        got, exact = call.gradient(name), call.owed.exact(name)
        if got is None:
            got = torch.zeros_like(exact)
        elif name in EXPERT_WEIGHTS:
            got = call.live("backward", name, name, got)
        pairs.append((got.cpu(), exact))
    return pairs
