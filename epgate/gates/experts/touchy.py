"""A problem on which any change in the order of a sum changes many BF16 results.

On ordinary values another FP32 order moves one result in tens of thousands. Here each sum holds two large terms
that cancel, and what is added between them is rounded coarsely. A third of the tokens stay ordinary.
"""

import numpy as np
import torch

from epgate.gates.experts.problem import Problem, ordinary_problem
from epgate.gates.routing import dealt
from epgate.subjects.protocols import Geometry

LARGE = 2.0**9


def _short(values: torch.Tensor) -> None:
    """Clear the last two bits in place, so that BF16 holds three times each value."""
    values.view(torch.int16).bitwise_and_(-4)


def touchy_problem(geometry: Geometry, tokens: int, seed: int) -> Problem:
    """Even tokens all go to the same K experts. It is the same at every world, and is not yet dealt to ranks."""
    rng, experts, slots = np.random.default_rng([seed, 16]), geometry.experts, geometry.top_k
    keys = rng.random((tokens, experts))
    keys[::2] = keys[0]
    # The first and last expert are twins, which these tokens weigh with large opposite weights.
    twinned = (np.arange(tokens) % 3 == 1) & (slots > 2)
    keys[twinned, 0] = keys[twinned, -1] = keys[::2, 0] = keys[::2, -1] = -1
    ids = rng.permuted(np.argsort(keys, axis=1, kind="stable")[:, :slots], axis=1)
    problem = ordinary_problem(geometry, dealt(ids, 1), seed)
    x, gate_up, down, weights = problem.x, problem.gate_up, problem.down, problem.weights

    live = down.shape[2]
    if geometry.hidden > 3:
        gate_up[:, :, -2] = gate_up[:, :, 0]
        x[2::3, 0] *= LARGE
        x[2::3, -2] = -x[2::3, 0]
    if live > 3:
        # A twin channel with three times the up value: the two cancel, and their rounding errors do not.
        _short(gate_up[:, live])
        _short(down[:, ::2, 0].mul_(LARGE))
        gate_up[:, live - 2], gate_up[:, -2] = gate_up[:, 0], 3 * gate_up[:, live]
        down[:, ::2, -2] = -down[:, ::2, 0]
        down[:, ::2, 0] *= 3
    if slots > 2:
        gate_up[-1], down[-1] = gate_up[0], down[0]
        large = (LARGE * weights[:, :1]).expand_as(weights)
        for expert, sign in ((0, 1), (experts - 1, -1)):
            chosen = torch.from_numpy(twinned[:, None] & (ids == expert))
            weights[chosen] = sign * large[chosen]
    return problem
