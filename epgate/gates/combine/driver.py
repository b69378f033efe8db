"""The driver for a combine alone. The gate lays the rows out, as some transport might have."""

from collections.abc import Callable, Collection
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from epgate.gates.combine.sums import OF_IDS, OF_ROWS, OF_WEIGHTS, SumCall, SumDriver
from epgate.gates.core.chunks import Ints
from epgate.gates.core.driver import Instance
from epgate.gates.inputs.scripted import FIXED, LAYOUTS, ScriptedBatch


class CombineCall(SumCall):
    def __init__(self, instance: Instance, batch: ScriptedBatch, wants: Collection[str] = ()) -> None:
        super().__init__(instance, batch, wants)
        tokens, slots = np.nonzero(self.ids >= 0)
        count = len(tokens)
        if batch.layout not in LAYOUTS[1:]:
            # The first and last rows are padding: a slot of -1 that is clamped or wrapped lands on one of them.
            room = self.context.params.get("room", self.ids.size if batch.layout == FIXED else count)
            total = room + room // 4 + 2
            places = 1 + np.random.default_rng([self.context.seed, self.step]).permutation(total - 2)[:count]
        else:
            total = count
            places = np.argsort(
                np.argsort(self.ids[tokens, slots] if batch.layout == LAYOUTS[1] else tokens, kind="stable")
            )
        self.slot_to_row = np.full(self.ids.shape, -1)
        self.slot_to_row[tokens, slots] = places
        if self.context.params.get("values") == "repeated ids" and not wants:  # one row then serves several slots
            self.slot_to_row[tokens, slots] = self.slot_to_row[tokens, self._first_slots(tokens, slots)]
        self._routes = np.full((2, total), -1)
        self._routes[:, places] = tokens, slots

    @property
    def first_stray_id(self) -> int:
        return len(self._routes[0])

    def seen_ids(self, at: Ints) -> Ints:
        """A combine is told no experts, so for it "by expert" means as the rows lie."""
        return self.slot_to_row[at]

    def stages(self) -> list[Callable[[], object]]:
        return [self._combine]

    def backward(self, through: Tensor | None = None) -> Self:
        # With nothing to sum and no peer waiting, a constant is a fair answer.
        return super().backward(through) if self.out.requires_grad or (self.ids >= 0).any() else self

    def compare(self) -> None:
        super().compare()
        if (got := self.results.get("rows")) is not None:
            self.check.output(got)
            self.compare_row_gradients(got, *self._routes)

    def _combine(self) -> None:
        arguments = {
            "rows": self.give("rows", lambda: self.script(self.batch.outputs, *self._routes)),
            "slot_to_row": self.give("slot_to_row", lambda: torch.tensor(self.slot_to_row, device=self.device)),
            "weights": self.routing_weights(),
        }
        self.set_output(self.invoke("combine", self.subject.combine, **arguments))


class CombineDriver(SumDriver):
    arguments = {"rows": "rows", "slot_to_row": "ids", "weights": "weights"}
    differentiable = ("rows", "weights")
    must_refuse = {"rows": OF_ROWS, "slot_to_row": OF_IDS, "weights": OF_WEIGHTS}

    def call(self, instance: Instance, batch: ScriptedBatch, wants: Collection[str], after: Any) -> CombineCall:
        return CombineCall(instance, batch, wants)


DRIVER = CombineDriver()
