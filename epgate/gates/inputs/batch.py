"""The whole world's input for one call. Each kind's batch adds what else its subject and its oracle need."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.case import InputSpec
from epgate.gates.core.chunks import Ints
from epgate.gates.inputs import rows
from epgate.gates.inputs.routing import Routes
from epgate.gates.inputs.rows import Rows


@dataclass(frozen=True, kw_only=True)
class Batch:
    sources: ClassVar[tuple[str, ...]] = ("x", "grad")  # the fields that are `Rows`
    summed: ClassVar[str] = "x"  # the source that the output is made from

    routes: Routes
    weights: Tensor  # FP32 [G,K]
    x: Rows
    grad: Rows  # of the output
    literal: bool = False  # the ids name experts; otherwise they name places, and follow the subject's placement

    def placed(self, homes: Ints) -> Self:
        """A built-in routing is about ranks, so its ids are renamed to suit the rank of each expert."""
        if self.literal or (homes[1:] >= homes[:-1]).all():
            return self
        ids = np.append(np.argsort(homes, kind="stable"), -1)[self.routes.ids]
        return replace(self, routes=replace(self.routes, ids=ids), literal=True)

    def take(self, tokens: Ints, counts: Ints) -> Self:
        """These tokens, dealt to the ranks anew."""
        sources = {name: rows.renumbered(getattr(self, name), tokens) for name in self.sources}
        return self._with(sources, routes=Routes(self.routes.ids[tokens], counts), weights=self.weights[tokens])

    def with_ids(self, ids: Ints) -> Self:
        return replace(self, routes=replace(self.routes, ids=ids))

    def filled(self, chosen: Tensor, value: float, width: int) -> Self:
        """With `value` throughout the tokens that are `chosen` [G]."""
        return self._with({self.summed: rows.either(chosen, rows.constant(value, width), getattr(self, self.summed))})

    def with_constant_gradient(self, width: int) -> Self:
        """As behind a sum."""
        return replace(self, grad=rows.constant(0.5, width))

    def variants(self) -> Iterator[Self]:
        """Batches of the same shape, each of which differs from the one before in one input.

        A cache that is keyed on any of the other inputs then goes stale.
        """
        batch = self.with_ids(np.roll(self.routes.ids, 1, axis=0))
        yield batch
        # Even and odd tokens may hold different sorts of values, so each takes those of one of its own sort.
        later = np.arange(len(self.weights))
        later[0::2], later[1::2] = np.roll(later[0::2], 1), np.roll(later[1::2], 1)
        batch = batch._with({name: rows.renumbered(getattr(self, name), later) for name in self.sources})
        yield batch
        yield replace(batch, weights=self.weights[later])

    def _with(self, sources: dict[str, Rows], **more: object) -> Self:
        return replace(self, **sources, **more)  # type: ignore[arg-type]


def from_a_file(spec: InputSpec) -> bool:
    return spec.case.draw.ids is not None or spec.case.draw.load is not None


def softmax_weights(spec: InputSpec, routes: Routes) -> Tensor:
    logits = np.random.default_rng([spec.seed, 3]).standard_normal(routes.ids.shape, dtype=np.float32)
    return torch.from_numpy(logits).softmax(dim=1)
