"""Do score gradients reach each microbatch's own source tensor, with the same bits as through the carrier?"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import Abandoned, RankContext
from epgate.gates.experts.bench import Bench, Call
from epgate.gates.experts.problem import Problem, ordinary_problem
from epgate.gates.experts.sizes import fitted
from epgate.gates.experts.whole import whole_problem
from epgate.oracles.experts import DIFFERENTIABLE


def cases(setting: CaseBuilder) -> Iterator[Case]:
    yield setting.case("three live microbatches", None, fitted(setting, 64, 32, 8, 3, 16))


class _Path:
    """The subject, held to one path. It keeps each call's z."""

    def __init__(self, trial: RankContext, subject: Any, carrier: bool) -> None:
        self.check, self.subject, self.carrier = trial.check, subject, carrier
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


def run(trial: RankContext) -> None:
    subject = trial.open()
    routes = Bench(trial, subject).routes()
    # Equal shapes and routes, so that one microbatch's tensor could stand in for another's without an error.
    builders = (ordinary_problem, whole_problem, ordinary_problem)
    problems = [build(trial.geometry, routes, trial.seed + number) for number, build in enumerate(builders)]
    direct, carried = (_results(trial, _Path(trial, subject, carrier), problems) for carrier in (False, True))
    for number, (mine, theirs) in enumerate(zip(direct, carried, strict=True)):
        trial.check.step = number
        for name, got in mine.items():
            what = f"{name} by the direct edge, against the carrier path,"
            if got is not None and (want := theirs[name]) is not None:
                trial.check.bits("backward", what, got, want)
            else:
                trial.check.that("backward", got is theirs[name] and not (routes.ids >= 0).any(), f"{what} is missing")


def _results(trial: RankContext, path: _Path, problems: list[Problem]) -> list[dict[str, Tensor | None]]:
    bench = Bench(trial, path)
    calls = [Call(bench, problem, DIFFERENTIABLE).forward() for problem in problems]
    for number in (1, 0, 2):
        calls[number].backward()
    for number, call in enumerate(calls):
        trial.check.step = number
        call.judge()
    return [
        {"the output": call.out, "dscore": call.gradient("weights"), "dz": z.grad, "dw2": call.gradient("w_down")}
        for call, z in zip(calls, path.zs, strict=True)
    ]
