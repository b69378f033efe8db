"""How far from the FP64 value a sound layer on quantised weights may be, element by element.

It has the freedoms of a BF16 layer, and these. A weight may be rounded twice to BF16: its scale, and the product with
its code. Where the format allows, each GEMM's input may be quantised to E4M3 under any scale recipe, before or after
the routing weight, to either neighbouring code; and FP8 products may be summed as Hopper sums them.

A step that can lose nothing adds no error. So sums of one term, of numbers that every type holds, must be exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from epgate.oracles.activations.formula import IDENTITY, Curve, Formula
from epgate.oracles.bounds import FP32, growth
from epgate.oracles.formats.layout import tiled, untiled
from epgate.oracles.interval import Interval

E4M3_STEP = 2.0**-3  # between neighbouring codes, as a share of either; it also covers a scale that saturates
LEAST_AMAX = 2.0**-9  # recipes put a floor under a group's largest magnitude, and vLLM's by token is the highest
# A scale is at most amax / 128. As shares of amax, E4M3's smallest normal number and its smallest step are then:
_LEAST_NORMAL, _LEAST_STEP = 2.0**-13, 2.0**-16
_ANCHOR = 448 / 512  # the significand, as frexp gives it, of an amax that gives every recipe a power of two

# One FP8 instruction of Hopper adds 32 products to its accumulator. It cuts each of the 33, and their sum, to 13 bits
# after the point of the largest. An operand that is subnormal counts as the smallest normal one.
INSTRUCTION = 32
_CUT = 2.0**-13

# Relative errors so small that a number which the type holds is rounded back to itself.
_BACK_IN_BF16, _BACK_IN_E4M3 = 2.0**-10, 2.0**-14


@dataclass(frozen=True)
class Freedom:
    """What a format and a subject's declaration allow."""

    activation_group: int | None  # None: activations stay in BF16 or better, and GEMMs sum in FP32
    promotion_interval: int | None  # None: FP8 sums never move to FP32
    exact_weights: bool = True  # the subject has the very routing weights that the oracle has


def expert_output(
    x: Tensor,
    share: Tensor,
    weights: tuple[Tensor, Tensor],
    biases: Sequence[Tensor],
    formula: Formula,
    on_input: bool,
    freedom: Freedom,
) -> Interval:
    """[B,n,H], weighted, for rows [B,n,H] with routing weights [B,n,1]. Each block B has its own expert."""
    first_bias, down_bias = (_known(bias) for bias in biases) if biases else (None, None)
    rows = _operand(_known(x), share if on_input else None, freedom)
    act = _activation(formula, _projection(rows, weights[0], first_bias, freedom))
    if down_bias and not on_input:
        down_bias = _weighted(down_bias, share, freedom)
    return _projection(_operand(act, None if on_input else share, freedom), weights[1], down_bias, freedom)


def _known(values: Tensor) -> Interval:
    return Interval(values, torch.zeros_like(values))


def _has_bits(values: Tensor, bits: int) -> Tensor:
    return torch.frac(torch.frexp(values).mantissa * 2**bits) == 0


def _narrowed(values: Interval, times: int = 1) -> Interval:
    """After so many roundings to BF16, or none."""
    held = (values.value.bfloat16() == values.value) & (values.slack <= _BACK_IN_BF16 * values.value.abs())
    return Interval(values.value, values.slack.where(held, values.rounded(times).slack))


def _shifts(share: Tensor, freedom: Freedom) -> Tensor:
    """Whether a routing weight only moves exponents, so that it does not matter where it is applied."""
    return _has_bits(share, 1) & freedom.exact_weights


def _weighted(values: Interval, share: Tensor, freedom: Freedom) -> Interval:
    """The weight may be narrowed, and so may its product, here or after the GEMM."""
    exact = Interval(values.value * share, values.slack * share.abs())
    return Interval(exact.value, exact.slack.where(_shifts(share, freedom), exact.rounded(2).slack))


