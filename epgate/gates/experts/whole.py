"""Problems in small whole numbers, on which every order of summation and every rounding gives the same answer.

Gates are zero or saturated, so the layer is a polynomial. Each projection of each expert has a wiring of its own
that touches every column and every live channel. Inputs are thinned until nearly all elements stay within BF16's
8 bits; the densities decide only how many do, since the oracle works out for each element whether it is exact.
"""

import numpy as np
from numpy.typing import NDArray

from epgate.gates.experts.problem import Problem, Steps, bf16, live_channels, rows_by_expert
from epgate.gates.routing import Routes
from epgate.subjects.protocols import Geometry

Floats = NDArray[np.float32]
_WEIGHTS = np.array([0, 1, 2, 3, -1, -2], np.float32)


def _signs(rng: np.random.Generator, *shape: int) -> Floats:
    return (rng.integers(0, 2, shape, dtype=np.int8) * 2 - 1).astype(np.float32)


def _wiring(rng: np.random.Generator, experts: int, live: int, hidden: int) -> Floats:
    """[E,C,H] of zeros and ones, with as few ones as leave no row and no column empty."""
    edges = np.arange(max(live, hidden))
    channel, column = (rng.permuted(np.tile(edges % size, (experts, 1)), axis=1) for size in (live, hidden))
    wiring = np.zeros((experts, live, hidden), np.float32)
    wiring[np.arange(experts)[:, None], channel, column] = 1
    # Ragged tiles meet in the last corner.
    wiring[-1::-2, -1, -1] = 1
    return wiring


def _sparse(rng: np.random.Generator, density: float | NDArray[np.float64], tokens: int, hidden: int) -> Floats:
    draw = rng.random((tokens, hidden), dtype=np.float32)
    return (draw < density).astype(np.float32) + (draw < density / 2)


def _gradient(rng: np.random.Generator, routes: Routes, experts: int, live: int, hidden: int) -> Floats:
    """The more rows a token's experts have, the fewer of its columns get a gradient."""
    tokens = len(routes.ids)
    busiest = np.append(rows_by_expert(routes.ids, experts), 1)[routes.ids].max(axis=1, initial=1)
    density = np.minimum(min(0.5, 16 / live), 6 / busiest) * min(1.0, live / hidden)
    grad = _sparse(rng, density[:, None], tokens, hidden)
    # A row with no gradient could be lost unseen.
    marked = np.flatnonzero(rng.random(tokens) * busiest < 8 * min(hidden, 4 * live))
    grad[marked, rng.integers(0, hidden, len(marked))] = 1
    return grad * _signs(rng, tokens, hidden)


def whole_problem(
    geometry: Geometry, routes: Routes, seed: int, steps: Steps | None = None, *, full_bits: bool = False
) -> Problem:
    """With `full_bits`, some values of every input use all 8 bits, and fewer terms meet in each sum."""
    steps, rng = steps or Steps(), np.random.default_rng([seed, 12])
    live, channels = live_channels(geometry, rng)
    (tokens, slots), hidden, experts = routes.ids.shape, geometry.hidden, geometry.experts

    density = min(0.9, 1.3 * live / hidden) * min(1.0, 8 / slots * min(1.0, hidden / live)) ** 0.5
    x = _sparse(rng, density, tokens, hidden)
    gate, up, down = (_wiring(rng, experts, live, hidden) for _ in range(3))
    grad = _gradient(rng, routes, experts, live, hidden)
    # Inactive slots have weights too, and an active slot of weight zero still has a gradient.
    weights = rng.choice(_WEIGHTS, (tokens, slots), p=[0.04, 0.3, 0.25, 0.2, 0.13, 0.08])
    if full_bits:
        x, grad = np.sign(x), np.sign(grad)
        weights = (np.arange(slots) == rng.integers(0, slots, (tokens, 1))).astype(np.float32)
        for values in (x, gate, up, down, grad, weights):
            chosen = np.flatnonzero(values)
            chosen = chosen[rng.random(len(chosen)) < 1 / 6]
            values.flat[chosen] *= 2 * rng.integers(64, 128, len(chosen)) + 1

    # Signs go by column and by channel, so that they cancel out of each projection's terms.
    inner, channel, outer = _signs(rng, hidden), _signs(rng, experts, live, 1), _signs(rng, experts, 1, hidden)
    gate_up = np.concatenate([gate * (inner * steps.gate), up * (channel * steps.up) * inner], axis=1)
    return Problem(
        routes,
        bf16(x * inner * steps.x),
        bf16(weights * steps.weights).float(),
        bf16(gate_up),
        bf16(down * (channel * steps.down) * outer).transpose(1, 2).contiguous(),
        bf16(grad * steps.grad),
        channels,
        steps,
    )
