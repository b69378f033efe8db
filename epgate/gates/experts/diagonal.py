"""Experts with one term in every sum, so that an output shows one activation and nothing else.

Channel c reads its gate from column c and its up value from column c + C, and writes to column c.
"""

import numpy as np
import torch
from torch import Tensor

from epgate.gates.experts.bench import Bench
from epgate.gates.experts.problem import Problem, live_channels
from epgate.gates.routing import Routes
from epgate.subjects.protocols import Geometry


def width(geometry: Geometry) -> int:
    """C: how many channels one token can try."""
    return min(live_channels(geometry, np.random.default_rng(0))[0], geometry.hidden // 2)


def diagonal_problem(bench: Bench, routes: Routes, x: Tensor, weights: Tensor, factors: Tensor) -> Problem:
    """`x` [G,2,C] holds gates and up values, `factors` [3,C] the three projections' weights, alike in all experts.

    One slot of each token gets its entry of `weights` [G], and the rest zero. The output's gradient is 1.
    """
    geometry, (tokens, _, count) = bench.geometry, x.shape
    live, channels = live_channels(geometry, np.random.default_rng(bench.trial.seed))
    at = torch.arange(count)
    gate_up = torch.zeros(geometry.experts, 2 * live, geometry.hidden, dtype=torch.bfloat16)
    down = torch.zeros(geometry.experts, geometry.hidden, live, dtype=torch.bfloat16)
    gate_up[:, at, at], gate_up[:, live + at, count + at], down[:, at, at] = factors.bfloat16()
    rows = torch.zeros(tokens, geometry.hidden, dtype=torch.bfloat16)
    rows[:, : 2 * count] = x.flatten(1)
    chosen = torch.arange(geometry.top_k) == torch.arange(tokens)[:, None] % geometry.top_k
    return Problem(routes, rows, chosen * weights.float()[:, None], gate_up, down, torch.ones_like(rows), channels)
