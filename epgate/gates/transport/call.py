"""One call of a transport: real dispatch, scripted experts, real combine."""

import weakref
from collections import Counter
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from epgate.gates.combine.sums import SumCall
from epgate.gates.core import drops, turns
from epgate.gates.core.check import axes
from epgate.gates.core.chunks import Ints, chunks, rows_a_chunk
from epgate.gates.core.context import Abandoned
from epgate.gates.core.driver import Instance
from epgate.gates.core.snapshot import fingerprints
from epgate.gates.inputs.rows import rows_at
from epgate.gates.inputs.scripted import ScriptedBatch
from epgate.gates.transport import diagnosis, wire
from epgate.oracles.capacity import Mask
from epgate.subjects.declaration import TOKEN_ROWS


class _ScriptedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor | None, weights: Tensor | None, parameter: Tensor, routes: Tensor, call: "TransportCall"
    ) -> Tensor:
        # Saved as real experts save their input, so that activation recompute replaces it.
        ctx.save_for_backward(routes)
        ctx.call = weakref.proxy(call)  # a cycle through the graph is never collected
        return call.expert_outputs(*routes.numpy())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None, None]:
        call, routes = ctx.call, ctx.saved_tensors[0].numpy()
        # Compared at once, as real experts would use it: the subject may reuse its memory, and a copy is gigabytes.
        call.compare_row_gradients(grad, *routes)
        call.experts_went_backward += 1
        row_grads = call.script(call.batch.row_grads, *routes) if ctx.needs_input_grad[0] else None
        weight_grads = call.row_weight_gradients(routes[0]) if ctx.needs_input_grad[1] else None
        turns.wait_for(call.context, call.busy, "backward")
        return row_grads, weight_grads, None, None, None


