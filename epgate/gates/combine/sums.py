"""What the calls of subjects that sum scripted rows have in common: the oracle for the sum and for its gradients."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from epgate.gates.combine.diagnosis import explain_sum
from epgate.gates.core.call import Call
from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.check import Bounded, Expected, Explain, Where
from epgate.gates.core.chunks import CPU, Ints, moved, rows_a_chunk
from epgate.gates.core.driver import Driver, Sizes
from epgate.gates.inputs import rows
from epgate.gates.inputs.routing import Routes
from epgate.gates.inputs.rows import Rows
from epgate.gates.inputs.scripted import FIXED, POISON_EVERY, VALUES, ScriptedBatch
from epgate.gates.inputs.sizes import at_most, fitted
from epgate.oracles import gradients
from epgate.oracles.combine import PROGRAMS, Slots, any_order, narrowed
from epgate.subjects.protocols import ceil_div

WIDTHS = (7, 8, 17, 33, 63, 64, 65, 127, 129, 255, 257, 513, 1024, 1032, 2049, 4100, 8200)
TOP_KS = (1, 2, 5, 9, 16, 17, 33)
LOCAL_EXPERTS = (1, 3, 130, 260)

OF_ROWS = ("transposed", "flattened", "twice as wide", "one column short", "as FP32", "as FP16", "with a third axis")
OF_IDS = ("transposed", "flattened", "one row short", "one column short", "as FP32")
OF_WEIGHTS = ("transposed", "flattened", "one row short", "one column short", "as BF16", "as FP64")


class SumCall(Call[ScriptedBatch]):
    @cached_property
    def kept(self) -> Ints:
        """[T,K]: this rank's ids, with -1 for a route that is dropped."""
        return self.ids

    @cached_property
    def applied(self) -> Tensor:
        """FP32 [G,K]: the routing weights that the subject multiplies by."""
        return narrowed(self.batch.weights) if self._narrows else self.batch.weights

    def script(self, source: Rows, tokens: Ints, slots: Ints) -> Tensor:
        """[n,H] for these routes, and NaN for a token of -1."""
        out = torch.empty(len(tokens), self.geometry.hidden, dtype=torch.bfloat16, device=self.device)
        real, first = tokens >= 0, np.zeros_like(slots)
        first[real] = self._first_slots(tokens[real], slots[real])
        return rows.fill(out, source, tokens, first)

    def by_slot(self, source: Rows, at: Ints, device: torch.device) -> Tensor:
        """[n,K,H] for these of this rank's tokens."""
        k = self.ids.shape[1]
        tokens, slots = np.repeat(self.tokens[at], k), np.tile(np.arange(k), len(at))
        return rows.rows_at(source, tokens, device, self._first_slots(tokens, slots)).view(len(at), k, -1)

    def slots(self, at: Ints, device: torch.device, weights: Tensor | None = None) -> Slots:
        """What the subject must sum, by default with the `applied` weights."""
        ids, homes = moved(np.stack([self.seen_ids(at), self.instance.homes[self.ids[at]]]), device)
        weights = moved((self.applied if weights is None else weights)[self.tokens[at]], device)
        return Slots(self.by_slot(self.batch.outputs, at, device), weights, ids, homes.masked_fill(ids < 0, -1))

    def seen_ids(self, at: Ints) -> Ints:
        """The ids that the subject can order these tokens' slots by."""
        return self.kept[at]

    def sent_ids(self, at: Ints) -> Ints:
        """The ids of those slots of these tokens that have a row of their own."""
        return self.kept[at]

    def row_factors(self, tokens: Ints, slots: Ints) -> Tensor:
        """[n]: what the subject multiplies these routes' rows by."""
        return self.applied[tokens, slots]

    def weight_gradient(self, at: Ints, device: torch.device) -> Expected:
        slots, grad = self.slots(at, device), rows.rows_at(self.batch.grad, self.tokens[at], device)
        if self._canonical:
            found = gradients.canonical_weight_gradient(slots, grad)
            return narrowed(found) if self._narrows else found
        if self._narrows:
            return Bounded(*gradients.narrowed_weight_gradient(slots, grad, self.batch.exact))
        return self._bounded(gradients.weight_gradient(slots, grad))

    def compare(self) -> None:
        reduction = self.context.declared.reduction

        def output(at: Ints, device: torch.device) -> Expected:
            slots = self.slots(at, device)
            return self._bounded(any_order(slots)) if reduction == "any_order" else PROGRAMS[reduction](slots)

        def explain(at: Ints, got: Tensor, wrong: Tensor) -> str:
            earlier = self.earlier.out if self.earlier else None
            return explain_sum(got, wrong, self.slots(at, CPU, self.batch.weights), earlier, self.context.declared)

        def x(at: Ints, device: torch.device) -> Expected:
            terms, ids = self.by_slot(self.batch.row_grads, at, device), moved(self.sent_ids(at), device)
            if self._canonical:
                return gradients.canonical_input_gradient(terms, ids)
            return self._bounded(gradients.input_gradient(terms, ids))

        self._by_token("out", "combine", f"the {reduction} output", output, self.at_token, explain)
        self._by_token("x", "backward", "the gradient of x", x, self.at_token)
        self._by_token("weights", "backward", "the gradient of the routing weights", self.weight_gradient, self.at_slot)

    def compare_row_gradients(self, got: Tensor, tokens: Ints, slots: Ints) -> None:
        """The gradient [N,H] of the experts' outputs, whose rows are these routes. A token of -1 is padding."""

        def expect(at: Ints, device: torch.device) -> Expected:
            grad = rows.rows_at(self.batch.grad, tokens[at], device)
            weights = moved(self.row_factors(tokens[at], slots[at]), device)
            if self._canonical:
                return gradients.canonical_row_gradient(grad, weights)
            return self._bounded(gradients.row_gradient(grad, weights))

        def where(at: tuple[int, ...]) -> str:
            token, routes = tokens[at[0]], self.batch.routes
            return f"{routes.name(token)}, column {at[1]}, expert {routes.ids[token, slots[at[0]]]}"

        def zeros(at: Ints, device: torch.device) -> Expected:
            return Bounded(torch.zeros(len(at), got.shape[1], dtype=torch.float64, device=device))

        what, real = "the gradient of an expert's output", tokens >= 0
        self.check.rows("backward", what, got, expect, where, among=np.flatnonzero(real), lossy=True)
        what, padding = "the gradient of padding", np.flatnonzero(~real)
        self.check.rows("backward", what, got, zeros, lambda at: f"row {at[0]}, column {at[1]}", among=padding)

    @property
    def _canonical(self) -> bool:
        return "canonical-gradients" in self.context.declared.features

    @property
    def _narrows(self) -> bool:
        return not self.context.declared.limits.fp32_routing_weights

    def _bounded(self, bound: tuple[Tensor, Tensor]) -> Bounded:
        return Bounded(bound[0], 0.0 if self.batch.exact else bound[1])

    def _first_slots(self, tokens: Ints, slots: Ints) -> Ints:
        """An expert cannot tell two routes of one token apart, so a repeated id takes its first slot's values."""
        ids = self.batch.routes.ids
        first: Ints = (ids[tokens] == ids[tokens, slots][:, None]).argmax(axis=1)
        return first

    def _by_token(
        self,
        name: str,
        stage: str,
        what: str,
        expect: Callable[[Ints, torch.device], Expected],
        where: Where,
        explain: Explain | None = None,
    ) -> None:
        if (got := self.results.get(name)) is not None:
            self.check.output(got)
            step = rows_a_chunk(self.geometry.top_k * self.geometry.hidden, self.device)
            self.check.rows(stage, what, got, expect, where, step=step, explain=explain, lossy=True)


