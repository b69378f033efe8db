"""The whole world's input to one forward and backward pass, and what must come of it."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from epgate.gates.routing import Ints, Routes
from epgate.oracles.experts import OUT, SATURATED, SwiGLU
from epgate.subjects.protocols import Geometry

_LIVE_WEIGHTS = 2**21  # in one projection of all experts; the FP64 oracle holds several copies
_FEWEST_LIVE = 16


@dataclass(frozen=True)
class Steps:
    """Each input is a whole multiple of its step, a power of two. `x * gate` must saturate SiLU."""

    x: float = 1.0
    gate: float = SATURATED
    up: float = 0.5
    down: float = 2.0**-6
    weights: float = 0.25
    grad: float = 0.5

    def unit(self, name: str, channels: int) -> Tensor:
        """What every term of this result is a whole multiple of. A gate of zero has the slope 1/2."""
        out = self.x**2 * self.gate * self.up * self.down * self.weights
        if name == "w_gate_up":
            step = torch.tensor([2 * self.gate, self.up]).repeat_interleave(channels)[:, None]
        else:
            step = torch.tensor({OUT: self.grad, "x": 2 * self.x, "weights": self.weights, "w_down": self.down}[name])
        return out * self.grad / step.double()


@dataclass(frozen=True)
class Problem:
    """G tokens in the world, and C live intermediate channels an expert. The others have zero weights."""

    routes: Routes
    x: Tensor  # BF16 [G,H]
    weights: Tensor  # FP32 [G,K]
    gate_up: Tensor  # BF16 [E,2C,H]
    down: Tensor  # BF16 [E,H,C]
    grad: Tensor  # BF16 [G,H]
    channels: Tensor | None  # [E,C], ascending; None where C = I
    # Set where the inputs are whole numbers, and no projection adds terms of opposite signs.
    steps: Steps | None = None

    @property
    def ids(self) -> Tensor:
        return torch.from_numpy(self.routes.ids)

    def subset(self, tokens: Ints, counts: Ints) -> "Problem":
        """These tokens, dealt to the ranks anew."""
        at, routes = torch.from_numpy(tokens), Routes(self.routes.ids[tokens], counts)
        return replace(self, routes=routes, x=self.x[at], weights=self.weights[at], grad=self.grad[at])

    def oracle(self, tokens: slice = slice(None), experts: Tensor | None = None) -> SwiGLU:
        """For these tokens, and of their routes those to these `experts`, which are then numbered from 0."""
        ids, gate_up, down = self.ids[tokens], self.gate_up, self.down
        if experts is not None:
            numbers = torch.full((len(down) + 1,), -1).index_copy(0, experts, torch.arange(len(experts)))
            ids, gate_up, down = numbers[ids], gate_up[experts], down[experts]
        return SwiGLU(self.x[tokens], ids, self.weights[tokens], gate_up, down, self.grad[tokens])

    def slack(self, oracle: SwiGLU, name: str) -> Tensor:
        """How far each element of a sound subject's result may be from the oracle's."""
        if self.steps is None:
            return oracle.slack(name)
        return oracle.whole_slack(name, self.steps.unit(name, self.down.shape[2]))


def rows_by_expert(ids: Ints, experts: int) -> Ints:
    return np.bincount(ids[ids >= 0], minlength=experts)


def bf16(values: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, dtype=np.float32)).bfloat16()


def live_channels(geometry: Geometry, rng: np.random.Generator) -> tuple[int, Tensor | None]:
    """All channels of a small model. Of a large one: the first, the last, and one from each stretch between."""
    count = max(_FEWEST_LIVE, _LIVE_WEIGHTS // (geometry.experts * geometry.hidden))
    if count >= geometry.intermediate:
        return geometry.intermediate, None
    edges = np.arange(count + 1) * geometry.intermediate // count
    channels = rng.integers(edges[:-1], edges[1:], (geometry.experts, count))
    channels[:, 0], channels[:, -1] = 0, geometry.intermediate - 1
    return count, torch.from_numpy(channels)


def ordinary_problem(geometry: Geometry, routes: Routes, seed: int) -> Problem:
    """Dense normal values, scaled as in a freshly initialised model."""
    rng = np.random.default_rng([seed, 11])
    live, channels = live_channels(geometry, rng)
    tokens, hidden, experts = len(routes.ids), geometry.hidden, geometry.experts
    generator = torch.Generator().manual_seed(int(rng.integers(2**62)))

    def normal(scale: float, *shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).mul_(scale).bfloat16()

    weights = torch.from_numpy(rng.uniform(0.05, 1.0, routes.ids.shape).astype(np.float32))
    gate_up, down = normal(hidden**-0.5, experts, 2 * live, hidden), normal(live**-0.5, experts, hidden, live)
    return Problem(routes, normal(1, tokens, hidden), weights, gate_up, down, normal(1, tokens, hidden), channels)
