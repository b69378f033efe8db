"""The whole world's input to one forward and backward pass through real experts."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.case import InputSpec
from epgate.gates.core.chunks import CHUNK, CPU, Ints, moved
from epgate.gates.experts.form import formula, halves
from epgate.gates.inputs import rows
from epgate.gates.inputs.batch import Batch, from_a_file
from epgate.gates.inputs.routing import Routes
from epgate.gates.inputs.rows import Rows
from epgate.gates.quantised.encoding import Calibrated, Encoding, Spread
from epgate.subjects.protocols import Geometry

# Expert ids [n] and a device -> new BF16 tensors [n,2I,H], gate half first, and [n,H,I]. For biases, [n,2I] and [n,H].
# With no gate, 2I is I.
ExpertWeights = Callable[[Ints, torch.device], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Wiring:
    """What makes a batch of whole numbers exact."""

    weights: ExpertWeights  # without those that cancel inside each GEMM
    # By result: what every term is a whole multiple of. "w_gate_up" is "gate" and "up".
    units: Mapping[str, float]
    inexact: frozenset[str] = frozenset()  # the results whose terms are no whole numbers in every sound program


@dataclass(frozen=True, kw_only=True)
class ExpertBatch(Batch):
    experts: ExpertWeights
    biases: ExpertWeights | None = None  # None: zeros, if the form has biases
    gated: bool = True
    wiring: Wiring | None = None
    encoding: Encoding = field(default_factory=Spread)  # how `experts` are stored, in a quantised format
    drift: float = 0.0  # a further share of its terms' magnitudes that a sound output may be off by
    # Tokens and experts that were given NaN or infinity, and whose results are not compared.
    spoilt_tokens: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    spoilt_experts: Ints = field(default_factory=lambda: np.zeros(0, np.int64))

    def with_constant_gradient(self, width: int) -> Self:
        """Twins then differ, so the weights that would have cancelled are left out."""
        batch = super().with_constant_gradient(width)
        if self.wiring is None:
            return batch
        # Without its twin a term may be half the unit.
        units = {name: unit / 2 for name, unit in self.wiring.units.items()}
        return replace(batch, experts=self.wiring.weights, wiring=replace(self.wiring, units=units))

    def variants(self) -> Iterator[Self]:
        batch = self
        for batch in super().variants():
            yield batch
        for projection in ("down", "up"):
            # With a bias or a shifted up value, the terms' magnitudes change too.
            negated = partial(_negated, projection=projection, halves=1 + self.gated)
            wiring = batch.wiring and replace(batch.wiring, weights=negated(batch.wiring.weights))
            batch = replace(batch, experts=negated(batch.experts), wiring=wiring)
            yield batch
        if batch.biases:
            yield replace(batch, biases=_negated(batch.biases, "down", 1))


def _negated(inner: ExpertWeights, projection: str, halves: int) -> ExpertWeights:
    """One projection of every other expert. Whole numbers stay whole, so an exact batch stays exact."""

    def source(experts: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
        gate_up, down = inner(experts, device)
        signs = torch.from_numpy(1 - 2 * ((experts + len(projection) // 4) % 2)).to(device)
        values = down if projection == "down" else gate_up.chunk(halves, dim=1)[-1]
        values.mul_(signs.view(-1, *[1] * (values.dim() - 1)))
        return gate_up, down

    return source


def one_slot(batch: ExpertBatch, every: int, first: int = 0) -> ExpertBatch:
    """In one token of `every` a single slot has a weight, so that no other slot's slack hides its error."""
    tokens, slots = batch.weights.shape
    number = torch.arange(tokens)[:, None] - first
    return replace(
        batch, weights=batch.weights * ((torch.arange(slots) == number // every % slots) | (number % every > 0))
    )


def tabled(first: Tensor, second: Tensor) -> ExpertWeights:
    """Biases from tables [E,2I] and [E,H]."""
    tables = rows.anywhere(first.bfloat16()), rows.anywhere(second.bfloat16())

    def source(experts: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
        gate_up, down = (table(device).index_select(0, moved(experts, device)) for table in tables)
        return gate_up, down

    return source


def matrices(source: Rows, experts: Ints, height: int, width: int, device: torch.device) -> Tensor:
    """[n,height,width], in which a row is a function of its expert and its number."""
    out = torch.empty(len(experts) * height, width, dtype=torch.bfloat16, device=device)
    rows.fill(out, source, np.repeat(experts, height), np.tile(np.arange(height), len(experts)))
    return out.view(len(experts), height, width)


def remembered(inner: ExpertWeights, geometry: Geometry) -> ExpertWeights:
    """The weights of a small model are made once."""
    if 3 * geometry.experts * geometry.hidden * geometry.intermediate > CHUNK["cpu"]:
        return inner

    @cache
    def stacks() -> list[Callable[[torch.device], Tensor]]:
        return [rows.anywhere(stack) for stack in inner(np.arange(geometry.experts), CPU)]

    def source(experts: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
        gate_up, down = (stack(device).index_select(0, moved(experts, device)) for stack in stacks())
        return gate_up, down

    return source


def _normal_weights(geometry: Geometry, seed: int) -> ExpertWeights:
    """Gate and up values are of about the size at which the activation bends."""
    hidden, inner, bend = geometry.hidden, geometry.intermediate, formula(geometry).gate.bend
    first = rows.normal(4 * seed + 2, hidden, bend * hidden**-0.5)
    second = rows.normal(4 * seed + 3, inner, inner**-0.5 / bend)
    return lambda experts, device: (
        matrices(first, experts, halves(geometry) * inner, hidden, device),
        matrices(second, experts, hidden, inner, device),
    )


def _normal_biases(geometry: Geometry, seed: int) -> ExpertWeights:
    rng, widths = np.random.default_rng([seed, 25]), (halves(geometry) * geometry.intermediate, geometry.hidden)
    first, second = (torch.from_numpy(rng.standard_normal((geometry.experts, n), np.float32)) for n in widths)
    return tabled(first * (formula(geometry).gate.bend / 2), second)


def ordinary_batch(spec: InputSpec, routes: Routes) -> ExpertBatch:
    """Dense normal values, scaled as in a freshly initialised model."""
    weights = np.random.default_rng([spec.seed, 11]).uniform(0.05, 1.0, routes.ids.shape).astype(np.float32)
    return ExpertBatch(
        routes=routes,
        weights=torch.from_numpy(weights),
        x=rows.normal(4 * spec.seed, spec.geometry.hidden),
        grad=rows.normal(4 * spec.seed + 1, spec.geometry.hidden),
        experts=remembered(_normal_weights(spec.geometry, spec.seed), spec.geometry),
        biases=_normal_biases(spec.geometry, spec.seed) if spec.geometry.bias else None,
        gated=spec.geometry.activation.gated,
        encoding=Calibrated(spec.seed),
        literal=from_a_file(spec),
    )


_LARGE = 2.0**9


def sensitive_batch(spec: InputSpec, routes: Routes) -> ExpertBatch:
    """A batch on which any change in the order of a sum changes many BF16 results.

    On ordinary values another FP32 order moves one result in tens of thousands. Here each sum holds two large terms
    that cancel, and what is added between them is rounded coarsely. A third of the tokens stay ordinary, and even
    tokens all go to the same K experts.
    """
    geometry, rng = spec.geometry, np.random.default_rng([spec.seed, 16])
    (tokens, slots), experts, inner = routes.ids.shape, geometry.experts, geometry.intermediate
    keys = rng.random((tokens, experts))
    keys[::2] = keys[:1]
    # The first and last expert are twins, which these tokens weigh with large opposite weights.
    twinned = (np.arange(tokens) % 3 == 1) & (slots > 2)
    keys[twinned, 0] = keys[twinned, -1] = keys[::2, 0] = keys[::2, -1] = -1
    ids = rng.permuted(np.argsort(keys, axis=1, kind="stable")[:, :slots], axis=1)
    batch, normal = ordinary_batch(spec, replace(routes, ids=ids)), _normal_weights(geometry, spec.seed)
    large = (_LARGE * batch.weights[:, :1]).expand_as(batch.weights)
    for expert, sign in ((0, 1), (experts - 1, -1)):
        chosen = torch.from_numpy(twinned[:, None] & (ids == expert))
        batch.weights[chosen] = sign * large[chosen]

    def x(tokens: Tensor, slots: Tensor) -> Tensor:
        values, chosen = batch.x(tokens, slots), tokens % 3 == 2
        if geometry.hidden > 3:
            values[:, 0] *= torch.where(chosen, _LARGE, 1.0)
            values[:, -2] = values[:, -2].where(~chosen, -values[:, 0])
        return values

    def weights(some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
        gate_up, down = normal(some % (experts - 1) if slots > 2 else some, device)
        if geometry.hidden > 3:
            gate_up[:, :, -2] = gate_up[:, :, 0]
        if inner > 3 and not batch.gated:
            gate_up[:, -2], down[:, ::2, -2] = gate_up[:, 0], -down[:, ::2, 0].mul_(_LARGE)
        elif inner > 3:
            # A twin channel with three times the up value: the two cancel, and their rounding errors do not.
            for values in (gate_up[:, inner], down[:, ::2, 0].mul_(_LARGE)):
                values.view(torch.int16).bitwise_and_(-4)  # so that BF16 holds three times each
            gate_up[:, inner - 2], gate_up[:, -2] = gate_up[:, 0], 3 * gate_up[:, inner]
            down[:, ::2, -2] = -down[:, ::2, 0]
            down[:, ::2, 0] *= 3
        return gate_up, down

    if unpaired := batch.biases:

        def biases(some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
            gate_up, down = unpaired(some % (experts - 1) if slots > 2 else some, device)
            if inner > 3:
                gate_up[:, inner - 2] = gate_up[:, 0]
            if inner > 3 and batch.gated:
                gate_up[:, inner] = gate_up[:, -2] = 0.0
            return gate_up, down

        batch = replace(batch, biases=biases)
    return replace(batch, x=x, experts=remembered(weights, geometry), literal=True)
