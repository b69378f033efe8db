"""The driver for kind `wgrad`."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates.common.rerun import ADVICE
from epgate.gates.core.call import Call
from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.check import Bounded, axes
from epgate.gates.core.chunks import CPU, Ints, chunks, rows_a_chunk
from epgate.gates.core.context import SubjectError
from epgate.gates.core.diagnosis import explain_values
from epgate.gates.core.driver import Driver, Instance, Sizes, batch_of
from epgate.gates.core.snapshot import Snapshot
from epgate.gates.experts.driver import shape_cases
from epgate.gates.inputs import rows
from epgate.gates.inputs.routing import Routes
from epgate.gates.inputs.sizes import fitted, oblong, small
from epgate.gates.inputs.views import VIEWS
from epgate.gates.wgrad.accumulator import Accumulator
from epgate.gates.wgrad.batch import SCALES, VALUES, WgradBatch, scaled_where
from epgate.oracles.wgrad import sum_slack, weight_gradient

GAP = 2.0**-40  # between the rows of a view: finite and small, so that any addition shows


def _by_expert(batch: WgradBatch, experts: Ints | None = None) -> tuple[Ints, Ints]:
    """The token and slot of each route to these experts, sorted by expert."""
    ids = batch.routes.ids
    tokens, slots = np.nonzero(ids >= 0 if experts is None else np.isin(ids, experts))
    order = np.argsort(ids[tokens, slots], kind="stable")
    return tokens[order], slots[order]


class WgradCall(Call[WgradBatch]):
    """Microbatches share the buffer of their first call, and the `judge` of the last compares it."""

    stage = "backward"

    def __init__(
        self, instance: Instance, batch: WgradBatch, after: "WgradCall | None" = None, overwrite: bool = False
    ) -> None:
        super().__init__(instance, batch)
        shape = self.geometry.experts, self.geometry.hidden, self.geometry.intermediate
        self.buffer: Accumulator = (
            after.buffer if after else Accumulator(shape, batch.unit, self.context.seed, self.device)
        )
        self.added: list[WgradBatch] = after.added if after and not overwrite else []
        self.overwrite = overwrite
        self.overwritten: bool = overwrite or bool(after and after.overwritten)

    def stages(self) -> list[Callable[[], object]]:
        return [self._accumulate]

    def result_sizes(self, stage: str) -> list[int]:
        geometry = self.geometry
        return [self.ids.size * geometry.hidden, self.ids.size * geometry.intermediate, self.buffer.tensor.numel()]

    def compare(self) -> None:
        if "out" not in self.results or self.added[-1] is not self.batch:
            return
        counts = np.sum([batch.routes.rows_by_expert(self.geometry.experts) for batch in self.added], axis=0)
        if self.device.type != "cpu" and counts.any():
            idlest = np.flatnonzero(counts)[counts[counts > 0].argmin()][None]
            self.check.confirm(self._sum(idlest, self.device, most=64), self._sum(idlest, CPU, most=64))

        def expect(at: Ints, device: torch.device) -> Bounded:
            start = self.buffer.start(at, device)
            start = start.zero_() if self.overwritten else start

            def slack() -> Tensor:
                size = self._sum(at, device, torch.abs).add_(start.abs())
                return sum_slack(size, counts[at].tolist(), len(self.added))

            return Bounded(self._sum(at, device).add_(start), 0.0 if self.batch.exact else slack)

        def where(at: tuple[int, ...]) -> str:
            return f"expert {at[0]} ({counts[at[0]]} rows), row {at[1]}, column {at[2]}"

        def explain(at: Ints, got: Tensor, wrong: Tensor) -> str:
            if self.overwritten:
                return _explain_overwritten(got, counts[at], wrong)
            return _explain(
                got.double(), self.buffer.start(at, CPU), self._sum(at, self.device).cpu(), counts[at], wrong
            )

        self.check.output(self.out)
        what = "out after overwrite=True" if self.overwrite else f"out after {len(self.added)} calls"
        self.check.rows("backward", what, self.out, expect, where, explain=explain, confirm=False)
        self.buffer.check(self.check, "backward", "out")

    def _rows(self, name: str, source: rows.Rows, width: int) -> Tensor:
        """They lie between NaNs, so that a tile that reads past either end shows."""
        (tokens, slots), (tail, value) = _by_expert(self.batch), self.batch.tail
        out = self.guarded(name, (len(tokens) + tail, width))
        out[len(tokens) :] = value
        return rows.fill(out, source, tokens, slots)

    def _accumulate(self) -> None:
        geometry, batch, own = self.geometry, self.batch, self.buffer.tensor
        offsets = torch.from_numpy(batch.routes.rows_by_expert(geometry.experts).cumsum()).int()
        arguments = {
            "grad_rows": self.give("grad_rows", partial(self._rows, "grad_rows", batch.grad, geometry.hidden)),
            "act_rows": self.give("act_rows", partial(self._rows, "act_rows", batch.x, geometry.intermediate)),
            "offsets": self.give("offsets", lambda: offsets.to(self.device)),
            "out": self.give("out", lambda: own, watch=False),
        }
        out = arguments["out"]
        # A gate may give another view of the same values. Nothing round it may change.
        storage = None if out is own else out.new_empty(0).set_(out.untyped_storage()).nan_to_num_(GAP)
        before = Snapshot(out if storage is None else storage)
        try:
            more = {"overwrite": True} if self.overwrite else {}
            self.invoke("backward", partial(self.subject.accumulate, **more), **arguments)
        except SubjectError as error:
            if error.is_refusal and not self.any_form:
                after = Snapshot(out if storage is None else storage)
                self.check.same("backward", "out, written before the refusal,", after, before)
            raise
        if storage is not None:
            start = own.clone()
            own.copy_(out)
            out.copy_(start)
            self.check.same("backward", "the memory round the view of out", Snapshot(storage), before)
        self.added.append(batch)
        if self.check.tensor("backward", "out, after the call,", out, own.shape, torch.float32):
            self.results["out"] = own

    def _sum(
        self,
        experts: Ints,
        device: torch.device,
        of: Callable[[Tensor], Tensor] = torch.positive,
        most: int | None = None,
    ) -> Tensor:
        """FP64 [n,H,I]: what the microbatches add for these experts, from at `most` so many rows of each."""
        geometry = self.geometry
        total = torch.zeros(len(experts), geometry.hidden, geometry.intermediate, dtype=torch.float64, device=device)
        step = max(256, rows_a_chunk(geometry.hidden + geometry.intermediate, device))
        for batch in self.added:
            tokens, slots = (part[:most] for part in _by_expert(batch, experts))
            for part in chunks(len(tokens), step):
                grad, act = (of(rows.rows_at(s, tokens[part], device, slots[part])) for s in (batch.grad, batch.x))
                places = np.searchsorted(experts, batch.routes.ids[tokens[part], slots[part]])
                counts = np.bincount(places - places[0]).tolist()
                total[places[0] : places[-1] + 1] += weight_gradient(grad, act, counts)
        return total


def _explain(got: Tensor, start: Tensor, added: Tensor, counts: Ints, wrong: Tensor) -> str:
    if not counts[wrong.flatten(1).any(dim=1).numpy()].any():
        return "An expert with no rows must keep its values"
    if (got == start)[wrong].all():
        return "Nothing was added"
    if (got - added)[wrong].abs().sum() < (got - start - added)[wrong].abs().sum() / 2:
        return "Overwritten: what the buffer held before is lost"
    if torch.equal(got[wrong], got[wrong].bfloat16().double()):
        return "Every wrong value is a BF16 number: the accumulator was narrowed"
    if (got - start - added)[wrong].abs().max() <= added.abs().max() / 32:
        return "Rounding only: the addend or a partial sum was kept in less than FP32"
    return explain_values(got - start, added, wrong)


def _explain_overwritten(got: Tensor, counts: Ints, wrong: Tensor) -> str:
    if not counts[wrong.flatten(1).any(dim=1).numpy()].any():
        return "Overwriting must leave zeros for an expert with no rows"
    return "What the buffer held before must not be read" if got[wrong].isnan().all() else ""


def _other_experts_rows(instance: Instance) -> None:
    batch = batch_of(instance.spec, "sensitive")
    other = replace(batch, grad=scaled_where(batch.grad, batch.routes.ids % 2 == 1, 1024.0))
    first, second = (instance.call(one).run().out[::2] for one in (batch, other))
    what, where = "out, with other values in other experts' rows,", axes("even expert", "row", "column")
    instance.check.bits("backward", what, second, first, where, explain=lambda _: ADVICE)


class WgradDriver(Driver):
    arguments = {"grad_rows": "rows", "act_rows": "rows", "offsets": "offsets", "out": "accumulator"}
    must_refuse = {"out": ("transposed", "a transposed view", "with its first two axes exchanged", "twice as wide")}
    scripts = {"other experts' rows": _other_experts_rows}
    has_experts = True

    def batch(self, spec: InputSpec, values: str, routes: Routes) -> WgradBatch:
        return VALUES[values](spec, routes)

    def call(self, instance: Instance, batch: WgradBatch, wants: Collection[str], after: Any) -> WgradCall:
        return WgradCall(instance, batch, after)

    def sizes(self, gate: str, builder: CaseBuilder) -> Sizes:
        match gate:
            case "rerun":
                return oblong(builder, 1024)
            case "boundaries":
                return fitted(builder, 16, 8, 4, 3, 5)
            case "sequence" | "reopen":
                return small(builder, 24)
        return oblong(builder, 23)

    def own_cases(self, gate: str, builder: CaseBuilder) -> Iterator[Case]:
        sizes = self.sizes(gate, builder)
        if gate == "boundaries":
            yield from shape_cases(builder)
        elif gate == "payload":
            for label in (*SCALES, "NaN in grad_rows", "NaN in act_rows"):
                yield builder.case(label, None, sizes, values=label)
        elif gate == "rerun":
            yield builder.case("other experts' rows", None, sizes, script="other experts' rows")
        elif gate == "right-or-refused":
            for last_rows, tail in ((3, 1), (3, 37), (0, 37)):
                label = f"{tail} rows past the last offset, {last_rows} for the last expert"
                yield builder.case(label, None, sizes, values="padded", last_rows=last_rows, tail=tail, may_refuse=True)
            for view in VIEWS:  # no shape shows a transposed write here
                yield builder.case(f"out {view}, H = I", None, small(builder, 24), odd="view", name="out", view=view)


DRIVER = WgradDriver()