class TransportCall(SumCall):
    """Dispatch gives one row for each route."""

    def __init__(self, instance: Instance, batch: ScriptedBatch, wants: Collection[str] = ()) -> None:
        super().__init__(instance, batch, wants)
        self.wire, self.queues = self.context.declared.wire, drops.queues_of(instance, batch.routes, batch.weights)
        homes = np.append(instance.homes, -1)[batch.routes.ids]
        self.routed_here = homes == instance.rank
        self.due = self.routed_here  # [G,K]: those of them that must arrive
        received = np.bincount(homes[homes >= 0], minlength=instance.world)
        self.busy = turns.busy_ranks(self.context, received * self.geometry.hidden)
        self.experts_went_backward = 0
        self.rows: Any  # as dispatch returned them
        self.row_experts: Tensor
        self.row_weights: Tensor | None = None  # where the experts apply them
        self.handle: Any
        self.outputs: Tensor  # what the experts give to combine
        self._dropped: object = None  # as the subject reported it

    def stages(self) -> list[Callable[[], object]]:
        return [self.dispatch, self.combine]

    def dispatch(self) -> None:
        self._unpack(self.invoke("dispatch", self.subject.dispatch, **self.routing()))
        routes, rows = torch.from_numpy(self._identify()), self.rows if self.wire == "bf16" else None
        # Real experts have parameters, so their output needs a gradient whatever their input does.
        parameter = torch.zeros((), requires_grad=bool(self.wants))
        self.outputs = _ScriptedExperts.apply(rows, self.row_weights, parameter, routes, self)  # type: ignore[no-untyped-call]

    def combine(self) -> None:
        self.given.pop("rows", None)  # a recompute has new ones
        rows = self.give("rows", lambda: self.outputs)
        turns.wait_for(self.context, self.busy, "dispatch")
        self.set_output(self.invoke("combine", lambda rows: self.subject.combine(rows, self.handle), rows=rows))
        if self.queues:
            self._dropped = drops.held(self.context.call("combine", self.subject.dropped, self.handle))

    def backward(self, through: Tensor | None = None) -> Self:
        turns.wait_for(self.context, self.busy, "combine")
        super().backward(through)
        times = self.experts_went_backward
        reached = times == 1 or not (times or self.due.any())
        self.check.that("backward", reached, f"the experts' backward ran {times} times, required once")
        return self

    def compare(self) -> None:
        if "out" in self.results:
            _ = self.kept  # a rank with no tokens must count rightly too
        super().compare()

    @cached_property
    def kept(self) -> Ints:
        """The first use, after combine, checks what the subject reports as dropped."""
        if not self.queues:
            return self.ids
        kept = drops.judge_report(
            self.check, self.queues, self.instance.rank, self.span, self._dropped, not self.queues.shared
        )
        return np.where(kept[self.span], self.ids, -1)

    def expert_outputs(self, tokens: Ints, slots: Ints) -> Tensor:
        """[N,H] for rows that are these routes."""
        return self.script(self.batch.outputs, tokens, slots)

    def sent(self, tokens: Ints, device: torch.device) -> Tensor:
        """The bytes that these tokens must arrive as."""
        return wire.encode(self.wire, rows_at(self.batch.x, tokens, device))

    def token_fingerprints(self, tokens: Ints | None = None) -> Ints:
        """By default of the whole world's tokens."""
        if tokens is None:
            tokens = np.arange(len(self.batch.weights))
        among, repeat = np.unique(tokens, return_inverse=True)
        return self._fingerprints(len(among), lambda part: self.sent(among[part], self.device))[repeat]

    def _fingerprints(self, count: int, rows: Callable[[slice], Tensor]) -> Ints:
        found = [fingerprints(rows(part)) for part in chunks(count, rows_a_chunk(self.geometry.hidden, self.device))]
        return torch.cat(found).cpu().numpy() if found else np.zeros(0, np.int64)

    def _arrived(self, at: Ints) -> Tensor:
        return wire.arrived(self.wire, self.rows, at)

    def _unpack(self, result: object) -> None:
        parts = result if isinstance(result, tuple | list) else ()
        if not (len(parts) == 3 and isinstance(parts[1], Tensor)):
            advice = f'. For a row for each token and rank, declare features = ("{TOKEN_ROWS}",)' * (len(parts) == 4)
            self.check.fail(
                "dispatch", f"dispatch must return (rows, row_experts, handle), row_experts a tensor{advice}"
            )
            raise Abandoned
        self.rows, self.row_experts, self.handle = parts
        if self.row_experts.shape[1:] == (self.geometry.top_k,):
            advice = f'For a row for each token and rank, declare features = ("{TOKEN_ROWS}",)'
            self.check.fail("dispatch", f"row_experts is {list(self.row_experts.shape)}, required [N]. {advice}")
            raise Abandoned
        self._accept("row_experts", (self.row_experts.numel(),))

    def _accept(self, name: str, shape: tuple[int, ...]) -> None:
        """End the case unless the rows and their labels are well formed."""
        dtype = torch.int32 if self.row_experts.dtype == torch.int32 else torch.int64
        well_formed = wire.well_formed(self.context, self.rows, shape[0], self.geometry.hidden)
        if not (self.check.tensor("dispatch", name, self.row_experts, shape, dtype) and well_formed):
            raise Abandoned
        self.keep("dispatch", name, self.row_experts)
        for part in self.rows if isinstance(self.rows, tuple) else (self.rows,):
            self.keep("dispatch", "the rows", part)

    def _labels(self) -> Ints:
        """[N]: each row's expert, and -1 on padding."""
        return self.row_experts.cpu().numpy().astype(np.int64)

    def _due_rows(self) -> tuple[Ints, ...]:
        """The token and slot of each row that must arrive."""
        return np.nonzero(self.due)

    def _tie_breaks(self, real: Ints, tokens: Ints) -> tuple[list[Ints], list[Ints]]:
        """Further keys to pair by, for rows that are otherwise alike: of the `real` rows, and of the due `tokens`."""
        return [], []

    def _named_routes(self, real: Ints, found: Ints) -> tuple[Ints, Ints]:
        """What tells routes apart: [2,n] for those in the `real` rows, and the second part of it for all [G,K]."""
        return found, self.batch.routes.ids

    def _identify(self) -> Ints:
        """Check that exactly the due rows arrived, and return each row's (token, slot), -1 on padding: [2,N].

        Rows come in any order, so fingerprints pair them with the due routes. Then every byte is compared.
        """
        labels = self._labels()
        real, routes = np.flatnonzero(labels != -1), np.full((2, len(labels)), -1)
        found = np.stack([self._fingerprints(len(real), lambda part: self._arrived(real[part])), labels[real]])
        if self.queues:  # a sender breaks ties as it likes
            preferred = None if self.queues.shared else self._present(real, found)[0]
            self.due = self.routed_here & self.queues.kept(preferred)
        tokens, slots = self._due_rows()
        due = np.stack([self.token_fingerprints(tokens), self.batch.routes.ids[tokens, slots]])
        ties, due_ties = self._tie_breaks(real, tokens)
        order, due_order = np.lexsort([*ties, *found]), np.lexsort([*due_ties, *due])
        if not np.array_equal(found[:, order], due[:, due_order]):
            tally = f"{len(real)} rows arrived, {len(tokens)} were due"
            self.check.fail("dispatch", f"{self._explain(real, *found)}; {tally}{self._explain_drops(real, found)}")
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
        self._compare_labels(real, found, routes[0, real])
        return routes

    def _compare_labels(self, real: Ints, found: Ints, tokens: Ints) -> None:
        """Whatever else came with the `real` rows, which are these tokens."""

    def _present(self, real: Ints, found: Ints) -> tuple[Mask, bool]:
        """The routes [G,K] that arrived, and whether nothing else did. Of two alike, it is the one to keep first."""
        arrived, names = self._named_routes(real, found)
        tokens, slots = np.nonzero(self.routed_here)
        routed = np.stack([self.token_fingerprints(tokens), names[tokens, slots]])
        sorts = np.unique(np.concatenate([routed, arrived], axis=1), axis=1, return_inverse=True)[1].ravel()
        own, seen = sorts[: len(tokens)], np.bincount(sorts[len(tokens) :], minlength=len(sorts))
        order = np.lexsort([self.queues.priority[tokens, slots] if self.queues else slots, own])
        own, present = own[order], np.zeros_like(self.routed_here)
        present[tokens[order], slots[order]] = np.arange(len(own)) - own.searchsorted(own) < seen[own]
        return present, int(present.sum()) == arrived.shape[1]

    def _explain_drops(self, real: Ints, found: Ints) -> str:
        present, nothing_else = self._present(real, found)
        load = drops.load_of(self.instance, self.batch.routes, self.batch.weights)
        cause = nothing_else and drops.explain_drops(load, self.queues, self.routed_here, present)
        return f". {cause}" if cause else ""

    def _explain(self, real: Ints, keys: Ints, experts: Ints) -> str:
        routes, (tokens, slots) = self.batch.routes, self._due_rows()
        token_of = {key: token for token, key in enumerate(self.token_fingerprints().tolist())}
        pairs = zip(keys.tolist(), experts.tolist(), strict=True)
        seen = Counter((token_of[key], expert) for key, expert in pairs if key in token_of)
        due = Counter(zip(tokens.tolist(), routes.ids[tokens, slots].tolist(), strict=True))
        unknown = next((at for at, key in enumerate(keys.tolist()) if key not in token_of), None)
        if unknown is None:
            return diagnosis.explain_routes(seen, due, routes)
        place, earlier = f"row {real[unknown]}, for expert {experts[unknown]},", self.earlier
        if isinstance(earlier, TransportCall) and keys[unknown] in earlier.token_fingerprints():
            return f"stale row: {place} holds a token of the previous call"
        row, candidates = self._arrived(real[unknown:][:1])[0], diagnosis.missing_tokens(seen, due, experts[unknown])
        return diagnosis.explain_unknown_row(row, place, candidates, lambda at: self.sent(at, self.device), routes)
