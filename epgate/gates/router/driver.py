"""The driver for kind `router`."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from epgate.gates.core.call import Call
from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.driver import Driver, Instance, Role, Sizes
from epgate.gates.inputs.batch import Batch
from epgate.gates.inputs.routing import Routes
from epgate.gates.inputs.sizes import at_most
from epgate.gates.router.batch import EXTREMES, router_batch
from epgate.gates.router.call import RouterCall
from epgate.subjects.protocols import Geometry

# E and K: on both sides of a warp, of a power of two and of a byte, and those of large models.
SHAPES = ((1, 1), (2, 2), (8, 2), (31, 3), (33, 1), (60, 4), (129, 8), (257, 6), (384, 8), (512, 10), (1032, 33))
GROUP_SIZES = (2, 3, 20, 32, 33, 129)


def shapes_of(geometry: Geometry) -> list[tuple[int, int]]:
    """Other values of E and K for this recipe. With groups, K and their number are part of the recipe."""
    router = geometry.router
    if router.groups == 1:
        return list(SHAPES)
    sizes = (size for size in GROUP_SIZES if size * router.top_groups >= geometry.top_k)
    return [(size * router.groups, geometry.top_k) for size in sizes]


class RouterDriver(Driver):
    arguments: dict[str, Role] = {"logits": "logits"}
    differentiable = ("logits",)
    chooses_experts = True
    takes_any_gradient = True

    def arguments_of(self, geometry: Geometry) -> Mapping[str, Role]:
        return {**self.arguments, "bias": "bias"} if geometry.router.bias else self.arguments

    def batch(self, spec: InputSpec, values: str, routes: Routes) -> Batch:
        return router_batch(spec, values, routes)

    def call(self, instance: Instance, batch: Any, wants: Collection[str], after: Any) -> Call[Any]:
        return RouterCall(instance, batch, wants)

    def sizes(self, gate: str, builder: CaseBuilder) -> Sizes:
        geometry = builder.geometry
        match gate:
            case "shapes":  # T is not E, so transposed logits have another shape
                most = builder.tokens(23)
                return {"max_tokens": most - 1 if most == geometry.experts > 1 else most}
            case "invariance":
                return {"max_tokens": builder.tokens(max(geometry.max_tokens, 1030))}
            case "rerun":
                return {"max_tokens": builder.tokens(max(geometry.max_tokens, 320))}
            case "boundaries" | "graph-replay":
                return geometry.sizes
        return at_most(builder, 32)

    def own_cases(self, gate: str, builder: CaseBuilder) -> Iterator[Case]:
        if gate == "boundaries":
            for experts, top_k in shapes_of(builder.geometry):
                sizes = {"experts": experts, "top_k": top_k, "max_tokens": builder.tokens(experts + 3)}
                values = "each expert favoured in turn"
                yield builder.case(
                    f"E={experts}, K={top_k}", sizes=sizes, values=values, wants=True, may_refuse_sizes=True
                )
        elif gate == "payload":
            for values in EXTREMES:
                yield builder.case(values, sizes={"max_tokens": builder.tokens(121)}, values=values)


DRIVER = RouterDriver()
