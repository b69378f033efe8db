"""A layer that a subject has loaded, and the gate's way into its physical rows."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from epgate.gates.core.check import axes
from epgate.gates.core.context import Abandoned, RankContext

PROJECTIONS = ("gate", "up", "down")
# Expert ids [n] -> their BF16 weights, [n,2I,H] and [n,H,I].
Source = Callable[[Tensor], tuple[Tensor, Tensor]]


def open_with_slots(trial: RankContext, slots: int) -> Any:
    options, trial.options = trial.options, {**trial.options, "slots": slots}
    try:
        return trial.open()
    finally:
        trial.options = options


def home_experts(trial: RankContext) -> range:
    local = trial.geometry.experts // trial.world
    return range(trial.rank * local, (trial.rank + 1) * local)


def poison(tensors: Iterable[Tensor]) -> None:
    # Through `.data`, so that a subject which watches its weights' versions does not take this for an update.
    for tensor in tensors:
        tensor.data.fill_(float("nan"))


def restorer(tensors: Iterable[Tensor]) -> Callable[[], None]:
    saved = [(tensor.data, tensor.detach().clone()) for tensor in tensors]

    def restore() -> None:
        for tensor, copy in saved:
            tensor.copy_(copy)

    return restore


class Loaded:
    def __init__(self, trial: RankContext, subject: Any, source: Source, trainable: bool = False) -> None:
        self.trial, self.subject, self.source = trial, subject, source
        self.home = home_experts(trial)
        trial.notes.update(trial.params.get("notes", ()))
        self.w_gate_up, self.w_down = (
            weight.to(trial.device).requires_grad_(trainable) for weight in source(torch.tensor(self.home))
        )
        with trial.unchanged("setup", w_gate_up=self.w_gate_up, w_down=self.w_down):
            self.layer = trial.call("setup", lambda: subject.load(self.w_gate_up, self.w_down))
        self.slots = len(self._table("weight_rows")) - trial.geometry.experts

    @property
    def slot_rows(self) -> range:
        return range(self.trial.geometry.experts, self.trial.geometry.experts + self.slots)

    def rows(self, wanted: Iterable[int], method: str = "weight_rows") -> dict[int, Sequence[Tensor]]:
        """The gate, up and down of those wanted rows that this rank holds. It must hold its own and its slots."""
        table, geometry = self._table(method), self.trial.geometry
        wide = (geometry.intermediate, geometry.hidden)
        dtype = torch.bfloat16 if method == "weight_rows" else torch.float32
        found: dict[int, Sequence[Tensor]] = {}
        for number in wanted:
            row = table[number] if number < len(table) else None
            if row is None and number not in self.home and number < geometry.experts:
                continue
            if not isinstance(row, tuple | list) or len(row) != len(PROJECTIONS):
                self.trial.check.fail("setup", f"{method}[{number}] is {type(row).__name__}, required (gate, up, down)")
                raise Abandoned
            for name, part, shape in zip(PROJECTIONS, row, (wide, wide, wide[::-1]), strict=True):
                if not self.trial.check.tensor("setup", f"the {name} of {method}[{number}]", part, shape, dtype):
                    raise Abandoned
            found[number] = row
        return found

    def tensors(self, wanted: Iterable[int], method: str = "weight_rows") -> list[Tensor]:
        return [part for row in self.rows(wanted, method).values() for part in row]

    def check_slots(self, experts_to_copy: Sequence[int]) -> None:
        """Each listed slot holds its expert's bytes, in this layer."""
        listed = {row: expert for row, expert in zip(self.slot_rows, experts_to_copy, strict=True) if expert >= 0}
        w_gate_up, w_down = self.source(torch.tensor(list(listed.values()), dtype=torch.int64))
        for at, (row, held) in enumerate(self.rows(listed).items()):
            for name, got, want in zip(PROJECTIONS, held, (*w_gate_up[at].chunk(2), w_down[at]), strict=True):
                what = f"after prefetch, slot {row - self.slot_rows.start}'s copy of expert {listed[row]}'s {name}"
                self.trial.check.bits("dispatch", what, got, want, axes("row", "column"), explain=_why(got))

    def _table(self, method: str) -> Sequence[Any]:
        table = self.trial.call("setup", lambda: list(getattr(self.subject, method)(self.layer)))
        if len(table) < self.trial.geometry.experts:
            self.trial.check.fail("setup", f"{method} has {len(table)} rows, required E+B")
            raise Abandoned
        return table


def _why(slot: Tensor) -> Callable[[Tensor], str]:
    return lambda _: "The slot was never filled" if slot.isnan().all() else "It is stale, or another expert's"
