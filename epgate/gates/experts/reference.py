"""What a sound subject may give for a batch: the oracle's value, and the slack that suits the batch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.check import Bounded, Checker
from epgate.gates.core.chunks import CHUNK, CPU, Ints
from epgate.gates.experts.batch import ExpertBatch, ExpertWeights
from epgate.oracles.experts import EXPERT_WEIGHTS, SwiGLU, whole_slack
from epgate.subjects.protocols import Geometry


class Reference:
    """For microbatches on the same weights. Their weight gradients add up; all else is asked of one batch."""

    def __init__(self, batches: Sequence[ExpertBatch], geometry: Geometry, device: torch.device) -> None:
        self.batches, self.geometry, self.device = batches, geometry, device
        self._oracles = [self._oracle(batch, batch.experts) for batch in batches]

    def expect(self, name: str, among: Ints, rigid: bool = False) -> Bounded:
        """For these tokens of the world, or these experts. `rigid` allows no slack."""
        at = torch.from_numpy(among)
        exact = _total([oracle.exact(name, at) for oracle in self._oracles])
        return Bounded(exact, 0.0 if rigid else lambda: self._slack(name, at))

    def size(self, name: str, among: Tensor) -> Tensor:
        """For a batch of whole numbers: the sum of the magnitudes of a result's terms that do not cancel."""
        return _total([oracle.size(name, among) for oracle in self._wired])

    def confirm(self, check: Checker, names: Sequence[str], tokens: Ints) -> None:
        """Work one route of these tokens out on the CPU too. A whole token of a large model would take seconds."""
        batch = self.batches[0]
        token, slot = np.nonzero(batch.routes.ids[tokens] >= 0)
        if self.device.type == "cpu" or not len(token):
            return
        one = batch.take(tokens[token[-1:]], np.ones(1, np.int64))
        one.routes.ids[:, np.arange(self.geometry.top_k) != slot[-1]] = -1
        one = replace(one, weights=torch.ones_like(one.weights))
        here, there = (Reference([one], self.geometry, device)._oracles[0] for device in (self.device, CPU))
        for name in names:
            check.confirm(here.exact(name), there.exact(name))

    @cached_property
    def _wired(self) -> list[SwiGLU]:
        return [self._oracle(batch, batch.wiring.weights) for batch in self.batches if batch.wiring]

    def _slack(self, name: str, among: Tensor) -> Tensor:
        wiring, rows = self.batches[0].wiring, _total([oracle.rows.clone() for oracle in self._oracles])
        if wiring is None:
            return _total([oracle.slack(name, among, rows) for oracle in self._oracles])
        unit: Tensor | float
        if name == "w_gate_up":
            halves = torch.tensor([wiring.units["gate"], wiring.units["up"]], dtype=torch.float64, device=self.device)
            unit = halves.repeat_interleave(self.geometry.intermediate)[:, None]
        else:
            unit = wiring.units[name]
        rows = rows[among] if name in EXPERT_WEIGHTS else rows
        return whole_slack(name, self.size(name, among), unit, self.geometry.top_k, rows)

    def _oracle(self, batch: ExpertBatch, experts: ExpertWeights) -> SwiGLU:
        geometry, device = self.geometry, self.device
        return SwiGLU(
            lambda tokens: batch.x(tokens, 0 * tokens),
            torch.from_numpy(batch.routes.ids),
            batch.weights,
            lambda some: experts(some.numpy(), device),
            lambda tokens: batch.grad(tokens, 0 * tokens),
            (geometry.experts, geometry.hidden, geometry.intermediate),
            device,
            CHUNK[device.type],
        )


def _total(parts: list[Tensor]) -> Tensor:
    for part in parts[1:]:
        parts[0] += part
    return parts[0]
