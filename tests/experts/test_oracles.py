import pytest
import torch
from torch.nn.functional import silu

from epgate.gates.core.case import RoutingSample
from epgate.gates.experts.problem import ordinary_problem
from epgate.gates.experts.whole import whole_problem
from epgate.gates.routing import route
from epgate.oracles.experts import DIFFERENTIABLE, OUT
from epgate.oracles.wgrad import sum_slack, weight_gradient
from epgate.subjects.protocols import Geometry

GEOMETRY = Geometry(hidden=24, experts=8, top_k=3, intermediate=16, max_tokens=20)
ROUTINGS = ("balanced", "skewed", "empty-experts", "dropped-slots", "all-empty")


def problem_of(build, routing):
    return build(GEOMETRY, route(RoutingSample(routing), GEOMETRY, 1, 0), 0)


def by_autograd(problem, dtype):
    """Route by route, with every step and every running sum in `dtype`."""
    leaves = [
        part.to(dtype, copy=True).requires_grad_()
        for part in (problem.x, problem.weights, problem.gate_up, problem.down)
    ]
    x, weights, gate_up, down = leaves
    out = x * 0 + sum(leaf[:0].sum() for leaf in leaves)
    for token, slot in (problem.ids >= 0).nonzero():
        expert = problem.ids[token, slot]
        gate, up = (gate_up[expert] @ x[token]).chunk(2)
        out = out.index_add(0, token[None], (down[expert] @ (silu(gate) * up) * weights[token, slot])[None])
    gradients = torch.autograd.grad(out, leaves, problem.grad.to(dtype))
    return {name: got.detach().double() for name, got in zip((OUT, *DIFFERENTIABLE), (out, *gradients), strict=True)}


@pytest.mark.parametrize("routing", ROUTINGS)
def test_the_oracle_is_what_autograd_computes(routing):
    problem = problem_of(ordinary_problem, routing)
    for name, got in by_autograd(problem, torch.float64).items():
        torch.testing.assert_close(problem.oracle().exact(name), got, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("build", [ordinary_problem, whole_problem])
def test_a_layer_all_in_bf16_lies_within_the_slack(build, routing):
    problem = problem_of(build, routing)
    oracle = problem.oracle()
    for name, got in by_autograd(problem, torch.bfloat16).items():
        assert ((got - oracle.exact(name)).abs() <= problem.slack(oracle, name)).all(), name


@pytest.mark.parametrize("name", [OUT, *DIFFERENTIABLE])
def test_whole_problems_leave_almost_no_slack_and_are_not_mostly_zero(name):
    problem = problem_of(whole_problem, "balanced")
    oracle = problem.oracle()
    assert (problem.slack(oracle, name) == 0).double().mean() > 0.95
    assert (oracle.exact(name) != 0).double().mean() > 0.5


def test_a_ranks_experts_get_their_share_of_the_whole_gradient():
    problem, local = problem_of(ordinary_problem, "dropped-slots"), torch.tensor([1, 4, 6])
    torch.testing.assert_close(problem.oracle(experts=local).exact("w_down"), problem.oracle().exact("w_down")[local])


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
