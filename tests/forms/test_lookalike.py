"""GELU's erf form is told from its tanh form, however coarsely a sound program works the tanh form out."""

import pytest
import torch
from torch.nn.functional import gelu

from epgate.oracles.activations.geglu import geglu
from epgate.oracles.interval import Interval
from epgate.subjects.faults.forms_sound import AnyFormInBF16
from epgate.subjects.protocols import Activation, Geometry

GEGLU = Geometry(48, 4, 2, 24, 20, Activation("geglu"))


def gating_with(function):
    return type("Experts", (AnyFormInBF16,), {"gate": lambda self, gate: function(gate)})


def test_the_two_forms_lie_far_apart_where_they_are_compared():
    curves = geglu()
    gates, erf = torch.linspace(*curves.lookalike.apart, 99).double(), curves.lookalike
    for ours, theirs in ((curves.gate.value, erf.value), (curves.gate.slope, erf.slope)):
        assert (ours(Interval(gates)).value / theirs(gates) - 1).abs().min() > 12 * 2**-8


def test_the_erf_form_fails_forward_and_backward(findings):
    assert "the value is that of the erf form" in findings(gating_with(gelu), "activation", GEGLU)["every gate value"]

    def erf_backward(gate):
        return gelu(gate.detach(), approximate="tanh") + (gelu(gate) - gelu(gate.detach()))

    found = findings(gating_with(erf_backward), "gradients", GEGLU, only=lambda case: "every gate" in case.label)
    assert "the slope is that of the erf form" in found["activation: every gate value"]


@pytest.mark.parametrize("subject", [AnyFormInBF16, gating_with(lambda gate: gelu(gate, approximate="tanh"))])
def test_the_tanh_form_passes(findings, subject):
    assert not findings(subject, "gradients", GEGLU, only=lambda case: "activation" in case.label)
