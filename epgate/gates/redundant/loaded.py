"""A layer that a subject has loaded, and the gate's way into its physical rows."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.check import NAN, axes
from epgate.gates.core.chunks import Ints, chunks, experts_a_chunk
from epgate.gates.core.context import Abandoned
from epgate.gates.core.driver import Instance
from epgate.gates.experts.batch import ExpertWeights

PROJECTIONS = ("gate", "up", "down")


def fill_stacks(gate_up: Tensor, down: Tensor, source: ExpertWeights, experts: Ints) -> None:
    for part in chunks(len(experts), experts_a_chunk(3 * down.shape[1:].numel(), down.device)):
        gate_up[part], down[part] = source(experts[part], down.device)


def poison(tensors: Iterable[Tensor]) -> None:
    # Through `.data`, so that a subject which watches its weights' versions does not take this for an update.
    for tensor in tensors:
        tensor.data.fill_(NAN)


def restorer(tensors: Iterable[Tensor]) -> Callable[[], None]:
    saved = [(tensor.data, tensor.detach().clone()) for tensor in tensors]

    def restore() -> None:
        for tensor, copy in saved:
            tensor.copy_(copy)

    return restore


class LoadedLayer:
    def __init__(self, instance: Instance, source: ExpertWeights, trainable: bool = False) -> None:
        self.instance, self.context, self.subject, self.source = instance, instance.context, instance.subject, source
        self.home, geometry, context = instance.local.tolist(), instance.geometry, instance.context
        shapes = (2 * geometry.intermediate, geometry.hidden), (geometry.hidden, geometry.intermediate)
        stacks = [torch.empty(len(self.home), *shape, dtype=torch.bfloat16, device=context.device) for shape in shapes]
        fill_stacks(stacks[0], stacks[1], source, instance.local)
        self.w_gate_up, self.w_down = (stack.requires_grad_(trainable) for stack in stacks)
        with context.unchanged("setup", w_gate_up=self.w_gate_up, w_down=self.w_down):
            self.layer = context.call("setup", lambda: self.subject.load(self.w_gate_up, self.w_down))
        self.slots = len(self._table("weight_rows")) - geometry.experts

    @property
    def slot_rows(self) -> range:
        return range(self.instance.geometry.experts, self.instance.geometry.experts + self.slots)

    def rows(self, wanted: Iterable[int], method: str = "weight_rows") -> dict[int, Sequence[Tensor]]:
        """The gate, up and down of those wanted rows that this rank holds. It must hold its own and its slots."""
        table, geometry = self._table(method), self.instance.geometry
        wide = (geometry.intermediate, geometry.hidden)
        dtype = torch.bfloat16 if method == "weight_rows" else torch.float32
        found: dict[int, Sequence[Tensor]] = {}
        for number in wanted:
            row = table[number] if number < len(table) else None
            if row is None and number not in self.home and number < geometry.experts:
                continue
            if not isinstance(row, tuple | list) or len(row) != len(PROJECTIONS):
                self.context.check.fail(
                    "setup", f"{method}[{number}] is {type(row).__name__}, required (gate, up, down)"
                )
                raise Abandoned
            for name, part, shape in zip(PROJECTIONS, row, (wide, wide, wide[::-1]), strict=True):
                if not self.context.check.tensor("setup", f"the {name} of {method}[{number}]", part, shape, dtype):
                    raise Abandoned
            found[number] = row
        return found

    def tensors(self, wanted: Iterable[int], method: str = "weight_rows") -> list[Tensor]:
        return [part for row in self.rows(wanted, method).values() for part in row]

    def check_slots(self, experts_to_copy: Sequence[int]) -> None:
        """Each listed slot holds its expert's bytes, in this layer."""
        listed = {row: expert for row, expert in zip(self.slot_rows, experts_to_copy, strict=True) if expert >= 0}
        for row, held in self.rows(listed).items():
            w_gate_up, w_down = self.source(np.array([listed[row]]), self.context.device)
            for name, got, want in zip(PROJECTIONS, held, (*w_gate_up[0].chunk(2), w_down[0]), strict=True):
                what = f"after prefetch, slot {row - self.slot_rows.start}'s copy of expert {listed[row]}'s {name}"
                self.context.check.bits("dispatch", what, got, want, axes("row", "column"), explain=_why(got))

    def _table(self, method: str) -> Sequence[Any]:
        table = self.context.call("setup", lambda: list(getattr(self.subject, method)(self.layer)))
        if len(table) < self.instance.geometry.experts:
            self.context.check.fail("setup", f"{method} has {len(table)} rows, required E+B")
            raise Abandoned
        return table


def _why(slot: Tensor) -> Callable[[Tensor], str]:
    return lambda _: "The slot was never filled" if slot.isnan().all() else "It is stale, or another expert's"
