"""What sound experts may give on real tensors, worked out one expert at a time."""

from collections.abc import Callable, Collection, Iterator
from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.check import Bounded
from epgate.gates.core.chunks import Ints, chunks, moved, rows_a_chunk
from epgate.gates.experts.batch import ExpertBatch
from epgate.gates.experts.form import formula, shapes
from epgate.gates.inputs.rows import Rows, rows_at
from epgate.gates.quantised.stacks import decoded
from epgate.oracles.formats import QUANTISED_FORMATS
from epgate.oracles.interval import Interval
from epgate.oracles.real_experts import Expert, Routed
from epgate.oracles.scatter import Addends, Total
from epgate.subjects.protocols import Geometry

_CHUNKS_OF_TOKENS = {"cpu": 4, "cuda": 1}  # every expert is read once for each, so they are large
_FEWEST_ROWS = 256


def token_chunks(tokens: Ints, width: int, device: torch.device) -> list[Ints]:
    return [tokens[part] for part in chunks(len(tokens), _CHUNKS_OF_TOKENS[device.type] * rows_a_chunk(width, device))]


def finite_tokens(x: Rows, count: int, width: int, device: torch.device) -> np.ndarray:
    parts = [rows_at(x, part, device).isfinite().all(dim=1) for part in token_chunks(np.arange(count), width, device)]
    return torch.cat(parts).cpu().numpy() if parts else np.zeros(0, bool)


def bounded(total: Total) -> Bounded:
    return Bounded(total.value, total.slack)


class RealReference:
    """For the batch's x, gradient and expert weights, with these `ids` and routing weights, both [G,K] on the CPU."""

    def __init__(
        self,
        batch: ExpertBatch,
        geometry: Geometry,
        ids: Ints,
        shares: Interval,
        device: torch.device,
        tick: Callable[[], None],
    ) -> None:
        self._batch, self._geometry, self._ids, self._shares = batch, geometry, ids, shares
        self._device, self._tick = device, tick

    def expert(self, number: int) -> Expert:
        batch, one = self._batch, np.array([number])
        format = QUANTISED_FORMATS.get(self._geometry.format)
        weights = decoded(batch, self._geometry, one, self._device) if format else batch.experts(one, self._device)
        biases = batch.biases(one, self._device) if batch.biases else ()
        self._tick()  # the oracle's time is not the subject's
        return Expert(
            [weight[0] for weight in weights],
            [bias[0] for bias in biases],
            formula(self._geometry),
            self._geometry.weight_on_input,
            format,
        )

    def add_slots(self, tokens: Ints, sums: dict[str, Addends], of_weights: bool) -> Total | None:
        """Add these tokens' slots to each of the `sums`. With `of_weights`, give the routing weights' gradient too."""
        ids = self._ids[tokens]
        by_slot = Addends(ids.size, 1, self._device)
        for number in np.unique(ids[ids >= 0]).tolist():
            places, slots = np.nonzero(ids == number)
            for part, routed in self._routed(number, tokens[places], slots):
                for name, addends in sums.items():
                    addends.add(moved(places[part], self._device), routed.by_row(name))
                if of_weights:
                    by_slot.add(moved((places * ids.shape[1] + slots)[part], self._device), routed.by_row("weights"))
        return Total(*(part.view(ids.shape) for part in by_slot.total().parts)) if of_weights else None

    def gradients(self, number: int, names: Collection[str]) -> dict[str, Bounded]:
        """Of one expert's weights and biases."""
        tokens, slots = np.nonzero(self._ids == number)
        if not len(tokens):
            sizes = shapes(self._geometry)
            return {name: Bounded(torch.zeros(sizes[name], dtype=torch.float64, device=self._device)) for name in names}
        parts = (
            {name: routed.by_expert(name, len(tokens)) for name in names}
            for _, routed in self._routed(number, tokens, slots)
        )
        totals = reduce(lambda one, other: {name: add(one[name], other[name]) for name in names}, parts)
        return {name: bounded(total) for name, total in totals.items()}

    def _routed(self, number: int, tokens: Ints, slots: Ints) -> Iterator[tuple[slice, Routed]]:
        expert, batch, device = self.expert(number), self._batch, self._device
        step = max(_FEWEST_ROWS, rows_a_chunk(max(expert.gate_up.shape), device))
        for part in chunks(len(tokens), step):

            def of(values: Tensor, part: slice = part) -> Tensor:
                return moved(values[tokens[part], slots[part]], device)[:, None]

            x, grad = (rows_at(source, tokens[part], device) for source in (batch.x, batch.grad))
            yield part, Routed(expert, x, Interval(of(self._shares.value), of(self._shares.slack)), grad)
            self._tick()
