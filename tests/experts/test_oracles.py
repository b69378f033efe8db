"""The experts' oracle against autograd, and what the batches of whole numbers promise."""

from itertools import product

import numpy as np
import pytest
import torch
from torch.nn.functional import silu

from epgate.gates.core.case import Case, InputSpec, RoutingSample
from epgate.gates.core.check import Checker
from epgate.gates.core.chunks import CPU
from epgate.gates.core.driver import batch_of
from epgate.gates.experts.reference import Reference
from epgate.gates.inputs.rows import rows_at
from epgate.oracles.experts import EXPERT_WEIGHTS, OUT
from epgate.oracles.layer import moe_layer
from epgate.oracles.wgrad import sum_slack, weight_gradient
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry

GEOMETRY = Geometry(hidden=24, experts=8, top_k=3, intermediate=16, max_tokens=20)
ROUTINGS = ("balanced", "skewed", "empty-experts", "dropped-slots", "all-empty")
RESULTS = (OUT, "x", "weights", *EXPERT_WEIGHTS)


class Written:
    """A batch as whole tensors, with what the gates expect of it."""

    def __init__(self, values, routing="balanced", geometry=GEOMETRY, seed=0):
        spec = InputSpec(Case("", geometry, RoutingSample(routing)), 1, seed, Declaration(kind="experts"))
        batch = batch_of(spec, values)
        self.tokens, self.experts = np.arange(len(batch.weights)), np.arange(geometry.experts)
        self.ids, self.weights = torch.from_numpy(batch.routes.ids), batch.weights
        self.x, self.grad = (rows_at(source, self.tokens, CPU) for source in (batch.x, batch.grad))
        self.gate_up, self.down = batch.experts(self.experts, CPU)
        self.reference = Reference([batch], geometry, CPU)

    def expect(self, name):
        return self.reference.expect(name, self.experts if name in EXPERT_WEIGHTS else self.tokens)


def by_autograd(batch, dtype, backwards=False, weighted_early=False):
    """Route by route, with every step and every running sum in `dtype`."""
    leaves = [
        part.to(dtype, copy=True).requires_grad_() for part in (batch.x, batch.weights, batch.gate_up, batch.down)
    ]
    x, weights, gate_up, down = leaves
    out, routes = x * 0 + sum(leaf[:0].sum() for leaf in leaves), (batch.ids >= 0).nonzero()
    for token, slot in routes.flip(0) if backwards else routes:
        expert, share = batch.ids[token, slot], weights[token, slot]
        gate, up = (gate_up[expert] @ x[token]).chunk(2)
        row = down[expert] @ (silu(gate) * up * share) if weighted_early else down[expert] @ (silu(gate) * up) * share
        out = out.index_add(0, token[None], row[None])
    gradients = torch.autograd.grad(out, leaves, batch.grad.to(dtype))
    return {name: got.detach().double() for name, got in zip(RESULTS, (out, *gradients), strict=True)}


@pytest.mark.parametrize("routing", ROUTINGS)
def test_the_oracle_is_what_autograd_computes(routing):
    batch = Written("ordinary", routing)
    for name, got in by_autograd(batch, torch.float64).items():
        torch.testing.assert_close(batch.expect(name).exact, got, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("values", ["ordinary", "exact"])
def test_a_layer_all_in_bf16_lies_within_the_slack(values, routing):
    batch = Written(values, routing)
    for name, got in by_autograd(batch, torch.bfloat16).items():
        want = batch.expect(name)
        assert ((got - want.exact).abs() <= want.slack()).all(), name


@pytest.mark.parametrize(("hidden", "inner"), [(24, 16), (33, 7), (1, 3), (130, 2)])
@pytest.mark.parametrize("values", ["exact", "every weight"])
def test_every_legal_program_is_exact_wherever_there_is_no_slack(values, hidden, inner):
    batch = Written(values, geometry=Geometry(hidden, 8, 3, inner, 9), seed=hidden)
    for program in product((torch.bfloat16, torch.float32), (False, True), (False, True)):
        for name, got in by_autograd(batch, *program).items():
            want = batch.expect(name)
            tight = want.slack() == 0
            assert torch.equal(got[tight], want.exact[tight]), (name, program)
            assert name != OUT or inner > hidden or tight.all()


@pytest.mark.parametrize("name", RESULTS)
def test_whole_batches_leave_almost_no_slack_and_are_not_mostly_zero(name):
    want = Written("exact").expect(name)
    assert (want.slack() == 0).double().mean() > 0.95
    assert (want.exact != 0).double().mean() > 0.5


@pytest.mark.parametrize(("hidden", "inner"), [(6, 4), (7, 5), (4, 9), (9, 2)])
@pytest.mark.parametrize("factor", [-1, 0])
def test_any_one_weight_flipped_or_zeroed_fails_the_covering_batch(hidden, inner, factor):
    batch = Written("every weight", geometry=Geometry(hidden, 3, 2, inner, 2), seed=inner)
    wants = {name: batch.expect(name) for name in RESULTS}
    assert all(stack.all() for stack in (batch.gate_up, batch.down, *(wants[name].exact for name in EXPERT_WEIGHTS)))

    def passes():
        layer, _ = moe_layer(batch.x, batch.ids, batch.weights, lambda e: (batch.gate_up[e], batch.down[e]), batch.grad)
        return Checker(CPU).near("experts", "out", layer.out.bfloat16(), wants[OUT])

    assert passes()
    for stack in (batch.gate_up, batch.down):
        for at in np.ndindex(stack.shape):
            right = stack[at].clone()
            stack[at] *= factor
            assert not passes(), at
            stack[at] = right


def test_a_ranks_experts_get_their_share_of_the_whole_gradient():
    batch, local = Written("ordinary", "dropped-slots"), np.array([1, 4, 6])
    torch.testing.assert_close(batch.reference.expect("w_down", local).exact, batch.expect("w_down").exact[local])


def test_the_weight_gradient_is_a_sum_of_outer_products():
    generator, counts = torch.Generator().manual_seed(0), [3, 0, 40]
    grad, act = (torch.randn(43, width, generator=generator).bfloat16() for width in (5, 7))
    products = grad.float()[:, :, None] * act.float()[:, None, :]
    in_fp32 = torch.zeros(3, 5, 7).index_add_(0, torch.repeat_interleave(torch.tensor(counts)), products)
    exact, slack = (
        weight_gradient(grad, act, counts),
        sum_slack(weight_gradient(grad.abs(), act.abs(), counts), counts, 1),
    )
    assert ((in_fp32 - exact).abs() <= slack).all()
    assert not ((in_fp32.bfloat16() - exact).abs() <= slack).all()
    assert not exact[1].any()
