"""How small an error in one part of a block its gates find."""

from dataclasses import replace

import pytest

from epgate.subjects.faults.blocks import PlainBlock
from epgate.subjects.faults.hooks import with_gradient
from tests.routing.in_process import failures, followed

GEOMETRY = replace(followed(PlainBlock)["deepseek-v3"], hidden=64, experts=32, max_tokens=16)


def off_by(factor, part):
    class Block(PlainBlock):
        def forward(self, x, w_router, w_gate_up, w_down, **more):
            given = {"w_router": w_router, "w_gate_up": w_gate_up, "w_down": w_down, **more}
            if part in given:
                given[part] = with_gradient(given[part], lambda grad: grad * factor)
            return super().forward(x, **given)

        def logits(self, x, w_router, more):
            x = with_gradient(x, lambda grad: grad * factor) if part == "x through the router" else x
            return super().logits(x, w_router, more)

        def routed(self, *given):
            return super().routed(*given) * (factor if part == "routed" else 1)

        def shared(self, x, more):
            return super().shared(x, more) * (factor if part == "shared" else 1)

    return Block


def test_the_block_without_an_error_passes():
    assert not failures(off_by(1.0, "w_router"), GEOMETRY, "choice", "gradients")


@pytest.mark.parametrize(
    ("part", "factor", "gate"),
    [
        ("routed", 1.04, "choice"),
        ("shared", 1.04, "forward"),
        ("w_router", 1.12, "gradients"),
        ("x through the router", 1.2, "gradients"),
        ("w_down", 1.1, "gradients"),
        ("shared_down", 1.1, "gradients"),
        ("shared_gate_up", 1.1, "gradients"),
    ],
)
def test_a_small_error_is_found(part, factor, gate):
    assert failures(off_by(factor, part), GEOMETRY, gate)
