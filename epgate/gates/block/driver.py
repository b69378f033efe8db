"""The driver for kind `block`."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

from epgate.gates.block import single_terms
from epgate.gates.block.batch import (
    block_batch,
    coded_batch,
    dense_batch,
    poisoned_batch,
    revealing_batch,
    scaled_batch,
)
from epgate.gates.block.call import BlockCall
from epgate.gates.core.call import Call
from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.driver import Driver, Instance, Role, Sizes
from epgate.gates.inputs.batch import Batch
from epgate.gates.inputs.routing import Routes
from epgate.gates.inputs.sizes import fitted, most_rows
from epgate.gates.quantised.stacks import OBLONG_GRIDS, scale_roles
from epgate.subjects.protocols import Geometry, ceil_div

VALUES: dict[str, Callable[[InputSpec, Routes], Batch]] = {
    "exact": block_batch,
    "sensitive": dense_batch,
    "ordinary": dense_batch,
    "every code": coded_batch,
    "subnormal scales": partial(coded_batch, subnormal=True),
    "revealing": revealing_batch,
    "one routed term": single_terms.routed_batch,
    "one shared term": single_terms.shared_batch,
    "close biases": partial(revealing_batch, close=True),
    "large values": partial(scaled_batch, 2.0**40),
    "small values": partial(scaled_batch, 2.0**-40),
    "NaN tokens": poisoned_batch,
}
# H, I, the least E, and T. Equal sizes hide exchanged axes from a shape check.
SHAPES = ((32, 32, 32, 32), (127, 33, 1, 31), (1032, 8, 1, 9), (72, 264, 1, 9), (136, 8, 264, 34))
_LABEL = "H={hidden}, I={intermediate}, E={experts}, T={max_tokens}"


def sized(builder: CaseBuilder, hidden: int, intermediate: int, tokens: int, experts: int = 1) -> Sizes:
    """Other sizes for the same recipe, with few experts. The shared expert stays as many routed experts wide."""
    geometry, router = builder.geometry, builder.geometry.router
    group = max(2, ceil_div(2 * geometry.top_k, router.top_groups), ceil_div(experts, router.groups))
    experts = group * router.groups if experts > 1 else min(group * router.groups, geometry.experts)
    sizes = fitted(builder, hidden, intermediate, experts, geometry.top_k, tokens) | {"experts": experts}
    shared = ceil_div(geometry.shared_intermediate, geometry.intermediate) * sizes["intermediate"]
    return {**sizes, "shared_intermediate": shared}


class BlockDriver(Driver):
    arguments: dict[str, Role] = {"x": "rows", "w_router": "stack", "w_gate_up": "stack", "w_down": "stack"}
    differentiable = tuple(arguments)
    has_experts = True
    chooses_experts = True
    takes_any_gradient = True

    def arguments_of(self, geometry: Geometry) -> Mapping[str, Role]:
        found = {**self.arguments, **scale_roles(geometry)}
        if geometry.router.bias:
            found["router_bias"] = "bias"
        if geometry.shared_intermediate:
            found |= {"shared_gate_up": "stack", "shared_down": "stack"}
        return found

    def differentiable_of(self, geometry: Geometry) -> tuple[str, ...]:
        more = {
            **dict.fromkeys(("b_gate_up", "b_down"), geometry.bias),
            **dict.fromkeys(("shared_gate_up", "shared_down"), geometry.shared_intermediate > 0),
            "shared_gate": geometry.shared_intermediate > 0 and geometry.shared_gate,
            "logit_bias": geometry.router.linear_bias,
            "expert_scale": geometry.router.expert_scale,
        }
        return *self.differentiable, *(name for name, present in more.items() if present)

    def batch(self, spec: InputSpec, values: str, routes: Routes) -> Batch:
        return VALUES[values](spec, routes)

    def call(self, instance: Instance, batch: Any, wants: Collection[str], after: Any) -> Call[Any]:
        return BlockCall(instance, batch, wants, after)

    def sizes(self, gate: str, builder: CaseBuilder) -> Sizes:
        geometry = builder.geometry
        match gate:
            case "shapes":  # no weight is square, so a transposed one has another shape
                return sized(builder, *((72, 16) if geometry.format == "bf16" else OBLONG_GRIDS), 23)
            case "rerun":
                return sized(builder, 64, 64, 320)
            case "boundaries":
                return sized(builder, 8, 8, 5)
            case "invariance":  # at the run's own widths, by which a library picks its GEMM
                tokens = max(geometry.max_tokens, min(1030, most_rows(builder) // geometry.top_k))
                return sized(builder, geometry.hidden, geometry.intermediate, tokens)
            case "graph-replay":
                return {}
        return sized(builder, 32, 16, 12)

    def own_cases(self, gate: str, builder: CaseBuilder) -> Iterator[Case]:
        if gate == "boundaries":
            found = (sized(builder, hidden, inner, tokens, experts) for hidden, inner, experts, tokens in SHAPES)
            for label, sizes in {_LABEL.format(**sizes): sizes for sizes in found}.items():
                yield builder.case(label, None, sizes, wants=True, may_refuse_sizes=True)
        elif gate == "payload":
            for values in ("large values", "small values", "NaN tokens"):
                yield builder.case(values, None, sized(builder, 64, 32, 31), values=values, wants="NaN" not in values)


DRIVER = BlockDriver()
