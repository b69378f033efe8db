"""The small MoE of the `training` gate: a softmax router and experts that learn a fixed nonlinear map."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from epgate.gates.experts.form import formula, shapes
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
    stacks: list[Tensor]  # the two weights, then any biases


class Task:
    def __init__(self, geometry: Geometry, samples: int, seed: int) -> None:
        self._geometry, self._samples, self._seed = geometry, samples, seed
        self._teacher = torch.randn(geometry.hidden, geometry.hidden, generator=self._generator(-1)) * FEATURES**-0.5

    def _generator(self, step: int) -> torch.Generator:
        return torch.Generator().manual_seed((self._seed * 1009 + step + 2) % 2**63)

    def model(self) -> Model:
        generator, geometry = self._generator(-2), self._geometry
        experts, hidden, inner = geometry.experts, geometry.hidden, geometry.intermediate
        first, _, *biases = shapes(geometry).values()
        router = torch.randn(experts, hidden, generator=generator) * FEATURES**-0.5
        stacks = [
            torch.randn(experts, *first, generator=generator) * FEATURES**-0.5,
            torch.randn(experts, hidden, inner, generator=generator) * inner**-0.5,
            *(torch.randn(experts, *shape, generator=generator) / 4 for shape in biases),
        ]
        return Model(router, stacks)

    def samples(self, step: int) -> tuple[Tensor, Tensor]:
        """BF16 inputs, and their targets."""
        generator, shape = self._generator(step), (self._samples, self._geometry.hidden)
        columns = torch.randint(shape[1], (shape[0], FEATURES), generator=generator)
        x = torch.zeros(shape).scatter_(1, columns, torch.rand(columns.shape, generator=generator) + 0.5).bfloat16()
        return x, torch.tanh(x.float() @ self._teacher)


def rate(step: int, geometry: Geometry) -> float:
    """A linear warm-up, then a cosine. Steeper forms than plain SwiGLU would diverge at its rate."""
    peak = _PEAK_RATE if geometry.activation.name == "swiglu" and not geometry.bias else _PEAK_RATE / 4
    return peak * min((step + 1) / _WARMUP, 0.55 + 0.45 * math.cos(math.pi * step / STEPS))


def route(router: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    logits, ids = (x.float() @ router.T).topk(TOP_K, dim=1)
    return ids, logits.softmax(dim=1)


def update(model: Model, x: Tensor, d_scores: Tensor, d_stacks: Sequence[Tensor], rate: float) -> None:
    """One step of SGD."""
    ids, scores = route(model.router, x)
    d_chosen = scores * (d_scores - (scores * d_scores).sum(dim=1, keepdim=True))
    d_logits = torch.zeros(len(x), len(model.router)).scatter_(1, ids, d_chosen)
    model.router -= _ROUTER_RATE * rate * d_logits.T @ x.float()
    for stack, gradient in zip(model.stacks, d_stacks, strict=True):
        stack -= rate * gradient


def loss(out: Tensor, target: Tensor) -> Tensor:
    """Half the squared error of a sample, on average."""
    return (out - target).square().sum() / (2 * len(out))


def loss_gradient(out: Tensor, target: Tensor) -> Tensor:
    return (out - target) / len(out)


def loss_slack(out: Tensor, slack: Tensor, target: Tensor) -> Tensor:
    """The most that the loss moves when each output moves by its slack."""
    return ((out - target).abs() * slack + slack.square() / 2).sum() / len(out)


def oracle(
    geometry: Geometry, x: Tensor, ids: Tensor, scores: Tensor, stacks: Sequence[Tensor], grad: Tensor
) -> ExpertPass:
    (gate_up, down, *biases), on_input = stacks, geometry.weight_on_input
    return ExpertPass.of(
        x, ids, scores, gate_up, down, grad, formula=formula(geometry), biases=biases, on_input=on_input
    )


def oracle_step(geometry: Geometry, model: Model, x: Tensor, target: Tensor, rate: float) -> float:
    """One step of the unsharded model in FP64. Returns the loss before it."""
    inputs = geometry, x, *route(model.router, x), model.stacks
    out = oracle(*inputs, torch.zeros_like(x)).exact(OUT)
    backward = oracle(*inputs, loss_gradient(out, target))
    d_scores, *d_stacks = (backward.exact(name).float() for name in ("weights", *shapes(geometry)))
    update(model, x, d_scores, d_stacks, rate)
    return float(loss(out, target))
