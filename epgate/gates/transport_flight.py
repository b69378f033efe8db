"""A flight through a transport: real dispatch, scripted experts, real combine."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates import wire
from epgate.gates.batch import Batch
from epgate.gates.core.check import raw
from epgate.gates.core.context import Abandoned, RankContext
from epgate.gates.diagnosis import explain_delivery
from epgate.gates.fields import Field
from epgate.gates.flight import NAN, Flight
from epgate.gates.routing import Ints
from epgate.oracles import gradients


class _ScriptedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor | None, parameter: Tensor, routes: Tensor, flight: "TransportFlight") -> Tensor:
        # Saved as real experts save their input, so that activation recompute replaces it.
        ctx.save_for_backward(routes)
        ctx.flight = flight
        return flight.script(flight.batch.outputs, routes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, None]:
        (routes,) = ctx.saved_tensors
        ctx.flight.row_gradients.append((grad.detach().clone(), routes))
        return (
            ctx.flight.script(ctx.flight.batch.row_grads, routes) if ctx.needs_input_grad[0] else None,
            None,
            None,
            None,
        )


def _canonical_order(rows: Tensor, experts: Ints) -> Ints:
    """Sort by expert, then by content: the same order for the same rows, however they came."""
    content = raw(rows).contiguous().numpy()
    order = np.argsort(content.view(f"V{content.shape[1] * content.itemsize}")[:, 0], kind="stable")
    return order[np.argsort(experts[order], kind="stable")]


class TransportFlight(Flight):
    def __init__(self, trial: RankContext, subject: Any, batch: Batch, wants: Collection[str] = ()) -> None:
        super().__init__(trial, subject, batch, wants)
        self.x = self.own(batch.x).to(trial.device)
        self.expert_ids = torch.from_numpy(self.ids[self.span]).to(trial.device, copy=True)
        self.row_gradients: list[tuple[Tensor, Tensor]] = []
        self.rows: Any  # as dispatch returned them
        self.row_experts: Tensor
        self.handle: Any
        self.outputs: Tensor  # what the experts give to combine

    def dispatch_inputs(self) -> dict[str, Tensor]:
        self.x.requires_grad_("rows" in self.wants)
        self.weights.requires_grad_("weights" in self.wants)
        inputs = {"x": self.x, "expert_ids": self.expert_ids, "weights": self.weights}
        return {name: self.present(name, tensor) for name, tensor in inputs.items()}

    def dispatch(self) -> None:
        inputs = self.dispatch_inputs()
        self.dirty()
        with self.trial.unchanged("dispatch", **inputs):
            result = self.trial.call("dispatch", self.subject.dispatch, *inputs.values())
        # A change during combine or backward is as bad as one during dispatch.
        self._inputs = {name: (tensor, tensor.detach().clone()) for name, tensor in inputs.items()}
        routes = self._identify(self._unpack(result))
        rows = self.rows if isinstance(self.rows, Tensor) and self.rows.dtype == torch.bfloat16 else None
        # Real experts have parameters, so their output needs a gradient whatever their input does.
        parameter = torch.zeros((), requires_grad=bool(self.wants))
        self.outputs = _ScriptedExperts.apply(rows, parameter, torch.from_numpy(routes), self)  # type: ignore[no-untyped-call]

    def combine_call(self) -> tuple[Callable[..., Any], dict[str, Tensor]]:
        return lambda rows: self.subject.combine(rows, self.handle), {"rows": self.present("rows", self.outputs)}

    def combine(self) -> Tensor:
        out = super().combine()
        for name, (tensor, before) in self._inputs.items():
            self.check.bits("combine", f"dispatch's input {name}, changed since,", tensor, before)
        return out

    def script(self, field: Field, routes: Tensor) -> Tensor:
        """[N,H] for rows whose (token, slot) are `routes` [2,N], and NaN on padding."""
        tokens, slots = routes.numpy()
        real = tokens >= 0
        rows = self.by_route(field, tokens[real], slots[real])
        if not real.all():
            rows = rows.new_full((len(real), rows.shape[1]), NAN).index_put_((torch.from_numpy(real),), rows)
        return rows.to(self.trial.device)

    def _unpack(self, result: object) -> Tensor:
        if not (isinstance(result, tuple | list) and len(result) == 3 and isinstance(result[1], Tensor)):
            self.check.fail("dispatch", "dispatch must return (rows, row_experts, handle), row_experts a tensor")
            raise Abandoned
        self.rows, self.row_experts, self.handle = result
        count = self.row_experts.numel()
        dtype = torch.int32 if self.row_experts.dtype == torch.int32 else torch.int64
        rows = wire.arrived(self.trial, self.rows, count)
        if not self.check.tensor("dispatch", "row_experts", self.row_experts, (count,), dtype) or rows is None:
            raise Abandoned
        self.keep("dispatch", "row_experts", self.row_experts)
        for part in self.rows if isinstance(self.rows, tuple) else (self.rows,):
            self.keep("dispatch", "the rows", part)
        return rows

    def _encoded(self, tokens: Ints) -> Tensor:
        return wire.encode(self.trial.declared.wire, self.batch.x(tokens, 0 * tokens))

    def _identify(self, rows: Tensor) -> Ints:
        """Check that exactly the due rows arrived, and return each row's (token, slot), -1 on padding: [2,N]."""
        labels = self.row_experts.cpu().numpy().astype(np.int64)
        real = np.flatnonzero(labels != -1)
        tokens, slots = np.nonzero(self.homes == self.trial.rank)
        distinct, repeat = np.unique(tokens, return_inverse=True)
        due, due_experts = self._encoded(distinct)[torch.from_numpy(repeat)], self.ids[tokens, slots]
        rows, labels = rows[torch.from_numpy(real)], labels[real]
        order, due_order = _canonical_order(rows, labels), _canonical_order(due, due_experts)
        routes = np.full((2, self.row_experts.numel()), -1)
        rows_sorted, due_sorted = rows[torch.from_numpy(order)], due[torch.from_numpy(due_order)]
        if np.array_equal(labels[order], due_experts[due_order]) and torch.equal(raw(rows_sorted), raw(due_sorted)):
            self.check.count("bits", due.numel() + len(due))
            routes[:, real[order]] = tokens[due_order], slots[due_order]
            return routes
        everyone = np.arange(len(self.ids))
        earlier = self.earlier if isinstance(self.earlier, TransportFlight) else None
        problem = explain_delivery(
            rows,
            labels.tolist(),
            self._encoded(everyone),
            list(zip(tokens.tolist(), due_experts.tolist(), strict=True)),
            [self.batch.routes.name(token) for token in range(len(everyone))],
            earlier._encoded(np.arange(len(earlier.ids))) if earlier else None,
        )
        self.check.fail("dispatch", problem)
        return routes

    def backward(self, through: Tensor | None = None) -> None:
        super().backward(through)
        due = bool((self.homes == self.trial.rank).any())
        reached = len(self.row_gradients) == 1 or not (due or self.row_gradients)
        self.check.that(
            "backward", reached, f"the experts' backward ran {len(self.row_gradients)} times, required once"
        )
        for grad, routes in self.row_gradients:
            real = routes[0] >= 0
            self.judge_rows(grad.cpu()[real], *routes[:, real].numpy())
            padding = grad.cpu()[~real]
            self.check.near("backward", "the gradient of padding", padding, torch.zeros(padding.shape).double(), 0.0)

    def _check_row_gradients(self) -> None:
        got = self.gradient_of("x", self.x)
        if got is None:
            return
        self.check.output(got)
        oracle = gradients.canonical_input_gradient if self.canonical_gradients else gradients.input_gradient
        want = oracle(self.by_slot(self.batch.row_grads), self.slots.ids)
        self.compare("backward", "the gradient of x", got, want, self.at_token)
