"""Makes an `experts` or `layer` subject sum given terms, so that its arithmetic can be read from outside."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.context import RankContext
from epgate.gates.experts.bench import Bench, Call
from epgate.gates.experts.problem import Problem, live_channels
from epgate.gates.routing import Routes
from epgate.oracles.experts import SATURATED

# A GEMM may flush subnormals, so tokens with one are passed larger, and their weights smaller, by this much.
_LIFT = 2.0**40


def weighted_sum(trial: RankContext, subject: Any, terms: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The subject's BF16 output [T,H], on the CPU, when expert `ids[t,k]` gives token t exactly the row `terms[t,k]`.

    `subject` comes from `trial.open()`. `terms` is BF16 [T,K,H], `ids` int64 [T,K] and `weights` FP32 [T,K], with H, E
    and K as in `trial.geometry`. Ids name experts, and -1 is an inactive slot. A token's ids must be distinct and the
    terms of its active slots finite. A term of -0 arrives as +0.

    Token t opens channel t alone, with activation 1, so each expert returns column t of its down projection. Any T
    will do: it takes one call for every min(H, I, max_tokens) tokens. Every rank of a `layer` passes the same
    arguments, sends all of the tokens, and gets the whole result. A subject that applies its routing weights before
    the down projection shows as one that narrows them to BF16.

    It judges no values. A malformed output is a finding and raises `Abandoned`; what the subject raises comes as
    `SubjectError`.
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
