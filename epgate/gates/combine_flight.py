"""A flight through a combine alone. The gate lays the rows out, as some transport might have."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.check import axes
from epgate.gates.flight import NAN, Flight
from epgate.oracles.combine import Slots

LAYOUTS = ("shuffled among padding", "by expert", "by token")


class CombineFlight(Flight):
    layout = LAYOUTS[0]
    rows: Tensor
    slot_to_row: Tensor

    def dispatch(self) -> None:
        self.tokens, self.active = np.nonzero(self.ids >= 0)
        count = len(self.tokens)
        if self.layout == LAYOUTS[0]:
            # The first and last rows are padding: a slot of -1 that is clamped or wrapped lands on one of them.
            total = count + count // 4 + 2
            self.at = 1 + np.random.default_rng(self.trial.seed).permutation(total - 2)[:count]
        else:
            total = count
            key = self.ids[self.tokens, self.active] if self.layout == LAYOUTS[1] else self.tokens
            self.at = np.argsort(np.argsort(key, kind="stable"))
        rows = torch.full((total, self.trial.geometry.hidden), NAN, dtype=torch.bfloat16)
        rows[torch.from_numpy(self.at)] = self.slots.terms[self.tokens, self.active]
        slot_to_row = np.full(self.ids.shape, -1)
        slot_to_row[self.tokens, self.active] = self.at
        self.rows, self.slot_to_row = rows.to(self.trial.device), torch.from_numpy(slot_to_row).to(self.trial.device)

    @property
    def as_seen(self) -> Slots:
        """A combine is told no experts, so for it "by expert" means as the rows lie."""
        return replace(self.slots, ids=self.slot_to_row.cpu())

    def combine_call(self) -> tuple[Callable[..., Any], dict[str, Tensor]]:
        self.rows.requires_grad_("rows" in self.wants)
        self.weights.requires_grad_("weights" in self.wants)
        inputs = {"rows": self.rows, "slot_to_row": self.slot_to_row, "weights": self.weights}
        return self.subject.combine, {name: self.present(name, tensor) for name, tensor in inputs.items()}

    def backward(self, through: Tensor | None = None) -> None:
        # With nothing to sum and no peer waiting, a constant is a fair answer.
        if self.out.requires_grad or len(self.tokens):
            super().backward(through)

    def _check_row_gradients(self) -> None:
        got = self.gradient_of("rows", self.rows)
        if got is None:
            return
        got = got.cpu()
        self.check.output(got)
        self.judge_rows(got[self.at], self.tokens, self.active)
        unclaimed = got.index_fill(0, torch.from_numpy(self.at), 0.0)
        zeros = torch.zeros(got.shape, dtype=torch.float64)
        self.check.near("backward", "the gradient of padding", unclaimed, zeros, 0.0, axes("row", "column"))
