"""The driver for kind `redundant`. To the common gates, such a subject is a layer."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from epgate.gates.core.call import Call
from epgate.gates.core.case import Case, CaseBuilder, InputSpec, RoutingSample
from epgate.gates.core.chunks import Ints
from epgate.gates.core.driver import Instance, Sizes
from epgate.gates.experts.batch import ExpertWeights
from epgate.gates.experts.driver import ExpertDriver, shape_cases
from epgate.gates.experts.payloads import poisoned_tokens
from epgate.gates.inputs import rows, scripted
from epgate.gates.inputs.batch import Batch
from epgate.gates.inputs.routing import Routes
from epgate.gates.inputs.sizes import at_most, fitted
from epgate.gates.redundant.calls import RedundantCall, ScriptedCall, exact_batch, forcing
from epgate.gates.redundant.loaded import LoadedLayer, fill_stacks
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry, ceil_div, round_up


def narrow_experts(builder: CaseBuilder) -> Sizes:
    """For questions about the plan and the routes, which do not depend on I."""
    step = builder.declared.limits.intermediate_multiple
    return {"intermediate": min(builder.geometry.intermediate, round_up(8, step))}


def _every_pattern(geometry: Geometry, experts: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
    hidden, inner = geometry.hidden, geometry.intermediate
    size = hidden * inner
    places = torch.from_numpy(experts)[:, None] * (3 * size + 1) + torch.arange(3 * size)
    gate_up, down = (places * 40503).short().view(torch.bfloat16).to(device).split(2 * size, dim=1)
    return gate_up.reshape(-1, 2 * inner, hidden), down.reshape(-1, hidden, inner)


def _weights_changed(through_data: bool, instance: Instance) -> None:
    """After a step has cached its copies, the caller overwrites the weights. A stale answer is wrong."""
    spec = instance.spec
    layer = RedundantCall(instance, exact_batch(spec, forcing(spec))).run().layer
    newer = exact_batch(spec.reseeded(1), forcing(spec))
    gate_up, down = (weight.data if through_data else weight for weight in (layer.w_gate_up, layer.w_down))
    fill_stacks(gate_up, down, newer.experts, instance.local)
    call = RedundantCall(instance, newer, layer=layer)
    call.inspect = False
    with instance.context.right_or_refused(instance.context.case.label):
        call.run()


def _two_in_flight(instance: Instance) -> None:
    first = RedundantCall(instance, exact_batch(instance.spec.routed("hot-expert", 0)))
    calls = [first, RedundantCall(instance, exact_batch(instance.spec.routed("hot-expert", 1)), after=first)]
    with instance.context.right_or_refused(instance.context.case.label):
        for call in calls:
            call.steps.dispatch()
            call.steps.prefetch()
        outputs = [call.steps.compute() for call in calls]
        for call, got in reversed(list(zip(calls, outputs, strict=True))):
            call.compare_rows(got, "the expert's output", "The second batch in flight has taken the slots of the first")
            call.steps.combine(got)
            call.judge()


class RedundantDriver(ExpertDriver):
    arguments = {"x": "rows", "expert_ids": "ids", "weights": "weights"}
    must_refuse = {
        "x": ("transposed", "half as wide", "as FP16", "one row short"),
        "expert_ids": ("transposed", "as FP32"),
        "weights": ("transposed", "as int32"),
    }
    scripts = {
        "weights changed in place": partial(_weights_changed, False),
        "weights changed through .data": partial(_weights_changed, True),
        "a second batch in flight": _two_in_flight,
    }
    takes_any_gradient = False
    backward_in_own_gate = False

    def batch(self, spec: InputSpec, values: str, routes: Routes) -> Batch:
        match values:
            case "exact" | "repeated ids":
                return exact_batch(spec, routes)
            case "sensitive" | "ordinary":
                return super().batch(spec, values, routes)
            case "NaN tokens":
                batch = poisoned_tokens(exact_batch, spec, routes)
                return replace(batch, weights=scripted.junk_weights(batch, torch.from_numpy(batch.routes.ids < 0)))
            case "patterns":
                noisy, patterns = scripted.random_batch(spec, routes), rows.patterns(spec.geometry.hidden)
                return replace(noisy, x=rows.stamped(patterns), outputs=rows.poisoned(noisy.outputs, 5))
        return scripted.VALUES[values](spec, routes)

    def call(self, instance: Instance, batch: Any, wants: Collection[str], after: Any) -> Call[Any]:
        if isinstance(batch, scripted.ScriptedBatch):
            patterns = instance.context.params.get("values") == "patterns"
            source = instance.cache.get("source")
            source = source or (
                partial(_every_pattern, instance.geometry) if patterns else exact_batch(instance.spec).experts
            )
            return ScriptedCall(instance, batch, self._layer(instance, source), prefetch=patterns)
        return RedundantCall(instance, batch, wants, after, None if wants else self._layer(instance, batch.experts))

    def other_options(self, declared: Declaration) -> dict[str, Any]:
        return {"slots": 1} if declared.limits.fewer_slots else {}

    def sizes(self, gate: str, builder: CaseBuilder) -> Sizes:
        geometry = builder.geometry
        match gate:
            case "arithmetic":
                return narrow_experts(builder)
            case "boundaries":
                return fitted(builder, 32, 8, max(4, 2 * builder.world), 3, 5)
            case "invariance":
                return {"max_tokens": builder.tokens(max(at_most(builder, 128)["max_tokens"], 24))}
            case "sequence" if builder.device == "cuda":  # a GPU's races need real row sizes to show
                return {**at_most(builder, 32), **narrow_experts(builder)}
            case "sequence":
                return fitted(builder, 32, 8, max(8, 2 * builder.world), min(geometry.top_k, 3), 8)
        return super().sizes(gate, builder)

    def own_cases(self, gate: str, builder: CaseBuilder) -> Iterator[Case]:
        world = builder.world
        if gate == "right-or-refused":
            yield from (builder.case(name, None, self.sizes(gate, builder), script=name) for name in self.scripts)
        elif gate == "payload":
            hidden = builder.width(max(builder.geometry.hidden, 128))
            sizes = {
                "hidden": hidden,
                "max_tokens": ceil_div(2**16, (hidden - rows.STAMP) * world),
                **narrow_experts(builder),
            }
            yield builder.case("bit patterns", None, sizes, values="patterns")
            yield builder.case("NaN in tokens and inactive slots", None, self.sizes(gate, builder), values="NaN tokens")
        elif gate == "boundaries":
            shapes = (
                (8, 40, 64, 8, 24),
                (264, 8, 64, 8, 24),
                (32, 8, 64, 32, 4),
                (32, 8, world, 2, 24),
                (32, 8, 272, 2, 24),
            )
            yield from shape_cases(builder, tuple((*shape[:4], shape[4] * world) for shape in shapes))
            # With K=1 and one hot expert, every rank's one group has exactly `max_tokens` rows.
            for count in (127, 128, 129, 257):
                sizes = {**self.sizes(gate, builder), "top_k": 1, "max_tokens": count}
                draw = RoutingSample("hot-expert", count % 3)
                yield builder.case(f"K=1, {count} rows a group", draw, sizes, wants=count == 129)

    @staticmethod
    def _layer(instance: Instance, source: ExpertWeights) -> LoadedLayer:
        """Calls on the same weights share one load, as in a server."""
        if instance.cache.get("source") is not source:
            instance.cache.update(source=source, layer=LoadedLayer(instance, source))
        layer: LoadedLayer = instance.cache["layer"]
        return layer


DRIVER = RedundantDriver()
