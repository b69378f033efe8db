"""The small MoE of the `training` gate: a softmax router and SwiGLU experts that learn a fixed nonlinear map."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from epgate.oracles.layer import moe_layer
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
            (torch.randn(experts, hidden, generator=generator) * FEATURES**-0.5).requires_grad_(),
            torch.randn(experts, 2 * inner, hidden, generator=generator) * FEATURES**-0.5,
            torch.randn(experts, hidden, inner, generator=generator) * inner**-0.5,
        )

    def samples(self, step: int) -> tuple[Tensor, Tensor]:
        """BF16 inputs, and their targets."""
        generator, shape = self._generator(step), (self._samples, self._geometry.hidden)
        columns = torch.randint(shape[1], (shape[0], FEATURES), generator=generator)
        x = torch.zeros(shape).scatter_(1, columns, torch.rand(columns.shape, generator=generator) + 0.5).bfloat16()
        return x, torch.tanh(x.float() @ self._teacher)


def shard_geometry(geometry: Geometry, experts: int) -> Geometry:
    return replace(geometry, experts=experts)


def rate(step: int) -> float:
    """A linear warm-up, then a cosine."""
    return _PEAK_RATE * min((step + 1) / _WARMUP, 0.55 + 0.45 * math.cos(math.pi * step / STEPS))


def route(router: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Ids, and scores that still hang on the router."""
    logits, ids = (x.float() @ router.T).topk(TOP_K, dim=1)
    return ids, logits.softmax(dim=1)


def update_router(router: Tensor, scores: Tensor, d_scores: Tensor, rate: float) -> None:
    (gradient,) = torch.autograd.grad((scores * d_scores).sum(), router)
    router.data -= _ROUTER_RATE * rate * gradient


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
    ids, scores = route(model.router, x)
    inputs = x, ids, scores.detach(), lambda expert: (model.gate_up[expert], model.down[expert])
    out = moe_layer(*inputs, torch.zeros_like(x))[0].out
    value, _ = moe_layer(*inputs, loss_gradient(out, target))
    for expert, gradient in value.d_gate_up.items():
        model.gate_up[expert] -= rate * gradient
        model.down[expert] -= rate * value.d_down[expert]
    update_router(model.router, scores, value.d_weights.float(), rate)
    return float(loss(out, target))
