"""Ways to read a subject's arithmetic from outside, for `identify` and `selftest` too."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates.case import Draw
from epgate.gates.experts.bench import Bench, Call
from epgate.gates.experts.problem import Problem, live_channels, ordinary_problem
from epgate.gates.routing import Routes
from epgate.gates.trial import Trial
from epgate.oracles.experts import SATURATED
from epgate.oracles.layer import moe_layer

# A GEMM may flush subnormals, so tokens with one are passed larger, and their weights smaller, by this much.
_LIFT = 2.0**40


def weighted_sum(trial: Trial, subject: Any, terms: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The subject's output [T,H], on the CPU, when expert `ids[t,k]` gives token t exactly the row `terms[t,k]`.

    Token t opens channel t alone, with activation 1, so each expert returns column t of its down projection.
    H, E and K must be `trial.geometry`'s. Any T and I will do: it takes one call for every min(H, I, max_tokens)
    tokens. Terms of active slots must be finite, a token's ids distinct, and a term of -0 arrives as +0.
    Every rank of a `layer` passes the same arguments, sends all of the tokens, and gets the whole result.
    """
    bench, geometry = Bench(trial, subject), trial.geometry
    live, channels = live_channels(geometry, np.random.default_rng(trial.seed))
    terms, ids, weights = terms.cpu().masked_fill(ids.cpu()[:, :, None] < 0, 0.0), ids.cpu(), weights.cpu()
    subnormal = ((terms != 0) & (terms.abs() < torch.finfo(torch.bfloat16).tiny)).flatten(1).any(dim=1)
    lift = torch.where(subnormal, _LIFT, 1.0)[:, None]
    terms, weights = (terms.float() * lift[:, :, None]).bfloat16(), weights / lift

    batch = min(live, geometry.hidden, geometry.max_tokens)
    gate_up = torch.zeros(geometry.experts, 2 * live, geometry.hidden, dtype=torch.bfloat16)
    at = torch.arange(batch)
    gate_up[:, at, at], gate_up[:, live + at, at] = SATURATED, 1 / SATURATED
    results = [terms.new_zeros(0, geometry.hidden)]
    for part in torch.arange(len(ids)).split(batch) if len(ids) else ():
        down = torch.zeros(geometry.experts, geometry.hidden, live, dtype=torch.bfloat16)
        token, slot = (ids[part] >= 0).nonzero(as_tuple=True)
        down[ids[part][token, slot], :, token] = terms[part][token, slot]
        x = torch.eye(len(part), geometry.hidden, dtype=torch.bfloat16).repeat(bench.world, 1)
        routes = Routes(ids[part].repeat(bench.world, 1).numpy(), np.full(bench.world, len(part)))
        problem = Problem(routes, x, weights[part].repeat(bench.world, 1), gate_up, down, x, channels)
        results.append(Call(bench, problem).forward().out.detach().to("cpu", copy=True))
        trial.tick()
    return torch.cat(results)


def plain_run(trial: Trial) -> tuple[Tensor, Tensor]:
    """This rank's output for ordinary random balanced input, and the FP64 one."""
    bench = Bench(trial)
    problem = ordinary_problem(trial.geometry, bench.routes(Draw("balanced")), trial.seed)
    call = Call(bench, problem).forward()
    mine = call.span
    value, _ = moe_layer(problem.x[mine], problem.ids[mine], problem.weights[mine], problem.expert, problem.grad[mine])
    return call.out.detach().cpu(), value.out
