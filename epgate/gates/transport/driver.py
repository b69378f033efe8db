"""The driver for a transport: real dispatch, scripted experts, real combine."""

import weakref
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from epgate.gates.combine.sums import OF_IDS, OF_ROWS, OF_WEIGHTS, SumCall, SumDriver
from epgate.gates.core import turns
from epgate.gates.core.check import axes
from epgate.gates.core.chunks import Ints, chunks, rows_a_chunk
from epgate.gates.core.context import Abandoned
from epgate.gates.core.driver import Instance
from epgate.gates.core.snapshot import fingerprints
from epgate.gates.inputs.rows import rows_at
from epgate.gates.inputs.scripted import ScriptedBatch
from epgate.gates.transport import diagnosis, wire


class _ScriptedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor | None, parameter: Tensor, routes: Tensor, call: "TransportCall") -> Tensor:
        # Saved as real experts save their input, so that activation recompute replaces it.
        ctx.save_for_backward(routes)
        ctx.call = weakref.proxy(call)  # a cycle through the graph is never collected
        return call.script(call.batch.outputs, *routes.numpy())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, None]:
        call, routes = ctx.call, ctx.saved_tensors[0].numpy()
        # Compared at once, as real experts would use it: the subject may reuse its memory, and a copy is gigabytes.
        call.compare_row_gradients(grad, *routes)
        call.experts_went_backward += 1
        row_grads = call.script(call.batch.row_grads, *routes) if ctx.needs_input_grad[0] else None
        turns.wait_for(call.context, call.busy, "backward")
        return row_grads, None, None, None