class SumDriver(Driver):
    """The sizes and values that transports and combines share."""

    def batch(self, spec: InputSpec, values: str, routes: Routes) -> ScriptedBatch:
        return VALUES[values](spec, routes)

    def sizes(self, gate: str, builder: CaseBuilder) -> Sizes:
        geometry = builder.geometry
        match gate:
            case "shapes":  # no argument is square
                return {"max_tokens": next(n for n in (5, 6, 7) if n not in (geometry.hidden, geometry.top_k))}
            case "right-or-refused":  # every rank sends and receives several rows, so that all see the same oddity
                return {"max_tokens": 9}
            case "boundaries":
                return fitted(builder, 16, geometry.intermediate, max(2 * builder.world, 6), 3, 5)
            case "invariance":
                return {"hidden": builder.width(64), "max_tokens": builder.tokens(520)}
            case "sequence" if builder.device == "cpu":  # only a GPU's races need real row sizes to show
                narrow = {"hidden": builder.width(min(geometry.hidden, 32)), "top_k": min(geometry.top_k, 4)}
                return {**narrow, **at_most(builder, 32)}
            case "sequence":
                return at_most(builder, 32)
            case "reopen" | "microbatches" | "subgroups":
                return at_most(builder, 128)
        return {}

    def own_cases(self, gate: str, builder: CaseBuilder) -> Iterator[Case]:
        if gate == "payload":
            yield from _payloads(builder)
        elif gate == "boundaries" and builder.routing == "balanced":
            yield from self._shapes(builder)
        elif gate == "graph-replay" and (hidden := builder.width(7168)) != builder.geometry.hidden:
            yield builder.case(f"H={hidden}", sizes={"hidden": hidden, **at_most(builder, 128)}, layout=FIXED)

    def _shapes(self, builder: CaseBuilder) -> Iterator[Case]:
        narrow, limits, world = self.sizes("boundaries", builder), builder.declared.limits, builder.world
        for hidden in limits.widths or sorted({builder.width(hidden) for hidden in WIDTHS}):
            yield builder.case(f"H={hidden}", sizes={**narrow, "hidden": hidden}, wants=True)
        for top_k in sorted({min(top_k, limits.max_top_k or top_k) for top_k in TOP_KS}):
            sizes = {**narrow, "top_k": top_k, "experts": builder.experts(max(top_k, 2 * world))}
            yield builder.case(f"K={top_k}", sizes=sizes, wants=True)
        if builder.declared.kind == "transport":
            for local in sorted({min(local, limits.max_local_experts or local) for local in LOCAL_EXPERTS}):
                sizes = fitted(builder, 16, builder.geometry.intermediate, local * world, 3, 40)
                yield builder.case(f"{local} experts a rank", sizes=sizes, wants=True)


def _payloads(builder: CaseBuilder) -> Iterator[Case]:
    # Enough tokens that every rank holds a poisoned one.
    enough = {"max_tokens": max(at_most(builder, 128)["max_tokens"], POISON_EVERY)}
    if builder.routing == "dropped-slots":
        label = "NaN and infinite weights on inactive slots"
        yield builder.case(label, sizes=enough, values="NaN inactive weights", wants=True, may_refuse=True)
        yield builder.case("NaN outputs beside inactive slots", sizes=enough, values="NaN tokens")
        return
    hidden = builder.width(512 + rows.STAMP)
    tokens = ceil_div(2**16, builder.world * max(hidden - rows.STAMP, 1))
    sizes = {"hidden": hidden, "max_tokens": tokens, "top_k": min(builder.geometry.top_k, 2)}
    yield builder.case("every bit pattern", sizes=sizes, values="patterns")
    yield builder.case("NaN and infinite tokens", sizes=enough, values="NaN tokens", wants=True)
    yield builder.case("NaN and infinite gradients", sizes=enough, values="NaN gradients", wants=True)
    yield builder.case("NaN and infinite weights", sizes=enough, values="NaN weights", may_refuse=True)
