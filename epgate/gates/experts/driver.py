"""The driver for kind `experts`, in one process, and kind `layer`, on ranks."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

from epgate.gates.core.call import Call
from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.driver import Driver, Instance, Role, Sizes
from epgate.gates.experts.batch import one_slot, ordinary_batch, sensitive_batch
from epgate.gates.experts.call import ExpertCall
from epgate.gates.experts.payloads import RANGES, Build, poisoned_experts, poisoned_tokens
from epgate.gates.experts.sparse import sparse_batch
from epgate.gates.experts.whole import covering_batch, whole_batch
from epgate.gates.inputs.batch import Batch
from epgate.gates.inputs.routing import Routes, covering_routes
from epgate.gates.inputs.sizes import describe, fitted, model_widths, most_rows, oblong, small, square
from epgate.gates.quantised import values as quantised
from epgate.gates.quantised.stacks import OBLONG_GRIDS, quantises_activations, scale_roles
from epgate.oracles.experts import BIASES, DIFFERENTIABLE
from epgate.subjects.protocols import Geometry, ceil_div

# H, I, E, K, and tokens in the world. Equal sizes hide exchanged axes from a shape check.
SHAPES = (
    (64, 64, 8, 3, 129),
    (64, 32, 64, 2, 64),
    (1, 1, 4, 3, 65),
    (127, 33, 6, 3, 31),
    (257, 129, 3, 3, 17),
    (72, 1032, 3, 2, 33),
    (8200, 8, 3, 2, 9),
    (16, 8, 1032, 2, 48),
    (16, 8, 40, 33, 40),
    (16, 8, 1, 1, 1),
    (33, 17, 2, 1, 600),
)

VALUES: dict[str, Build] = {
    "exact": whole_batch,
    "sensitive": sensitive_batch,
    "ordinary": ordinary_batch,
    "sparse": sparse_batch,
    "repeated ids": whole_batch,
    "every weight": lambda spec, routes: covering_batch(spec, covering_routes(spec)),
    "every weight alone": lambda spec, routes: one_slot(covering_batch(spec, covering_routes(spec, alone=True)), 1),
    "all bits": partial(whole_batch, all_bits=True),
    "NaN tokens": partial(poisoned_tokens, whole_batch),
    "NaN experts": partial(poisoned_experts, whole_batch),
    **{name: partial(whole_batch, steps=steps) for name, steps in RANGES.items()},
}


def shape_cases(builder: CaseBuilder, shapes: tuple[tuple[int, ...], ...] = SHAPES) -> Iterator[Case]:
    found = (fitted(builder, *shape[:4], ceil_div(shape[4], builder.world)) for shape in shapes)  # type: ignore[call-arg]
    for label, sizes in {describe(sizes): sizes for sizes in found}.items():
        yield builder.case(label, None, sizes, wants=True)


class ExpertDriver(Driver):
    arguments: dict[str, Role] = {
        "x": "rows",
        "expert_ids": "ids",
        "weights": "weights",
        "w_gate_up": "stack",
        "w_down": "stack",
    }
    differentiable = DIFFERENTIABLE
    has_experts = True
    skips_stray_ids = True
    takes_any_gradient = True  # autograd itself makes strided ones, behind a slice, a transpose or a sum
    backward_in_own_gate = True

    def arguments_of(self, geometry: Geometry) -> Mapping[str, Role]:
        biases: dict[str, Role] = dict.fromkeys(BIASES if geometry.bias else (), "bias")
        return {**self.arguments, **biases, **scale_roles(geometry)}

    def differentiable_of(self, geometry: Geometry) -> tuple[str, ...]:
        return (*self.differentiable, *(BIASES if geometry.bias else ()))

    def batch(self, spec: InputSpec, values: str, routes: Routes) -> Batch:
        return (VALUES if spec.geometry.format == "bf16" else quantised.VALUES)[values](spec, routes)

    def call(self, instance: Instance, batch: Any, wants: Collection[str], after: Any) -> Call[Any]:
        return ExpertCall(instance, batch, wants, after)

    def sizes(self, gate: str, builder: CaseBuilder) -> Sizes:
        world, geometry = builder.world, builder.geometry
        match gate:
            case "shapes":
                return oblong(builder, 23) if geometry.format == "bf16" else fitted(builder, *OBLONG_GRIDS, 4, 3, 23)
            case "rerun":  # several tiles for one expert, so that atomic additions can race
                return small(builder, ceil_div(320, world))
            case "boundaries":
                return fitted(builder, 16, 8, max(4, 2 * world), 3, 5)
            case "invariance":
                wanted = min(130 if world > 1 else 1030, most_rows(builder) // (geometry.top_k * world))
                return {"max_tokens": builder.tokens(max(geometry.max_tokens, wanted))}
            case "graph-replay":
                return {}
        if geometry.format != "bf16":  # every call stores each expert anew
            return square(builder, 64, max(4, 2 * world), 3, max(9, 32 // world))
        return small(builder, max(9, 32 // world))

    def own_cases(self, gate: str, builder: CaseBuilder) -> Iterator[Case]:
        if gate == "boundaries":
            yield from shape_cases(builder)
        elif gate == "payload":
            if not quantises_activations(builder.geometry):
                yield builder.case("every bit of the significand", None, model_widths(builder, 192), values="all bits")
            for label in (*RANGES, "NaN tokens", "NaN experts"):
                yield builder.case(label, None, small(builder, ceil_div(48, builder.world)), values=label)


DRIVER = ExpertDriver()
