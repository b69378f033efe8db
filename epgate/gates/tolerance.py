"""No gate: what usual tolerance tests make of a subject. `selftest` prints it beside the gates' verdicts."""

import math
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.case import Case, RoutingSample, resized
from epgate.gates.core.check import Bounded, Checker
from epgate.gates.core.chunks import CPU
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance, batch_of
from epgate.gates.core.snapshot import Snapshot
from epgate.gates.experts.batch import ExpertBatch
from epgate.gates.experts.form import formula, halves
from epgate.gates.inputs.rows import rows_at
from epgate.gates.quantised.stacks import decoded
from epgate.oracles import fp8
from epgate.oracles.formats import QUANTISED_FORMATS
from epgate.oracles.formats.elements import E4M3
from epgate.oracles.interval import Interval
from epgate.subjects.protocols import Geometry

WHOLE_TENSOR = 5e-6  # DeepEP V1's criterion
ALLCLOSE = 6e-2
CRITERIA = ("whole-tensor", "allclose")
THREE_PERCENT = "relative error"  # the one test of quantised experts, whose sound kernels fail both of those
_RELATIVE = 0.03

_QUANTISED_SIZES = {"hidden": 512, "intermediate": 256, "experts": 8, "top_k": 2}
_SIZES = {"combine": {"hidden": 1024, "max_tokens": 4096}, "transport": {"hidden": 1024, "max_tokens": 128}}


def plain_case(kind: str, geometry: Geometry, gradients: bool) -> Case:
    return Case(
        "random and balanced",
        resized(geometry, _SIZES.get(kind, {}) if geometry.format == "bf16" else _QUANTISED_SIZES),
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


def _round_trip(rows: Tensor, geometry: Geometry) -> Tensor:
    """Through E4M3 by the format's usual recipe, as the references of real tests do it."""
    if (group := QUANTISED_FORMATS[geometry.format].activation_group) is None:
        return rows
    groups = rows.unflatten(1, (-1, min(group, rows.shape[1])))
    scales = groups.abs().amax(dim=2, keepdim=True).clamp(min=fp8.FLOOR) / fp8.LARGEST
    scales = scales.log2().ceil().exp2() if geometry.format == "mxfp8" else scales
    return torch.flatten(E4M3.decode(fp8.e4m3(groups / scales)) * scales, 1)


def _relative_error(context: RankContext) -> float:
    """Of the whole output in the 2-norm, with the routing weights applied last."""
    geometry, batch = context.geometry, cast(ExpertBatch, batch_of(context.spec, "ordinary"))
    call, curves = Instance(context).call(batch).run(oracle=False), formula(geometry)
    x, want = rows_at(batch.x, call.tokens, CPU).double(), torch.zeros(call.out.shape, dtype=torch.float64)
    for expert in np.unique(call.ids)[:, None]:
        token, slot = np.nonzero(call.ids == expert)
        (gate_up,), (down,) = decoded(batch, geometry, expert, CPU)
        biases = batch.biases(expert, CPU) if batch.biases else (0.0, 0.0)
        first = (_round_trip(x[token], geometry) @ gate_up.T + biases[0]).chunk(halves(geometry), dim=1)
        act = math.prod(
            curve.value(Interval(half)).value
            for curve, half in zip(filter(None, (curves.gate, curves.up)), first, strict=True)
        )
        want[token] += (_round_trip(cast(Tensor, act), geometry) @ down.T + biases[1]) * batch.weights[call.span][
            token, slot, None
        ]
    context.check.count("tolerance", want.numel())
    return float((call.out.cpu() - want).norm() / want.norm())


def run(context: RankContext) -> None:
    """Leaves the name of each criterion that objects among the notes."""
    if context.geometry.format != "bf16":
        context.notes.update(() if _relative_error(context) < _RELATIVE else (THREE_PERCENT,))
        return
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
