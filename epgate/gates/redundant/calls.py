"""One batch through a subject that brings its own experts: step by step under inspection, or in one go."""

import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates.combine.sums import SumCall
from epgate.gates.core.call import Call
from epgate.gates.core.case import InputSpec
from epgate.gates.core.check import Bounded
from epgate.gates.core.chunks import Ints
from epgate.gates.core.context import Abandoned, NotMeasured, RankContext
from epgate.gates.core.driver import Instance
from epgate.gates.core.memory import dirty_free_memory
from epgate.gates.experts.batch import ExpertBatch
from epgate.gates.experts.call import ExpertCall
from epgate.gates.experts.reference import Reference
from epgate.gates.experts.whole import whole_batch
from epgate.gates.inputs.routing import Routes, routes_of
from epgate.gates.inputs.scripted import ScriptedBatch
from epgate.gates.redundant.groups import Groups, audit
from epgate.gates.redundant.loaded import PROJECTIONS, LoadedLayer
from epgate.oracles.experts import OUT

START = 3  # units in the home rows' gradients before the first backward, which must add to them


def exact_batch(spec: InputSpec, routes: Routes | None = None) -> ExpertBatch:
    """Every token has a gradient, since those of the weights are summed in FP32. The routes change no weight."""
    return whole_batch(spec, routes or routes_of(spec), gradient="sparse")


def forcing(spec: InputSpec) -> Routes:
    """Every token to the same K neighbouring experts, which no plan can balance without slots."""
    return routes_of(spec.routed("hot-expert", spec.seed % 2))


class Steps:
    """The subject's four calls for one batch, each with its checks."""

    rows: Tensor
    handle: Any
    experts_to_copy: list[int]
    groups: Groups

    def __init__(self, call: Call[Any], layer: LoadedLayer) -> None:
        self.call: Call[Any] = weakref.proxy(call)  # a cycle would keep its tensors past the case
        self.layer, self.subject = layer, call.subject

    def at_once(self) -> None:
        """With nothing of the gate's between them. The gate does not communicate, so the ranks may drift apart."""

        def forward(*routing: Tensor) -> Any:
            rows, _, _, handle = self.subject.dispatch(self.layer.layer, *routing)
            self.subject.prefetch(handle)
            return self.subject.combine(self.subject.compute(rows, handle), handle)

        self.call.set_output(self.call.invoke("dispatch", forward, **self.call.routing()))

    def dispatch(self) -> None:
        call, slots, geometry = self.call, self.layer.slots, self.call.geometry
        result = call.invoke(
            "dispatch", lambda *routing: self.subject.dispatch(self.layer.layer, *routing), **call.routing()
        )
        if not (isinstance(result, tuple | list) and len(result) == 4):
            call.check.fail("dispatch", "dispatch must return (rows, cu_seqlens, experts_to_copy, handle)")
            raise Abandoned
        self.rows, ends, to_copy, self.handle = result
        count = len(self.rows) if isinstance(self.rows, Tensor) and self.rows.dim() else 0
        if not (
            call.check.tensor("dispatch", "rows", self.rows, (count, geometry.hidden), torch.bfloat16)
            and call.check.tensor("dispatch", "cu_seqlens", ends, (geometry.experts + slots,), torch.int32)
            and call.check.tensor("dispatch", "experts_to_copy", to_copy, (slots,), torch.int32)
        ):
            raise Abandoned
        self.experts_to_copy = to_copy.tolist()
        self.groups = audit(call, self.rows, ends.cpu().long().numpy(), to_copy.cpu().long().numpy())

    def prefetch(self) -> None:
        self.call.context.call("dispatch", self.subject.prefetch, self.handle)
        self.layer.check_slots(self.experts_to_copy)

    def compute(self) -> Tensor:
        context = self.call.context
        dirty_free_memory(context.device, self.rows.numel())
        with context.unchanged("experts", rows=self.rows):
            outputs: Tensor = context.call("experts", self.subject.compute, self.rows, self.handle)
        if not context.check.tensor("experts", "compute's result", outputs, self.rows.shape, torch.bfloat16):
            raise Abandoned
        return outputs

    def combine(self, outputs: Tensor) -> None:
        rows = self.call.give("rows", lambda: outputs)
        self.call.set_output(
            self.call.invoke("combine", lambda rows: self.subject.combine(rows, self.handle), rows=rows)
        )


