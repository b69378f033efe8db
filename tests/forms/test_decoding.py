"""A kernel may have a path of its own for very few tokens, and a fault that only that path has."""

from dataclasses import replace

import pytest
import torch

from epgate.subjects.faults.forms_sound import AnyForm
from epgate.subjects.protocols import Activation, Geometry

PLAIN = Geometry(48, 12, 4, 24, 20)


class TwoPaths(AnyForm):
    dtype = torch.float32

    def forward(self, x, *rest, **more):
        self.decoding = len(x) == 1
        return super().forward(x, *rest, **more)


class PlainSilu(TwoPaths):
    def gate(self, gate):
        return gate * gate.sigmoid() if self.decoding else super().gate(gate)


class UpUnclamped(TwoPaths):
    def up(self, up):
        return up if self.decoding else super().up(up)


class SplitsInBF16(TwoPaths):
    def project(self, rows, experts, stack, bias):
        splits, whole = 8 if self.decoding else 1, super().project
        parts = zip(rows.chunk(splits, dim=1), stack.chunk(splits, dim=2), strict=True)
        return sum(whole(part, experts, weights, None).bfloat16().float() for part, weights in parts)


@pytest.mark.parametrize(
    ("subject", "activation", "gate"),
    [
        (PlainSilu, Activation("geglu"), "activation"),
        (UpUnclamped, Activation("swiglu-clamp", limit=10.0), "activation"),
        (SplitsInBF16, Activation(), "arithmetic"),
    ],
)
def test_a_fault_while_decoding_fails(subject, activation, gate, findings):
    geometry = replace(PLAIN, activation=activation)
    assert findings(subject, gate, geometry, only=lambda case: "decoding" in case.label)
    assert not findings(TwoPaths, gate, geometry, only=lambda case: "decoding" in case.label)
