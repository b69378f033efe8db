"""The small MoE of the `training` gate: a softmax router and SwiGLU experts that learn a fixed nonlinear map."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from epgate.oracles.experts import OUT, ExpertPass
from epgate.subjects.protocols import Geometry

STEPS = 100
TOP_K = 2
FEATURES = 4  # of a sample that are not zero: few terms in a sum keep its bound sharp
_WARMUP, _PEAK_RATE, _ROUTER_RATE = 10, 1.0, 0.25


@dataclass
class Model:
    """FP32 master weights."""

    router: Tensor  # [E,H]
    gate_up: Tensor
    down: Tensor


class Task:
    def __init__(self, geometry: Geometry, samples: int, seed: int) -> None:
        self._geometry, self._samples, self._seed = geometry, samples, seed
        self._teacher = torch.randn(geometry.hidden, geometry.hidden, generator=self._generator(-1)) * FEATURES**-0.5

    def _generator(self, step: int) -> torch.Generator:
        return torch.Generator().manual_seed((self._seed * 1009 + step + 2) % 2**63)

    def model(self) -> Model:
        generator, geometry = self._generator(-2), self._geometry
        experts, hidden, inner = geometry.experts, geometry.hidden, geometry.intermediate
        return Model(
            torch.randn(experts, hidden, generator=generator) * FEATURES**-0.5,
            torch.randn(experts, 2 * inner, hidden, generator=generator) * FEATURES**-0.5,
            torch.randn(experts, hidden, inner, generator=generator) * inner**-0.5,
        )

    def samples(self, step: int) -> tuple[Tensor, Tensor]:
        """BF16 inputs, and their targets."""
        generator, shape = self._generator(step), (self._samples, self._geometry.hidden)
        columns = torch.randint(shape[1], (shape[0], FEATURES), generator=generator)
        x = torch.zeros(shape).scatter_(1, columns, torch.rand(columns.shape, generator=generator) + 0.5).bfloat16()
        return x, torch.tanh(x.float() @ self._teacher)


def rate(step: int) -> float:
    """A linear warm-up, then a cosine."""
    return _PEAK_RATE * min((step + 1) / _WARMUP, 0.55 + 0.45 * math.cos(math.pi * step / STEPS))


def route(router: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    logits, ids = (x.float() @ router.T).topk(TOP_K, dim=1)
    return ids, logits.softmax(dim=1)


def update(model: Model, x: Tensor, d_scores: Tensor, d_gate_up: Tensor, d_down: Tensor, rate: float) -> None:
    """One step of SGD."""
    ids, scores = route(model.router, x)
    d_chosen = scores * (d_scores - (scores * d_scores).sum(dim=1, keepdim=True))
    d_logits = torch.zeros(len(x), len(model.router)).scatter_(1, ids, d_chosen)
    model.router -= _ROUTER_RATE * rate * d_logits.T @ x.float()
    model.gate_up -= rate * d_gate_up
    model.down -= rate * d_down


def loss(out: Tensor, target: Tensor) -> Tensor:
    """Half the squared error of a sample, on average."""
    return (out - target).square().sum() / (2 * len(out))


def loss_gradient(out: Tensor, target: Tensor) -> Tensor:
    return (out - target) / len(out)


def loss_slack(out: Tensor, slack: Tensor, target: Tensor) -> Tensor:
    """The most that the loss moves when each output moves by its slack."""
    return ((out - target).abs() * slack + slack.square() / 2).sum() / len(out)


def oracle_step(model: Model, x: Tensor, target: Tensor, rate: float) -> float:
    """One step of the unsharded model in FP64. Returns the loss before it."""
    inputs = x, *route(model.router, x), model.gate_up, model.down
    out = ExpertPass.of(*inputs, torch.zeros_like(x)).exact(OUT)
    oracle = ExpertPass.of(*inputs, loss_gradient(out, target))
    d_scores, d_gate_up, d_down = (oracle.exact(name).float() for name in ("weights", "w_gate_up", "w_down"))
    update(model, x, d_scores, d_gate_up, d_down, rate)
    return float(loss(out, target))