def _operand(values: Interval, share: Tensor | None, freedom: Freedom) -> Interval:
    """A GEMM's input, times its routing weight if it has one."""
    weighted = values if share is None else _weighted(values, share, freedom)
    if freedom.activation_group is None:
        return weighted
    floor = LEAST_AMAX if share is None else LEAST_AMAX * share.abs().clamp(min=1.0)[..., None, None]
    return _quantised(weighted, freedom.activation_group, floor)


def _quantised(values: Interval, group: int, floor: Tensor | float) -> Interval:
    """After a round trip through E4M3, or none."""
    size, error = (tiled(part, (1, group)) for part in (values.value.abs(), values.slack))
    amax, largest = size.amax(dim=-1, keepdim=True), size + error
    least_step = largest.amax(dim=-1, keepdim=True).clamp(min=floor) * _LEAST_STEP
    lost = torch.maximum(largest * E4M3_STEP, torch.minimum(largest, least_step))
    lossy = error + lost + growth(bf16=1) * (largest + lost)  # it may go back to BF16

    # Four bits survive a scale that is a power of two. So do they amax / 448, if that is one or if they are amax's.
    doubt = (error / size).nan_to_num(0.0).amax(dim=-1, keepdim=True)
    top = torch.frexp(amax).mantissa
    in_step = (top == _ANCHOR) | ((torch.frexp(size).mantissa == top) & (top < _ANCHOR))
    kept = in_step & _has_bits(size, 4) & (size >= amax * _LEAST_NORMAL) & (amax >= floor) & (doubt <= _BACK_IN_E4M3)
    return Interval(values.value, untiled(torch.where(kept, size * (doubt + 4 * FP32), lossy), values.value.shape))


def _projection(rows: Interval, weight: Tensor, bias: Interval | None, freedom: Freedom) -> Interval:
    largest, size = rows.largest, weight.abs()
    reach = largest @ size.mT
    error = rows.slack @ size.mT + growth(bf16=2) * (largest @ size.masked_fill(weight.bfloat16() == weight, 0.0).mT)
    terms = torch.minimum(largest.count_nonzero(dim=2)[:, :, None], size.count_nonzero(dim=2)[:, None]).double()
    # Each term meets up to three scales, and each addition may truncate, which costs two roundings.
    sums = (1 + FP32) ** (2 * terms + 8) - 1
    lost = reach * (sums + growth(bf16=1) * (terms > 1))
    if freedom.activation_group:
        chain = min(freedom.promotion_interval or size.shape[2], size.shape[2])
        cuts = (3 * terms).clamp(max=chain + 2 * -(-chain // INSTRUCTION)) * (terms > 1)
        lost += cuts * _CUT * (_as_normal(largest, (2,)) @ _as_normal(size, (1, 2)).mT)
    product = _narrowed(Interval(rows.value @ weight.mT, error + lost * (1 + growth(bf16=2))), 2)
    if bias is None:
        return product
    return _narrowed(Interval(product.value + bias.value, product.slack + bias.slack + sums * bias.largest))


def _as_normal(sizes: Tensor, sharing: tuple[int, ...]) -> Tensor:
    """With each that may be subnormal in E4M3 raised to the most that it can count as."""
    least = sizes.amax(dim=sharing, keepdim=True).clamp(min=LEAST_AMAX) * _LEAST_NORMAL
    return (8 * sizes).clamp_(max=least).clamp_(min=sizes)


def _activation(formula: Formula, first: Interval) -> Interval:
    if formula.up is None:
        return _curve(formula.gate, first)
    gate, up = (Interval(*half) for half in zip(first.value.chunk(2, dim=2), first.slack.chunk(2, dim=2), strict=True))
    gate, up = _curve(formula.gate, gate), _curve(formula.up, up)
    return _narrowed(Interval(gate.value * up.value, gate.slack * up.largest + gate.value.abs() * up.slack))


def _curve(curve: Curve, argument: Interval) -> Interval:
    found, exact = curve.value(argument), curve.exact
    if curve is IDENTITY or not (exact.least and exact.power == 1):
        return found
    # The argument may be a rounding short of the mark, and the curve is the identity well before it.
    saturated = argument.value - argument.slack >= exact.least * (1 - _BACK_IN_BF16)
    return Interval(found.value, _narrowed(argument).slack.where(saturated, found.slack))