class TransportCall(SumCall):
    def __init__(self, instance: Instance, batch: ScriptedBatch, wants: Collection[str] = ()) -> None:
        super().__init__(instance, batch, wants)
        self.wire = self.context.declared.wire
        # The (token, slot) of each route that is due here.
        homes = np.append(instance.homes, -1)[batch.routes.ids]
        self.due = np.nonzero(homes == instance.rank)
        received = np.bincount(homes[homes >= 0], minlength=instance.world)
        self.busy = turns.busy_ranks(self.context, received * self.geometry.hidden)
        self.experts_went_backward = 0
        self.rows: Any  # as dispatch returned them
        self.row_experts: Tensor
        self.handle: Any
        self.outputs: Tensor  # what the experts give to combine

    def stages(self) -> list[Callable[[], object]]:
        return [self.dispatch, self.combine]

    def dispatch(self) -> None:
        self._unpack(self.invoke("dispatch", self.subject.dispatch, **self.routing()))
        routes = torch.from_numpy(self._identify())
        # Real experts have parameters, so their output needs a gradient whatever their input does.
        parameter = torch.zeros((), requires_grad=bool(self.wants))
        self.outputs = _ScriptedExperts.apply(self.rows if self.wire == "bf16" else None, parameter, routes, self)  # type: ignore[no-untyped-call]

    def combine(self) -> None:
        self.given.pop("rows", None)  # a recompute has new ones
        rows = self.give("rows", lambda: self.outputs)
        turns.wait_for(self.context, self.busy, "dispatch")
        self.set_output(self.invoke("combine", lambda rows: self.subject.combine(rows, self.handle), rows=rows))

    def backward(self, through: Tensor | None = None) -> Self:
        turns.wait_for(self.context, self.busy, "combine")
        super().backward(through)
        times = self.experts_went_backward
        reached = times == 1 or not (times or len(self.due[0]))
        self.check.that("backward", reached, f"the experts' backward ran {times} times, required once")
        return self

    def sent(self, tokens: Ints, device: torch.device) -> Tensor:
        """The bytes that these tokens must arrive as."""
        return wire.encode(self.wire, rows_at(self.batch.x, tokens, device))

    def token_fingerprints(self, tokens: Ints | None = None) -> Ints:
        """By default of the whole world's tokens."""
        among = np.arange(len(self.batch.weights)) if tokens is None else tokens
        return self._fingerprints(len(among), lambda part: self.sent(among[part], self.device))

    def _fingerprints(self, count: int, rows: Callable[[slice], Tensor]) -> Ints:
        found = [fingerprints(rows(part)) for part in chunks(count, rows_a_chunk(self.geometry.hidden, self.device))]
        return torch.cat(found).cpu().numpy() if found else np.zeros(0, np.int64)

    def _arrived(self, at: Ints) -> Tensor:
        return wire.arrived(self.wire, self.rows, at)

    def _unpack(self, result: object) -> None:
        if not (isinstance(result, tuple | list) and len(result) == 3 and isinstance(result[1], Tensor)):
            self.check.fail("dispatch", "dispatch must return (rows, row_experts, handle), row_experts a tensor")
            raise Abandoned
        self.rows, self.row_experts, self.handle = result
        count = self.row_experts.numel()
        dtype = torch.int32 if self.row_experts.dtype == torch.int32 else torch.int64
        well_formed = wire.well_formed(self.context, self.rows, count, self.geometry.hidden)
        if not (self.check.tensor("dispatch", "row_experts", self.row_experts, (count,), dtype) and well_formed):
            raise Abandoned
        self.keep("dispatch", "row_experts", self.row_experts)
        for part in self.rows if isinstance(self.rows, tuple) else (self.rows,):
            self.keep("dispatch", "the rows", part)

    def _identify(self) -> Ints:
        """Check that exactly the due rows arrived, and return each row's (token, slot), -1 on padding: [2,N].

        Rows come in any order, so fingerprints pair them with the due routes. Then every byte is compared.
        """
        labels = self.row_experts.cpu().numpy().astype(np.int64)
        real, (tokens, slots), routes = np.flatnonzero(labels != -1), self.due, np.full((2, len(labels)), -1)
        distinct, repeat = np.unique(tokens, return_inverse=True)
        due = np.stack([self.token_fingerprints(distinct)[repeat], self.batch.routes.ids[tokens, slots]])
        found = np.stack([self._fingerprints(len(real), lambda part: self._arrived(real[part])), labels[real]])
        order, due_order = np.lexsort(found), np.lexsort(due)
        if not np.array_equal(found[:, order], due[:, due_order]):
            tally = f"{len(real)} rows arrived, {len(tokens)} were due"
            self.check.fail("dispatch", f"{self._explain(real, *found)}; {tally}")
            return routes
        routes[:, real[order]] = tokens[due_order], slots[due_order]
        self.check.count("bits", len(real))
        self.check.rows(
            "dispatch",
            "a received row",
            self.rows if self.wire == "bf16" else self.rows[0],
            lambda at, device: self.sent(routes[0, at], device),
            axes("row", "column"),
            among=real,
            read=self._arrived,
        )
        return routes

    def _explain(self, real: Ints, keys: Ints, experts: Ints) -> str:
        routes = self.batch.routes
        token_of = {key: token for token, key in enumerate(self.token_fingerprints().tolist())}
        pairs = zip(keys.tolist(), experts.tolist(), strict=True)
        seen = Counter((token_of[key], expert) for key, expert in pairs if key in token_of)
        due = Counter(zip(self.due[0].tolist(), routes.ids[self.due].tolist(), strict=True))
        unknown = next((at for at, key in enumerate(keys.tolist()) if key not in token_of), None)
        if unknown is None:
            return diagnosis.explain_routes(seen, due, routes)
        place, earlier = f"row {real[unknown]}, for expert {experts[unknown]},", self.earlier
        if isinstance(earlier, TransportCall) and keys[unknown] in earlier.token_fingerprints():
            return f"stale row: {place} holds a token of the previous call"
        row, candidates = self._arrived(real[unknown:][:1])[0], diagnosis.missing_tokens(seen, due, experts[unknown])
        return diagnosis.explain_unknown_row(row, place, candidates, lambda at: self.sent(at, self.device), routes)


class TransportDriver(SumDriver):
    arguments = {"x": "rows", "expert_ids": "ids", "weights": "weights", "rows": "rows"}
    differentiable = ("x", "weights")
    must_refuse = {
        "x": (*OF_ROWS, "one row short"),
        "expert_ids": OF_IDS,
        "weights": OF_WEIGHTS,
        "expert_ids and weights": ("transposed",),
        "rows": ("transposed", "one row too long", "twice as wide", "as FP32"),
    }
    call_class = TransportCall


DRIVER = TransportDriver()
