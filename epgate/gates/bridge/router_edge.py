"""Do score gradients reach each microbatch's own source tensor, with the same bits as through the carrier?"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import Abandoned, RankContext
from epgate.gates.core.driver import Instance, batch_of
from epgate.gates.inputs.batch import Batch
from epgate.gates.inputs.routing import routes_of
from epgate.gates.inputs.sizes import fitted


def cases(builder: CaseBuilder) -> Iterator[Case]:
    yield builder.case("three live microbatches", None, fitted(builder, 64, 32, 8, 3, 16))


class _Path:
    """The subject, held to one path. It keeps each call's z."""

    def __init__(self, context: RankContext, subject: Any, carrier: bool) -> None:
        self.check, self.subject, self.carrier = context.check, subject, carrier
        self.zs: list[Tensor] = []

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> object:
        # A real router's scores are no leaf.
        source = weights.clone() if len(self.zs) % 2 else weights
        out, z, scores = self.subject.forward_stages(x, ids, source, w_gate_up, w_down, self.carrier)
        problem = "forward_stages must return a z that is part of the graph, and the metadata's scores"
        if not self.check.that(
            "experts", isinstance(z, Tensor) and z.requires_grad and isinstance(scores, Tensor), problem
        ):
            raise Abandoned
        self.check.that(
            "experts", not scores.requires_grad, "the metadata's scores require a gradient, but are forward-only"
        )
        z.retain_grad()
        self.zs.append(z)
        return out


def run(context: RankContext) -> None:
    subject = context.open()
    routes = routes_of(context.spec)
    # Equal shapes and routes, so that one microbatch's tensor could stand in for another's without an error.
    batches = [
        batch_of(context.spec.reseeded(n), values, routes) for n, values in enumerate(("ordinary", "exact", "ordinary"))
    ]
    direct, carried = (_results(context, _Path(context, subject, carrier), batches) for carrier in (False, True))
    for number, (mine, theirs) in enumerate(zip(direct, carried, strict=True)):
        context.check.step = number
        for name, got in mine.items():
            what = f"{name} by the direct edge, against the carrier path,"
            if got is not None and (want := theirs[name]) is not None:
                context.check.bits("backward", what, got, want)
            else:
                context.check.that(
                    "backward", got is theirs[name] and not (routes.ids >= 0).any(), f"{what} is missing"
                )


def _results(context: RankContext, path: _Path, batches: list[Batch]) -> list[dict[str, Tensor | None]]:
    instance = Instance(context, subject=path)
    calls = [instance.call(batch, wants=True).forward() for batch in batches]
    for number in (1, 0, 2):
        calls[number].backward()
    for call in calls:
        call.judge()
    return [
        {"the output": call.out, "dscore": call.results.get("weights"), "dz": z.grad, "dw2": call.results.get("w_down")}
        for call, z in zip(calls, path.zs, strict=True)
    ]
