"""No gate: what two usual tolerance tests make of a subject. `selftest` prints it beside the gates' verdicts."""

import importlib
from dataclasses import replace

import torch
from torch import Tensor

from epgate.gates.core.case import Case, RoutingSample
from epgate.gates.core.context import RankContext
from epgate.subjects.protocols import Geometry

WHOLE_TENSOR = 5e-6  # DeepEP V1's criterion
ALLCLOSE = 6e-2
CRITERIA = ("whole-tensor", "allclose")

_PLAIN = {"experts": "experts.plain", "layer": "experts.plain", "wgrad": "wgrad.plain", "redundant": "redundant.plain"}
_SIZES = {"combine": {"hidden": 1024, "max_tokens": 4096}, "transport": {"hidden": 1024, "max_tokens": 128}}


def plain_case(kind: str, geometry: Geometry, gradients: bool) -> Case:
    return Case(
        "random and balanced",
        replace(geometry, **_SIZES.get(kind, {})),
        RoutingSample("balanced"),
        {"gradients": gradients},
    )


def dissimilarity(got: Tensor, want: Tensor) -> float:
    """One minus the Dice similarity of the two, each moved up by 1."""
    return float((got - want).square().sum() / ((got + 1).square() + (want + 1).square()).sum())


def run(trial: RankContext) -> None:
    """Leaves the name of each criterion that objects among the notes."""
    plain = importlib.import_module(f"epgate.gates.{_PLAIN.get(trial.declared.kind, 'plain')}")
    for pair in plain.plain_run(trial):
        got, want = (tensor.detach().cpu().double() for tensor in pair)
        trial.check.count("tolerance", want.numel())
        if got.shape != want.shape:
            trial.notes.update(CRITERIA)
        elif want.numel():
            holds = dissimilarity(got, want) < WHOLE_TENSOR, torch.allclose(got, want, ALLCLOSE, ALLCLOSE)
            trial.notes.update(name for name, held in zip(CRITERIA, holds, strict=True) if not held)