class RedundantCall(ExpertCall):
    """The expert weights are loaded ahead, and their gradients are read from the layer's home rows."""

    stage = "combine"

    def __init__(
        self,
        instance: Instance,
        batch: ExpertBatch,
        wants: Collection[str] = (),
        after: "RedundantCall | None" = None,
        layer: LoadedLayer | None = None,
    ) -> None:
        after = after if after and after.instance is instance else None
        super().__init__(instance, batch, wants, after)
        self.layer: LoadedLayer = layer or (after.layer if after else LoadedLayer(instance, batch.experts, bool(wants)))
        self.steps, self.rigid = Steps(self, self.layer), batch.wiring is not None
        self._starts = [START * batch.wiring.units[name] if batch.wiring else 0.0 for name in ("gate", "up", "w_down")]
        for row in self.layer.rows(self.layer.home, "grad_rows").values() if wants and not after else ():
            for part, start in zip(row, self._starts, strict=True):
                part.data.add_(start)

    def stages(self) -> list[Callable[[], object]]:
        steps = self.steps
        if not self.inspect:
            return [steps.at_once]
        return [steps.dispatch, steps.prefetch, lambda: steps.combine(steps.compute())]

    def after_backward(self) -> None:
        super().after_backward()
        for number, row in self.layer.rows(self.layer.slot_rows, "grad_rows").items():
            for name, got in zip(PROJECTIONS, row, strict=True):
                cleared = (
                    f"the {name} gradient of slot {number - self.layer.slot_rows.start} is not zero after backward"
                )
                self.check.that(
                    "backward", not got.any(), f"{cleared}, so the next microbatch would send it home again"
                )

    def stack_gradient(self, name: str) -> Tensor:
        rows = self.layer.rows(self.layer.home, "grad_rows").values()
        parts = (2,) if name == "w_down" else (0, 1)
        return torch.stack([torch.cat([row[at].detach() - self._starts[at] for at in parts]) for row in rows])

    def compare_rows(self, got: Tensor, what: str, cause: str = "", first_group: int = 0) -> None:
        """What `compute` gave, in the groups from `first_group` on."""
        groups, routes = self.steps.groups, self.batch.routes

        def expect(at: Ints, device: torch.device) -> Bounded:
            one_each = self.batch.take(groups.token[at], np.array([len(at)]))
            ids = routes.ids[groups.token[at], groups.slot[at], None]
            one_each = replace(one_each.with_ids(ids), weights=torch.ones(ids.shape))
            return Reference([one_each], self.geometry, device).expect(OUT, np.arange(len(at)))

        def where(at: tuple[int, ...]) -> str:
            token, slot, group = (int(part[at[0]]) for part in (groups.token, groups.slot, groups.group))
            return f"{routes.name(token)}, column {at[1]}, expert {routes.ids[token, slot]} in group {group}"

        among = np.flatnonzero((groups.token >= 0) & (groups.group >= first_group))
        self.check.rows("experts", what, got, expect, where, among=among, explain=lambda *_: cause, confirm=False)


class ScriptedCall(SumCall):
    """Dispatch and combine, forward only, with the batch's outputs in place of the subject's experts."""

    def __init__(self, instance: Instance, batch: ScriptedBatch, layer: LoadedLayer, prefetch: bool) -> None:
        super().__init__(instance, batch)
        self.steps, self._prefetch = Steps(self, layer), prefetch

    def stages(self) -> list[Callable[[], object]]:
        return [self.steps.dispatch, *[self.steps.prefetch] * self._prefetch, self._combine]

    def _combine(self) -> None:
        groups = self.steps.groups
        tail = (0, len(self.steps.rows) - len(groups.token))
        tokens, slots = (np.pad(part, tail, constant_values=-1) for part in (groups.token, groups.slot))
        self.steps.combine(self.script(self.batch.outputs, tokens, slots))


def require_slot_use(context: RankContext, plans: Sequence[Groups]) -> None:
    """A run in which no slot was used has shown nothing about slots."""
    if any(groups.slots_used for groups in plans):
        return
    geometry, busiest = context.geometry, max(groups.busiest for groups in plans)
    if busiest > geometry.max_tokens * geometry.top_k:
        context.check.fail("dispatch", f"no rank used a slot, although one rank's experts had {busiest} routes")
    if not context.check.findings:
        raise NotMeasured(
            f"no slot was used: with {geometry.experts} experts, top-{geometry.top_k} and {context.world} ranks, "
            "no routing overloads a rank"
        )
