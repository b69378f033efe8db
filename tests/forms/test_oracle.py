"""The oracle's values and hand-written gradients, against autograd on formulas that are written elsewhere."""

import pytest
import torch

from epgate.gates.experts.form import at, formula, shapes
from epgate.oracles.activations import FORMULAS
from epgate.oracles.experts import OUT, ExpertPass
from epgate.oracles.interval import Interval
from epgate.subjects.faults.forms_sound import AnyForm
from epgate.subjects.protocols import ACTIVATIONS


def test_every_activation_has_a_formula():
    assert tuple(FORMULAS) == ACTIVATIONS


def test_values_and_gradients_are_autograds(geometry):
    generator, experts = torch.Generator().manual_seed(0), geometry.experts

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()

    stacks = {name: normal(experts, *shape) for name, shape in shapes(geometry).items()}
    x, weights, grad = normal(experts, geometry.hidden), normal(experts, 1), normal(experts, geometry.hidden).detach()
    ids = torch.arange(experts)
    out = AnyForm(geometry, torch.device("cpu")).weighted(x, weights, ids, stacks)
    out.backward(grad)
    gate_up, down, *biases = (stack.detach() for stack in stacks.values())
    form = {"formula": formula(geometry), "biases": biases, "on_input": geometry.weight_on_input}
    oracle = ExpertPass.of(x.detach(), ids[:, None], weights.detach(), gate_up, down, grad, **form)
    gradients = {name: leaf.grad for name, leaf in {"x": x, "weights": weights, **stacks}.items()}
    for name, want in {OUT: out.detach(), **gradients}.items():
        torch.testing.assert_close(oracle.exact(name), want, rtol=1e-9, atol=1e-7, msg=name)
        assert (oracle.size(name) >= want.abs() * (1 - 1e-9) - 1e-7).all()


def test_each_curve_is_its_monomial_where_it_says_so(geometry):
    curves = formula(geometry)
    for curve in filter(None, (curves.gate, curves.up)):
        exact = curve.exact
        ends = [max(exact.least, min(exact.most, 1) / 4), min(exact.most, 4 * max(exact.least, 1))]
        values = curve.value(Interval(torch.tensor(ends, dtype=torch.float64))).value
        assert values.tolist() == [at(exact, end) for end in ends]


def test_a_curve_stays_within_its_bound_wherever_its_argument_may_be(geometry):
    curves, middle = formula(geometry), torch.linspace(-40, 40, 4001, dtype=torch.float64)
    for curve in filter(None, (curves.gate, curves.up)):
        for function in (curve.value, curve.slope):
            bound = function(Interval(middle, torch.full_like(middle, 0.3)))
            for shift in (-0.29, -0.1, 0.1, 0.29):
                assert ((function(Interval(middle + shift)).value - bound.value).abs() <= bound.slack + 1e-12).all()


def test_an_interval_without_an_error_gives_no_bound():
    with pytest.raises(ValueError, match="No error"):
        Interval(torch.ones(1)).largest  # noqa: B018
