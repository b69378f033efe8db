"""No gate: what two usual tolerance tests make of a subject. `selftest` prints it beside the gates' verdicts."""

from typing import Any

import torch
from torch import Tensor

from epgate.gates.core.case import Case, RoutingSample, resized
from epgate.gates.core.check import Bounded, Checker
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance, batch_of
from epgate.gates.core.snapshot import Snapshot
from epgate.subjects.protocols import Geometry

WHOLE_TENSOR = 5e-6  # DeepEP V1's criterion
ALLCLOSE = 6e-2
CRITERIA = ("whole-tensor", "allclose")

_SIZES = {"combine": {"hidden": 1024, "max_tokens": 4096}, "transport": {"hidden": 1024, "max_tokens": 128}}


def plain_case(kind: str, geometry: Geometry, gradients: bool) -> Case:
    return Case(
        "random and balanced",
        resized(geometry, _SIZES.get(kind, {})),
        RoutingSample("balanced"),
        {"gradients": gradients},
    )


def dissimilarity(got: Tensor, want: Tensor) -> float:
    """One minus the Dice similarity of the two, each moved up by 1."""
    return float((got - want).square().sum() / ((got + 1).square() + (want + 1).square()).sum())


class _Collector(Checker):
    """Keeps each result beside its reference, and judges none."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.pairs: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def same(self, stage: str, what: str, got: Snapshot, want: Snapshot, advice: str = "") -> bool:
        return True

    def bits(self, stage: str, what: str, got: Tensor, want: Tensor, *_: Any, **__: Any) -> bool:
        if got.is_floating_point() and "guard band" not in what:
            self.pairs.setdefault(what, []).append(
                (got.detach().flatten().cpu().double(), want.flatten().cpu().double())
            )
        return True

    def near(self, stage: str, what: str, got: Tensor, want: Bounded, *_: Any, **__: Any) -> bool:
        return self.bits(stage, what, got, want.exact)


def run(context: RankContext) -> None:
    """Leaves the name of each criterion that objects among the notes."""
    check, collector = context.check, _Collector(context.device)
    context.check = collector
    try:
        call = Instance(context).call(batch_of(context.spec, "ordinary"), context.params["gradients"])
        call.inspect = False
        call.run()
    finally:
        context.check = check
    for pairs in collector.pairs.values():
        got, want = (torch.cat(parts) for parts in zip(*pairs, strict=True))
        check.count("tolerance", want.numel())
        holds = dissimilarity(got, want) < WHOLE_TENSOR, torch.allclose(got, want, ALLCLOSE, ALLCLOSE)
        context.notes.update(name for name, held in zip(CRITERIA, holds, strict=True) if not held)
