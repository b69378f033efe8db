"""One accumulator, the microbatches that the subject has added into it, and what it must hold now."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.context import RankContext
from epgate.gates.experts.owed import explain_tensor
from epgate.gates.experts.problem import bf16
from epgate.gates.flight import dirty_beside_weights
from epgate.gates.guarded import Guarded
from epgate.gates.routing import Ints
from epgate.gates.wgrad.accumulator import ROOM, START, Accumulator
from epgate.oracles.wgrad import sum_slack, weight_gradient
from epgate.subjects.protocols import Geometry

ORDINARY_UNIT = 1 / START  # so that a buffer starts at about the size of what normal values add to it


@dataclass(frozen=True)
class Rows:
    grad: Tensor  # BF16 [N,H]
    act: Tensor  # BF16 [N,I]
    offsets: Tensor  # int32 [E]
    exact: bool = True  # every FP32 sum of it is exact, in any order

    @property
    def counts(self) -> Tensor:
        return self.offsets.diff(prepend=self.offsets.new_zeros(1))


def _offsets(counts: Ints) -> Tensor:
    return torch.from_numpy(np.cumsum(counts).astype(np.int32))


def whole_rows(geometry: Geometry, counts: Ints, seed: int, calls: int = 3, scale: float = 1.0) -> Rows:
    """Whole numbers times `scale`, none zero, as large as lets `calls` of them be added exactly.

    With few rows both factors use all 8 bits. With more, they take turns by `seed`.
    """
    rng = np.random.default_rng([seed, 20])
    product = np.repeat(ROOM // (calls * np.maximum(counts, 1)), counts)[:, None]
    larger = np.clip(product, 1, 255)
    limits = [larger, np.clip(product // larger, 1, 255)][:: 1 if seed % 2 else -1]

    def numbers(most: Ints, width: int) -> Tensor:
        draw = rng.random((len(most), width), dtype=np.float32) * 2 - 1
        return bf16(np.copysign(np.maximum(np.ceil(np.abs(draw) * most), 1), draw) * scale)

    return Rows(numbers(limits[0], geometry.hidden), numbers(limits[1], geometry.intermediate), _offsets(counts))


def ordinary_rows(geometry: Geometry, counts: Ints, seed: int) -> Rows:
    """Normal values. Rows differ in scale, so that another order of summation gives other bits."""
    rng, rows = np.random.default_rng([seed, 21]), int(counts.sum())
    grad, act = (
        bf16(rng.standard_normal((rows, width), dtype=np.float32) * np.exp2(rng.uniform(-3, 3, (rows, 1))))
        for width in (geometry.hidden, geometry.intermediate)
    )
    return Rows(grad, act, _offsets(counts), exact=False)


class Ledger:
    def __init__(self, trial: RankContext, subject: Any, unit: float = 1.0, seed: int = 0) -> None:
        self.trial, self.subject, geometry = trial, subject, trial.geometry
        shape = geometry.experts, geometry.hidden, geometry.intermediate
        self.buffer = Accumulator(shape, unit, trial.seed + seed, trial.device)
        self.out = self.buffer.tensor  # a gate may put another view of the same values here
        self.added: list[Rows] = []
        if note := trial.params.get("note"):
            trial.notes.add(note)

    def arguments(self, rows: Rows) -> dict[str, Tensor]:
        """The rows lie between NaNs, so that a tile that reads past either end shows."""
        device = self.trial.device
        grad, act = (Guarded.copy_of(values, device).tensor for values in (rows.grad, rows.act))
        return {"grad_rows": grad, "act_rows": act, "offsets": rows.offsets.to(device, copy=True)}

    def add(self, rows: Rows, present: Callable[[str, Tensor], Tensor] = lambda name, tensor: tensor) -> None:
        inputs = {name: present(name, tensor) for name, tensor in self.arguments(rows).items()}
        with self.trial.unchanged("backward", **inputs):
            dirty_beside_weights(self.trial.device, rows.grad.numel(), rows.act.numel(), self.out.numel())
            self.trial.call("backward", self.subject.accumulate, *inputs.values(), self.out)
        self.added.append(rows)

    def judge(self, given: str = "") -> None:
        geometry, check = self.trial.geometry, self.trial.check
        shape = geometry.experts, geometry.hidden, geometry.intermediate
        if check.tensor("backward", "out, after the call,", self.out, shape, torch.float32):
            what = f"given {given}: " * bool(given) + f"out after {len(self.added)} calls"
            grad, act, counts = self._by_expert()
            for experts in self.buffer.chunks():
                rows = slice(sum(counts[: experts.start]), sum(counts[: experts.stop]))
                self._judge(what, experts, grad[rows], act[rows], counts[experts])
                self.trial.tick()
        self.buffer.check(check, "backward", "out")

    def _by_expert(self) -> tuple[Tensor, Tensor, list[int]]:
        """Every row that was added, on the device and sorted by expert, and how many each expert has."""
        geometry, device = self.trial.geometry, self.trial.device
        added = self.added or [whole_rows(geometry, np.zeros(geometry.experts, np.int64), 0)]
        experts, order = torch.cat([torch.repeat_interleave(rows.counts) for rows in added]).sort(stable=True)
        grad = torch.cat([rows.grad[: rows.offsets[-1]] for rows in added])[order]
        act = torch.cat([rows.act[: rows.offsets[-1]] for rows in added])[order]
        return grad.to(device), act.to(device), experts.bincount(minlength=geometry.experts).tolist()

    def _judge(self, what: str, experts: slice, grad: Tensor, act: Tensor, counts: list[int]) -> None:
        """A buffer of gigabytes is compared where it lies. Only a chunk that may be wrong comes to the CPU."""
        check, got = self.trial.check, self.out[experts]
        start, added = self.buffer.start(experts, got.device), weight_gradient(grad, act, counts)
        exact = added + start
        check.output(got.view(torch.int32).sum(dim=2, dtype=torch.int32))
        slack: Tensor | float = 0.0
        if all(rows.exact for rows in self.added):
            right = torch.equal(got.double(), exact)
        else:
            size = weight_gradient(grad.abs(), act.abs(), counts).add_(start.abs())
            slack = sum_slack(size, counts, len(self.added))
            right = bool(((exact - got).abs_() <= slack).all())
        if right:
            check.count("bound" if isinstance(slack, Tensor) else "exact", got.numel())
        elif not check.findings:
            check.near(
                "backward",
                what,
                got,
                exact,
                slack,
                lambda at: f"expert {experts.start + at[0]} ({counts[at[0]]} rows), row {at[1]}, column {at[2]}",
                explain=lambda wrong: _explain(got.cpu().double(), start.cpu(), added.cpu(), counts, wrong),
            )


def _explain(got: Tensor, start: Tensor, added: Tensor, counts: list[int], wrong: Tensor) -> str:
    if not torch.tensor(counts)[wrong.flatten(1).any(dim=1)].any():
        return "An expert with no rows must keep its values"
    if (got == start)[wrong].all():
        return "Nothing was added"
    if (got - added)[wrong].abs().sum() < (got - start - added)[wrong].abs().sum() / 2:
        return "Overwritten: what the buffer held before is lost"
    if torch.equal(got[wrong], got[wrong].bfloat16().double()):
        return "Every wrong value is a BF16 number: the accumulator was narrowed"
    if (got - start - added)[wrong].abs().max() <= added.abs().max() / 32:
        return "Rounding only: the addend or a partial sum was kept in less than FP32"
    return explain_tensor(got - start, added, wrong)
