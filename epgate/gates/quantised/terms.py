"""Makes quantised experts return given BF16 terms exactly, so that their sum over slots can be read from outside.

No format holds 8 bits in a weight. So a token opens one channel for each bit, with an activation of that bit's worth,
and the down weight there is the term's sign and power of two, or zero. A ninth channel is the group's anchor.
"""

import torch
from torch import Tensor

from epgate.gates.core.chunks import Ints
from epgate.gates.experts.diagonal import zero_weights
from epgate.gates.experts.form import exact_point, formula, odd_part
from epgate.gates.quantised.lossless import passes_anchors
from epgate.gates.quantised.stacks import quantises_activations
from epgate.subjects.protocols import GROUPS, Geometry

BITS = 8
_SPAN = 10  # the binades under its largest weight that every format holds
MODERATE = 2.0**60  # a term within this of 1 leaves room to be divided by any exact activation


def _channels(geometry: Geometry) -> int:
    """Those that a token owns: a whole group, where a group's weights must be of one size."""
    return GROUPS.get(geometry.format, 2 * BITS)


def tokens_a_call(geometry: Geometry) -> int:
    """0 where the form has no exact activations that are powers of two, or a routing weight cannot scale a term."""
    curves = formula(geometry)
    exact = passes_anchors(curves) if quantises_activations(geometry) else curves.gate.exact.power == 1
    if not exact or geometry.weight_on_input or odd_part(exact_point(geometry).activation) > 1:
        return 0
    return min(geometry.hidden // 2, geometry.intermediate // _channels(geometry), geometry.max_tokens)


def storable(terms: Tensor) -> Tensor:
    """Terms [T,K,H] with the same significands, but none far below the largest of its row, and none extreme."""
    terms = terms.float().masked_fill((terms.abs() > MODERATE) | (terms.abs() < 1 / MODERATE), 0.0)
    mantissa, exponent = torch.frexp(terms)
    return torch.ldexp(mantissa, exponent.clamp(min=largest_exponent(terms) - _SPAN)).bfloat16()


def largest_exponent(terms: Tensor) -> Tensor:
    return torch.frexp(terms.float().abs().amax(dim=-1, keepdim=True)).exponent


def tokens(count: int, hidden: int) -> Tensor:
    """x: a 1 and an anchor, in two columns that the token owns."""
    return torch.nn.functional.pad(torch.eye(count).kron(torch.tensor([[1.0, 7.0]])), (0, hidden - 2 * count))


def returning(geometry: Geometry, terms: Tensor, ids: Ints, some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
    """For storable terms whose rows' largest are about 1."""
    (gate_up, down), point = zero_weights(geometry, len(some), device), exact_point(geometry)
    # The gate stays where its curve is exact: above the point if it saturates there, and otherwise below it.
    saturates, token = bool(formula(geometry).gate.exact.least), torch.arange(len(ids))[:, None]
    worth = 2.0 ** (torch.arange(BITS) - (0 if saturates else BITS - 1))
    channels = _channels(geometry) * token + torch.arange(BITS)
    up = point.gate if saturates else point.up  # gate and up may share a block's scale
    gate_up[:, channels, 2 * token] = (point.gate * worth).to(gate_up)
    gate_up[:, geometry.intermediate + channels, 2 * token] = up
    if quantises_activations(geometry):
        gate_up[:, channels[:, -1:] + 1, 2 * token] = point.gate * float(worth[-1])
        gate_up[:, geometry.intermediate + channels[:, -1:] + 1, 2 * token + 1] = up
    expert, owner, slot = torch.from_numpy(some[:, None, None] == ids).nonzero(as_tuple=True)
    mantissa, exponent = torch.frexp(terms[owner, slot].double())
    bits = (mantissa.abs() * 2**BITS).long()[:, None] >> torch.arange(BITS)[:, None] & 1
    least = point.activation * float(worth[0]) * (up / point.up if point.up else 1.0)
    values = bits * torch.ldexp(mantissa.sign(), exponent - BITS)[:, None] / least
    down[expert[:, None].to(device), :, channels[owner].to(device)] = values.to(down)
    return gate_up, down
