"""The whole world's input to one forward and backward pass, and what must come of it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from epgate.gates.routing import Ints, Routes
from epgate.oracles.experts import SATURATED, layer_slack, whole_slack
from epgate.oracles.layer import Layer, moe_layer
from epgate.subjects.protocols import Geometry

_LIVE_WEIGHTS = 2**22  # in one projection of all experts; the FP64 oracle holds several copies
_FEWEST_LIVE = 32


@dataclass(frozen=True)
class Steps:
    """Each input is a whole multiple of its step, a power of two. `x * gate` must saturate SiLU."""

    x: float = 1.0
    gate: float = SATURATED
    up: float = 0.5
    down: float = 2.0**-6
    weights: float = 0.25
    grad: float = 0.5

    @property
    def out(self) -> float:
        return self.x**2 * self.gate * self.up * self.down * self.weights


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

    def expert(self, expert: int) -> tuple[Tensor, Tensor]:
        return self.gate_up[expert], self.down[expert]

    def subset(self, tokens: Ints, counts: Ints) -> "Problem":
        """These tokens, dealt to the ranks anew."""
        at, routes = torch.from_numpy(tokens), Routes(self.routes.ids[tokens], counts)
        return replace(self, routes=routes, x=self.x[at], weights=self.weights[at], grad=self.grad[at])

    @cached_property
    def answer(self) -> tuple[Layer, Layer]:
        """The FP64 values, and how far from them each element of a sound subject's may be."""
        inputs = self.x, self.ids, self.weights, self.expert, self.grad
        value, size = moe_layer(*inputs)
        if self.steps is None:
            return value, layer_slack(*inputs)
        steps, slots = self.steps, self.ids.shape[1]
        loss = steps.out * steps.grad
        # A gate of zero has the slope 1/2.
        halves = torch.tensor([loss / steps.gate / 2, loss / steps.up], dtype=torch.float64)
        gate_up_unit = halves.repeat_interleave(self.down.shape[2])[:, None]
        rows = rows_by_expert(self.routes.ids, len(self.down))
        return value, Layer(
            whole_slack(size.out, steps.out, slots),
            whole_slack(size.d_x, loss / steps.x / 2, slots),
            whole_slack(size.d_weights, loss / steps.weights, 0),
            {e: whole_slack(part, gate_up_unit, int(rows[e])) for e, part in size.d_gate_up.items()},
            {e: whole_slack(part, loss / steps.down, int(rows[e])) for e, part in size.d_down.items()},
        )


def rows_by_expert(ids: Ints, experts: int) -> Ints:
    return np.bincount(ids[ids >= 0], minlength=experts)


def dealt(ids: Ints, world: int) -> Routes:
    """These tokens, shared evenly among the ranks."""
    return Routes(ids, np.array([len(part) for part in np.array_split(ids, world)], dtype=np.int64))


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
