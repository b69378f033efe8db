"""Faults that hide in where a gradient is written, and not in its value."""

import torch

from epgate.gates.core.case import Case, RoutingSample
from epgate.gates.experts import main_grad
from epgate.subjects.faults.experts_sound import MainGradLoop
from epgate.subjects.faults.hooks import with_gradient
from epgate.subjects.kernels.subject import CanonicalCombine
from epgate.subjects.protocols import Geometry


class ReusesItsGradientBuffer(CanonicalCombine):
    """Its weight gradient alternates by an ulp, in memory that the next backward writes over."""

    features = ()
    calls, buffer = 0, torch.zeros(4096)

    def combine(self, rows, slot_to_row, weights):
        def into_buffer(grad):
            self.calls += 1
            return self.buffer[: grad.numel()].view(grad.shape).copy_(grad * (1 + self.calls % 2 * 2**-23))

        return super().combine(rows, slot_to_row, with_gradient(weights, into_buffer))


class RefusesLate(MainGradLoop):
    calls = 0

    def forward(self, *inputs):
        self.calls += 1
        if self.calls == 3:
            raise ValueError("main_grad is strided")
        return super().forward(*inputs)


def test_a_rerun_is_not_compared_with_its_own_buffer(first_finding):
    assert "the gradient of weights, on repeating the call" in first_finding(ReusesItsGradientBuffer, "rerun")


def test_a_layout_may_not_be_refused_after_a_write(context_of):
    case = Case("", Geometry(64, 8, 4, 32, 16), RoutingSample("balanced"), {"layout": "a slice of wider rows"})
    main_grad.run(context := context_of(RefusesLate, case))
    assert "written before the refusal" in context.check.findings[0].message
