"""What a sound subject may give for a batch: the oracle's value, and the slack that suits the batch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.check import Bounded, Checker
from epgate.gates.core.chunks import CHUNK, CPU, WEIGHT_CHUNK, Ints
from epgate.gates.experts.batch import ExpertBatch, ExpertWeights, Wiring
from epgate.gates.experts.form import formula, halves
from epgate.gates.quantised.stacks import decoded
from epgate.oracles.bounds import growth
from epgate.oracles.experts import BY_EXPERT, ExpertPass, through_slopes, whole_slack
from epgate.oracles.quantised import Freedom
from epgate.subjects.protocols import Geometry, ceil_div

_SAMPLED_CHANNELS = 16


class Reference:
    """For microbatches on the same weights. Their weight gradients add up; all else is asked of one batch."""

    def __init__(
        self, batches: Sequence[ExpertBatch], geometry: Geometry, device: torch.device, freedom: Freedom | None = None
    ) -> None:
        """`freedom` is for quantised weights, which the oracle reads from the bytes that the subject is given."""
        if freedom:
            batches = [replace(batch, experts=partial(decoded, batch, geometry)) for batch in batches]
        self.batches, self.geometry, self.device, self._freedom = batches, geometry, device, freedom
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
        """Work one of these tokens out on the CPU too, with a sample of the channels: all would take seconds."""
        batch, inner = self.batches[0], self.geometry.intermediate
        routed = tokens[(batch.routes.ids[tokens] >= 0).any(axis=1)]
        if self.device.type == "cpu" or not len(routed):
            return
        one, stride = batch.take(routed[-1:], np.ones(1, np.int64)), ceil_div(inner, _SAMPLED_CHANNELS)

        def thinned(first: Tensor) -> Tensor:
            return torch.unflatten(first, 1, (-1, inner))[:, :, ::stride].flatten(1, 2)

        @cache
        def sampled(expert: int) -> tuple[Tensor, Tensor]:
            gate_up, down = batch.experts(np.array([expert]), self.device)
            return thinned(gate_up).cpu(), down[:, :, ::stride].cpu()

        def experts(some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
            gate_up, down = (torch.cat(parts).to(device) for parts in zip(*map(sampled, some.tolist()), strict=True))
            return gate_up, down

        if whole := batch.biases:

            def biases(some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
                gate_up, down = whole(some, device)
                return thinned(gate_up), down

            one = replace(one, biases=biases)
        narrow = replace(self.geometry, intermediate=ceil_div(inner, stride))
        here, there = (Reference([replace(one, experts=experts)], narrow, device) for device in (self.device, CPU))
        for name in names:
            check.confirm(here._oracles[0].exact(name), there._oracles[0].exact(name))

    @cached_property
    def _wired(self) -> list[ExpertPass]:
        return [self._oracle(batch, batch.wiring.weights) for batch in self.batches if batch.wiring]

    def _slack(self, name: str, among: Tensor) -> Tensor:
        slack, batch = self._rounding_slack(name, among), self.batches[0]
        if not batch.drift:
            return slack
        return slack + batch.drift * (slack + (self._wired or self._oracles)[0].size(name, among))

    def _rounding_slack(self, name: str, among: Tensor) -> Tensor:
        wiring, rows = self.batches[0].wiring, _total([oracle.rows.clone() for oracle in self._oracles])
        if wiring is None:
            return _total([oracle.slack(name, among, rows) for oracle in self._oracles])
        geometry, curves = self.geometry, formula(self.geometry)
        rows = rows[among] if name in BY_EXPERT else rows
        # A bias is added to each projection; a weight is narrowed and multiplied into gate and up; 1 is added to up.
        more = 2 * geometry.bias + 4 * geometry.weight_on_input + bool(curves.up and curves.up.exact.shift)
        if name not in wiring.inexact:
            unit = unit_of(wiring, name, geometry, self.device)
            return whole_slack(name, self.size(name, among), unit, geometry.top_k, rows, more)
        # Each curve's constant is narrowed, multiplied in and divided out.
        slack = whole_slack(name, self.size(name, among), 0.0, geometry.top_k, rows, more + 8)
        return slack + self._cancelling(name, among) * growth(fp32=4 * geometry.intermediate)

    def _cancelling(self, name: str, among: Tensor) -> Tensor:
        """The magnitudes of terms that twins cancel. Where those are no whole numbers, an FP32 sum of them rounds."""

        def weights(batch: ExpertBatch, some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
            gate_up, down = batch.experts(some, device)
            backward = batch.wiring if name in through_slopes(self.geometry.weight_on_input) else None
            return gate_up, backward.weights(some, device)[1] if backward else down

        return _total([self._oracle(batch, partial(weights, batch)).size(name, among) for batch in self.batches])

    def _oracle(self, batch: ExpertBatch, experts: ExpertWeights) -> ExpertPass:
        geometry, device, biases = self.geometry, self.device, batch.biases
        return ExpertPass(
            lambda tokens: batch.x(tokens, 0 * tokens),
            torch.from_numpy(batch.routes.ids),
            batch.weights,
            lambda some: experts(some.numpy(), device),
            lambda tokens: batch.grad(tokens, 0 * tokens),
            (geometry.experts, geometry.hidden, geometry.intermediate),
            device,
            (CHUNK[device.type], WEIGHT_CHUNK[device.type]),
            formula=formula(geometry),
            biases=(lambda some: biases(some.numpy(), device)) if biases else None,
            on_input=geometry.weight_on_input,
            freedom=self._freedom,
        )


def unit_of(wiring: Wiring, name: str, geometry: Geometry, device: torch.device) -> Tensor | float:
    """What every term of a result is a whole multiple of. For the first projection it goes by row."""
    if not name.endswith("gate_up"):
        return wiring.units[name]
    names = (("gate", "up") if name == "w_gate_up" else ("b_gate", "b_up"))[: halves(geometry)]
    units = torch.tensor([wiring.units[half] for half in names], dtype=torch.float64, device=device)
    by_row = units.repeat_interleave(geometry.intermediate)
    return by_row[:, None] if name == "w_gate_up" else by_row


def _total(parts: list[Tensor]) -> Tensor:
    for part in parts[1:]:
        parts[0] += part
    return parts[0]
