"""The input to one forward and backward pass through a whole block."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from epgate.gates.block.gating import Columns, Gating, close_biases, ordinary_gating, shared_gating
from epgate.gates.core.case import InputSpec
from epgate.gates.core.check import NotMeasured
from epgate.gates.core.chunks import Ints, moved
from epgate.gates.experts.batch import ExpertBatch, ordinary_batch, remembered
from epgate.gates.experts.form import exact_point, shapes
from epgate.gates.experts.sparse import sparse_batch
from epgate.gates.inputs import rows
from epgate.gates.inputs.batch import Batch
from epgate.gates.inputs.routing import Routes, dealt
from epgate.gates.quantised.every_code import every_code_batch
from epgate.gates.quantised.stacks import quantises_activations
from epgate.subjects.protocols import Geometry

_GRADIENT_COLUMNS = 3  # for two tokens in three: a short sum keeps the bound on a weight's gradient tight


@dataclass(frozen=True)
class Branch:
    """The routed experts, or the shared one."""

    geometry: Geometry
    experts: ExpertBatch  # only its expert weights and biases count
    gating: Gating | None  # None: every token goes to the one expert, with a weight of 1
    exact: bool = False  # every sound program gives the same expert outputs


@dataclass(frozen=True, kw_only=True)
class BlockBatch(Batch):
    """The routing follows from `x`. Of the routes only their number counts."""

    routed: Branch
    shared: Branch | None

    def variants(self) -> Iterator[Self]:
        later = np.roll(np.arange(len(self.weights)), 1)
        batch, gating = replace(self, x=rows.renumbered(self.x, later)), self.routed.gating
        yield batch
        batch = replace(batch, routed=replace(batch.routed, gating=gating and gating.reversed()))
        yield batch
        batch = replace(batch, x=rows.renumbered(batch.x, later), grad=rows.renumbered(batch.grad, later))
        yield batch
        yield replace(
            batch, routed=scaled_branch(batch.routed, -1.0), shared=batch.shared and scaled_branch(batch.shared, 2.0)
        )


Weights = Callable[[InputSpec, Routes], ExpertBatch]
Gate = Callable[[Geometry, Columns, Routes], Gating]


def block_batch(
    spec: InputSpec, routes: Routes, weights: Weights = sparse_batch, gate: Gate = ordinary_gating
) -> BlockBatch:
    """By default with sparse experts, whose short sums keep the bounds tight, on both sides of any clamp."""
    return _batch(spec, routes, Columns(spec, len(routes.ids)), weights, gate)


def uniform_batch(spec: InputSpec, routes: Routes, weights: Weights) -> BlockBatch:
    """For experts whose x is all ones. With one marker column, that is a token like any other."""
    one = block_batch(spec, replace(routes, ids=routes.ids[:1]), weights)
    return replace(one, routes=routes, weights=torch.zeros(len(routes.ids), 0), x=one.routed.experts.x)


def dense_batch(spec: InputSpec, routes: Routes) -> BlockBatch:
    return block_batch(spec, routes, ordinary_batch)


def revealing_batch(spec: InputSpec, routes: Routes, close: bool = False) -> BlockBatch:
    """The output shows the routing weights."""
    columns = Columns(spec, len(routes.ids))
    batch = _batch(spec, routes, columns, sparse_batch, close_biases if close else ordinary_gating)
    shared = batch.shared and scaled_branch(batch.shared, 0.0)
    return replace(batch, routed=revealing_branch(batch.routed, columns), shared=shared)


def revealing_branch(branch: Branch, columns: Columns) -> Branch:
    """Expert e writes one constant to each column c with c = e mod min(E, H)."""
    geometry, values, exact = branch.geometry, (1.0, 1.0), False
    if not quantises_activations(geometry):  # if it does, perhaps after the routing weight, and no value is exact
        with suppress(NotMeasured):
            point = exact_point(geometry)
            values, exact = (point.gate, point.up), not geometry.weight_on_input
    column, period = np.arange(geometry.hidden), min(geometry.experts, geometry.hidden)

    def experts(some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
        first, down = (
            torch.zeros(len(some), *shapes(geometry)[name], dtype=torch.bfloat16, device=device)
            for name in ("w_gate_up", "w_down")
        )
        for half, value in zip(first.split(geometry.intermediate, dim=1), values, strict=False):
            half.index_fill_(2, moved(columns.markers, device), value)
        own = moved(column % period == some[:, None] % period, device).bfloat16()
        down[:, moved(column, device), moved(column % geometry.intermediate, device)] = own
        return first, down

    plain = replace(branch.experts, experts=remembered(experts, geometry), biases=None)
    return replace(branch, experts=plain, exact=exact)


def coded_batch(spec: InputSpec, routes: Routes, subnormal: bool = False) -> BlockBatch:
    """Each token holds its marker alone, so each slot adds one product of an activation, a code and its scale."""
    columns = Columns(spec, len(routes.ids))

    def weights(spec: InputSpec, routes: Routes) -> ExpertBatch:
        if spec.geometry.format == "bf16":
            return sparse_batch(spec, routes)
        return every_code_batch(spec, routes, alike=True, subnormal=subnormal)

    return replace(_batch(spec, routes, columns, weights, ordinary_gating), x=columns.marks)


def scaled_batch(factor: float, spec: InputSpec, routes: Routes) -> BlockBatch:
    batch = block_batch(spec, routes)
    return replace(
        batch, routed=scaled_branch(batch.routed, factor), shared=batch.shared and scaled_branch(batch.shared, factor)
    )


def poisoned_batch(spec: InputSpec, routes: Routes) -> BlockBatch:
    batch = block_batch(spec, routes)
    return replace(batch, x=rows.poisoned(batch.x, 5))


def _batch(spec: InputSpec, routes: Routes, columns: Columns, weights: Weights, gate: Gate) -> BlockBatch:
    geometry, tokens, shared = spec.geometry, len(routes.ids), None
    routed = Branch(geometry, weights(spec, routes), gate(geometry, columns, routes))
    if width := geometry.shared_intermediate:
        one = spec.reseeded(7).resized(experts=1, top_k=1, intermediate=width, bias=False, weight_on_input=False)
        one = replace(one, case=replace(one.case, geometry=replace(one.geometry, format="bf16")))
        everyone = dealt(np.zeros((tokens, 1), np.int64), 1)
        shared = Branch(one.geometry, weights(one, everyone), shared_gating(columns) if geometry.shared_gate else None)
    dense, period = rows.normal(spec.seed + 6, geometry.hidden), max(1, geometry.hidden // _GRADIENT_COLUMNS)

    def grad(numbers: Tensor, slots: Tensor) -> Tensor:
        places = torch.arange(geometry.hidden, device=numbers.device) + rows.mixed(spec.seed, numbers)[:, None]
        return dense(numbers, slots).masked_fill_((places % period > 0) & (numbers % 3 < 2)[:, None], 0.0)

    return BlockBatch(
        routes=routes, weights=torch.zeros(tokens, 0), x=columns.x, grad=grad, routed=routed, shared=shared
    )


def scaled_branch(branch: Branch, factor: float) -> Branch:
    """With its down projection times a power of two, or zero."""

    def experts(some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
        first, down = branch.experts.experts(some, device)
        return first, down * factor

    return replace(branch, experts=replace(branch.experts, experts=experts))
