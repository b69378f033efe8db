"""Tokens on which programs that sum slots part ways, with as few active slots as each difference needs."""

import base64
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from epgate.gates.core.chunks import Ints
from epgate.gates.inputs.witnesses import FAMILIES, witnesses
from epgate.subjects.protocols import Geometry

PERIOD = 61  # a wide row repeats this many columns: a prime, which no tile divides
FEW_SLOTS = 8  # every number of active slots up to this is tried, and then all K


def pack(**tensors: Tensor) -> str:
    """As text, to travel between the supervisor and a rank."""
    return base64.b64encode(zlib.compress(save({name: t.contiguous() for name, t in tensors.items()}), 1)).decode()


def unpack(text: str) -> dict[str, Tensor]:
    return load(zlib.decompress(base64.b64decode(text)))


def widened(values: Tensor, hidden: int) -> Tensor:
    return values[..., torch.arange(hidden) % values.shape[-1]]


@dataclass(frozen=True)
class Tokens:
    """A slot with weight 0 is idle: its terms are 0, and its id is -1 unless a subject cannot take that."""

    terms: Tensor  # BF16 [T,K,P], each slot's unweighted expert output; column c of a row is column c mod P here
    ids: Tensor  # int64 [T,K]
    weights: Tensor  # FP32 [T,K]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, at: Tensor) -> "Tokens":
        return Tokens(self.terms[at], self.ids[at], self.weights[at])

    @classmethod
    def joined(cls, parts: "list[Tokens]") -> "Tokens":
        return cls(*map(torch.cat, zip(*((part.terms, part.ids, part.weights) for part in parts), strict=True)))

    @property
    def active(self) -> Tensor:
        return self.weights != 0

    def padded(self, count: int) -> "Tokens":
        """With inactive tokens after these, up to `count`."""
        idle = self[torch.zeros(count - len(self), dtype=torch.int64)]
        return Tokens.joined([self, Tokens(0 * idle.terms, 0 * idle.ids - 1, 0 * idle.weights)])

    def isolated(self, token: int, column: int, hidden: int) -> "Tokens":
        """One token, with zeros in every column but this one."""
        one = self[torch.tensor([token])]
        return Tokens(widened(one.terms, hidden).masked_fill(torch.arange(hidden) != column, 0.0), one.ids, one.weights)


def _expert_orders(rng: np.random.Generator, count: int, experts: int, world: int) -> Iterator[Ints]:
    """Ids for which slot order, expert order and rank order disagree, on one rank and on several."""
    local = experts // world

    def scattered() -> Ints:
        return rng.permutation(experts)[:count]

    def neighbours(first: int) -> Ints:
        return min(max(first, 0), experts - count) + np.arange(count)

    yield scattered()
    yield scattered()
    yield np.sort(scattered())[::-1]
    yield neighbours(local * int(rng.integers(world)))[::-1]
    yield rng.permutation(neighbours(local * int(rng.integers(world))))
    yield rng.permutation(neighbours(local * max(world // 2, 1) - count // 2))


def probing_tokens(geometry: Geometry, world: int, inactive_slots: bool, seed: int) -> Tokens:
    """Every witness family under every order of experts, from one active slot upwards."""
    rng, k, period = np.random.default_rng([seed, 21]), geometry.top_k, min(geometry.hidden, PERIOD)
    parts = []
    for count in sorted({*range(1, min(k, FEW_SLOTS) + 1), k}):
        for family in FAMILIES:
            orders = list(_expert_orders(rng, count, geometry.experts, world))
            terms, weights = witnesses(family, len(orders), count, period, int(rng.integers(2**31)))
            # No GEMM returns -0 for certain, so a product of -0 comes from a negative weight.
            terms, weights[1] = terms + 0.0, -weights[1]
            for token, experts in enumerate(orders):
                slots = np.sort(rng.permutation(k)[:count])
                unused = rng.permutation(np.setdiff1d(np.arange(geometry.experts), experts))
                ids = np.full(k, -1)
                ids[slots] = experts
                if not inactive_slots:
                    ids[ids < 0] = unused[: k - count]
                one = Tokens(terms.new_zeros(1, k, period), torch.from_numpy(ids)[None], weights.new_zeros(1, k))
                one.terms[0, slots], one.weights[0, slots] = terms[token], weights[token]
                parts.append(one)
    return Tokens.joined(parts)
