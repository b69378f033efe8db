"""An ordinary test of a transport or a combine: normal values, softmax weights, balanced routing."""

from typing import Any

import torch
from torch import Tensor

from epgate.gates import wire
from epgate.gates.batch import routes_of
from epgate.gates.core.context import RankContext

Pairs = list[tuple[Tensor, Tensor]]

GRADIENT_TOKENS = 64


def plain_run(trial: RankContext) -> Pairs:
    """Each result beside its FP64 reference."""
    subject, routes = trial.open(), routes_of(trial.scene)
    ids = torch.from_numpy(routes.ids[routes.span(trial.rank)])
    once = _transport if trial.declared.kind == "transport" else _combine
    pairs = once(trial, subject, ids, False)
    backward = trial.params["gradients"] and trial.declared.limits.backward
    return pairs + once(trial, subject, ids[:GRADIENT_TOKENS], True) if backward else pairs


def _leaves(trial: RankContext, rows: int, ids: Tensor, backward: bool) -> list[Tensor]:
    values = torch.randn(rows, trial.geometry.hidden, dtype=torch.bfloat16), torch.randn(ids.shape).softmax(dim=1)
    return [value.to(trial.device).requires_grad_(backward) for value in values]


def _paired(trial: RankContext, out: Tensor, exact: Tensor, leaves: list[Tensor], twins: list[Tensor]) -> Pairs:
    if not exact.requires_grad:
        return [(out, exact)]
    grad = torch.randn(out.shape).bfloat16()
    trial.call("backward", torch.autograd.backward, out, grad.to(trial.device))
    wanted = torch.autograd.grad(exact, twins, grad.double())
    got = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
    return [(out, exact), *zip(got, wanted, strict=True)]


def _combine(trial: RankContext, subject: Any, ids: Tensor, backward: bool) -> Pairs:
    rows, weights = leaves = _leaves(trial, ids.numel(), ids, backward)
    slot_to_row = ids.flatten().argsort(stable=True).argsort().view(ids.shape)
    twins = [leaf.detach().to("cpu", copy=backward).requires_grad_(backward) for leaf in leaves]
    exact = torch.zeros(len(ids), rows.shape[1], dtype=torch.float64)
    for at, share in zip(slot_to_row.unbind(1), twins[1].unbind(1), strict=True):
        exact = exact.addcmul(twins[0][at], share[:, None].double())
    out = trial.call("combine", subject.combine, rows, slot_to_row.to(trial.device), weights)
    return _paired(trial, out, exact, leaves, twins)


def _scale(ids: Tensor) -> Tensor:
    """What each expert multiplies by: a power of two, so that it adds no error of its own."""
    return torch.exp2(ids % 3 - 1.0)


def _transport(trial: RankContext, subject: Any, ids: Tensor, backward: bool) -> Pairs:
    x, weights = leaves = _leaves(trial, len(ids), ids, backward)
    twins = [wire.as_sent(trial.declared.wire, x.detach().cpu()), weights.detach().cpu()]
    twins = [twin.double().requires_grad_(backward) for twin in twins]
    rows, experts, handle = trial.call("dispatch", subject.dispatch, x, ids.to(trial.device), weights)
    outputs = wire.values(trial.declared.wire, rows).to(trial.device) * _scale(experts).bfloat16()[:, None]
    out = trial.call("combine", subject.combine, outputs, handle)
    return _paired(trial, out, twins[0] * (twins[1] * _scale(ids)).sum(dim=1, keepdim=True), leaves, twins)
