"""One accumulator, the microbatches that the subject has added into it, and what it must hold now."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates.experts.bench import explain_tensor
from epgate.gates.experts.problem import bf16
from epgate.gates.guarded import Guarded
from epgate.gates.routing import Ints
from epgate.gates.trial import Trial
from epgate.gates.wgrad.accumulator import START, Accumulator
from epgate.oracles.wgrad import sum_slack, weight_gradient
from epgate.subjects.protocols import Geometry

ROOM = 3 * START  # units that may be added to one element; with the start, 23 bits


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


ORDINARY_UNIT = 1 / START


class Ledger:
    def __init__(self, trial: Trial, subject: Any, unit: float = 1.0, seed: int = 0) -> None:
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
            self.trial.call("backward", self.subject.accumulate, *inputs.values(), self.out)
        self.added.append(rows)

    def judge(self, given: str = "") -> None:
        geometry, check = self.trial.geometry, self.trial.check
        shape = geometry.experts, geometry.hidden, geometry.intermediate
        if check.tensor("backward", "out, after the call,", self.out, shape, torch.float32):
            for experts in self.buffer.chunks():
                self._judge(experts, f"given {given}: " * bool(given) + f"out after {len(self.added)} calls")
                self.trial.tick()
        self.buffer.check(check, "backward", "out")

    def _judge(self, experts: slice, what: str) -> None:
        got, start = self.out[experts].cpu(), self.buffer.start(experts).double()
        added = sum((weight_gradient(r.grad, r.act, r.offsets, experts) for r in self.added), torch.zeros(()))
        counts = sum((rows.counts[experts] for rows in self.added), torch.zeros(len(got), dtype=torch.int32))
        slack: Tensor | float = 0.0
        if not all(rows.exact for rows in self.added):
            size = sum(
                (weight_gradient(r.grad.abs(), r.act.abs(), r.offsets, experts) for r in self.added), start.abs()
            )
            slack = sum_slack(size, counts + len(self.added)) * (counts > 0)[:, None, None]
        self.trial.check.output(got)
        self.trial.check.near(
            "backward",
            what,
            got,
            start + added,
            slack,
            lambda at: f"expert {experts.start + at[0]} ({int(counts[at[0]])} rows), row {at[1]}, column {at[2]}",
            explain=lambda wrong: _explain(got.double(), start, added.expand_as(start), counts, wrong),
        )


def _explain(got: Tensor, start: Tensor, added: Tensor, counts: Tensor, wrong: Tensor) -> str:
    if not counts[wrong.flatten(1).any(dim=1)].any():
        return "An expert with no rows must keep its values"
    if torch.equal(got[wrong], start[wrong]):
        return "Nothing was added"
    if (got - added)[wrong].abs().sum() < (got - start - added)[wrong].abs().sum() / 2:
        return "Overwritten: what the buffer held before is lost"
    if torch.equal(got[wrong], got[wrong].bfloat16().double()):
        return "Every wrong value is a BF16 number: the accumulator was narrowed"
    if (got - start - added)[wrong].abs().max() <= added.abs().max() / 32:
        return "Rounding only: the addend or a partial sum was kept in less than FP32"
    return explain_tensor(got - start, added, wrong)
