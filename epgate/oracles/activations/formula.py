"""What an activation is to the oracle: a curve of the gate, times a curve of the up value."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from epgate.oracles.interval import Interval

Function = Callable[[Interval], Interval]


@dataclass(frozen=True)
class Monomial:
    """From `least` to `most`, every sound program gives `factor * t**power + shift`, with no error of its own.

    An up curve is odd but for its shift, so it does the same for negative t. A power of 0 is a plateau; such a curve
    is also exactly 0 at 0.
    """

    power: int = 1
    factor: float = 1.0
    shift: float = 0.0
    least: float = 0.0
    most: float = math.inf


@dataclass(frozen=True)
class Curve:
    value: Function
    slope: Function
    exact: Monomial
    kinks: tuple[float, ...] = ()  # where the slope jumps
    bend: float = 1.0  # how far from zero it must be tried to show its shape


@dataclass(frozen=True)
class Lookalike:
    """Another curve of the gate, which lies within the bound of the right one."""

    name: str
    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]
    apart: tuple[float, float]  # between these gates, both differ from the right ones by many BF16 roundings


@dataclass(frozen=True)
class Formula:
    gate: Curve
    up: Curve | None  # None: the first weight is [E,I,H], and the gate's curve is the activation
    lookalike: Lookalike | None = None


def one(like: Interval) -> Interval:
    return Interval(like.value.new_ones(()).expand_as(like.value), None if like.error is None else 0 * like.error)


IDENTITY = Curve(lambda up: up, one, Monomial())


def clipped(limit: float, shift: float = 0.0) -> Curve:
    """clip(u, -limit, limit) + shift."""
    return Curve(
        (lambda up: up.clipped(limit) + shift) if shift else (lambda up: up.clipped(limit)),
        lambda up: one(up).where_below(Interval(torch.abs(up.value), up.error), limit),
        Monomial(shift=shift, most=limit),
        (-limit, limit),
        limit,
    )
