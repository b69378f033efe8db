"""Recognises a wrong curve that the bound must let by, as a sound program in BF16 may be further off than it is."""

from typing import Any

from torch import Tensor

from epgate.gates.core.call import Call
from epgate.oracles.activations.formula import Formula
from epgate.oracles.bounds import growth

_CLOSE = growth(bf16=3)
_FEWEST = 3  # gate values. A sound program's own errors may land on the other curve at one


def rule_out_lookalike(call: Call[Any], curves: Formula, gates: Tensor) -> None:
    """For a diagonal batch with these gate values [T,C] in its intact tokens, and up values of 1."""
    if (other := curves.lookalike) is None:
        return
    chosen = (gates >= other.apart[0]) & (gates <= other.apart[1])
    if (count := len(gates[chosen].unique())) < _FEWEST:
        return
    span = f"all {count} gate values from {other.apart[0]:g} to {other.apart[1]:g}"
    for name, stage, what, curve in (("out", "experts", "value", other.value), ("x", "backward", "slope", other.slope)):
        if (got := call.results.get(name)) is not None:
            found, theirs = got.detach()[call.intact, : gates.shape[1]].cpu().double()[chosen], curve(gates[chosen])
            follows = bool(((found - theirs).abs() <= _CLOSE * theirs.abs()).all())
            cause = f"at {span}, the {what} is that of {other.name}, and not of {call.geometry.activation.name}"
            call.check.that(stage, not follows, cause)
