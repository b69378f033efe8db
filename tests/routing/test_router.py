"""The router's oracle against brute force and autograd, and what the gates let a router do."""

import itertools

import pytest
import torch

from epgate.gates.router.recipes import FAMILIES
from epgate.oracles.router import Precision, Router
from epgate.subjects.faults.routers import PlainRouter
from epgate.subjects.protocols import Geometry, RouterForm
from tests.routing.in_process import failures


def geometry_of(recipe, experts=16, top_k=4):
    return Geometry(8, experts, top_k, 8, 12, router=recipe)


@pytest.mark.parametrize("group_score", ["max", "top2"])
def test_a_choice_is_allowed_exactly_if_some_way_of_breaking_ties_gives_it(group_score):
    recipe = RouterForm("topk-sigmoid", groups=4, top_groups=2, group_score=group_score)
    logits = torch.randint(0, 4, (60, 8), generator=torch.Generator().manual_seed(0)).float()
    oracle, pairs = Router(recipe, logits, None, Precision()), list(itertools.combinations(range(8), 2))

    def is_top(keys, chosen, among):
        return set(chosen) <= set(among) and all(keys[a] >= keys[b] for a in chosen for b in set(among) - set(chosen))

    def valid(row, pair):
        groups = [(max if group_score == "max" else sum)(row[2 * group : 2 * group + 2]) for group in range(4)]
        kept = (some for some in itertools.combinations(range(4), 2) if is_top(groups, some, range(4)))
        return any(is_top(row, pair, [e for e in range(8) if e // 2 in some]) for some in kept)

    due = torch.tensor([[valid(row, pair) for row in logits.tolist()] for pair in pairs])
    for pair, allowed in zip(pairs, due, strict=True):
        ids = torch.tensor([pair]).expand(len(logits), -1)
        assert torch.equal(oracle.allows(ids), allowed)
        assert not (oracle.is_certain(ids) & ~(allowed & (due.sum(dim=0) == 1))).any()


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_and_gradients_are_autograds_and_their_bounds_are_narrow(family):
    recipe, generator = FAMILIES[family].router, torch.Generator().manual_seed(1)
    logits, grad = (torch.randn(9, width, dtype=torch.float64, generator=generator) for width in (16, 4))
    plain, oracle = PlainRouter(geometry_of(recipe), None), Router(recipe, logits, None, Precision())
    ids, leaf = oracle.choice(4), logits.clone().requires_grad_()
    weights = plain.weigh((leaf if plain.on_logits else plain.score(leaf)).gather(1, ids))
    weights.backward(grad)
    due, (gradient, slack) = oracle.weights(ids), oracle.gradient(ids, grad)
    torch.testing.assert_close(due.exact, weights.detach())
    torch.testing.assert_close(gradient, leaf.grad)
    assert (due.reach < 2.0**-13 * due.exact).all() and slack.max() < 2.0**-11 * gradient.abs().max()


def test_a_sigmoid_built_on_tanh_fails_only_far_below_zero():
    class ByTanh(PlainRouter):
        def score(self, logits):
            return 0.5 * (0.5 * logits).tanh() + 0.5

    found = failures(ByTanh, geometry_of(RouterForm("sigmoid", bias=True)), "choice", "gradients", "payload")
    assert list(found) == [("payload", "balanced")]


def test_a_router_need_not_check_shapes_itself():
    class Trusting(PlainRouter):
        def admit(self, logits):
            pass

    assert not failures(Trusting, geometry_of(RouterForm()), "shapes")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda ids, weights: (weights, ids), "the first result, expert_ids, is torch.float32"),
        (lambda ids, weights: weights, "required two tensors"),
        (lambda ids, weights: (ids - 1, weights), "must be from 0 to 15"),
        (lambda ids, weights: (ids, weights * 2.5), "The scale 2.5 was applied twice"),
        (lambda ids, weights: (ids, weights.bfloat16().float()), "rounded to BF16"),
    ],
)
def test_a_wrong_result_is_explained(change, said):
    class Wrong(PlainRouter):
        def route(self, logits, bias):
            return change(*super().route(logits, bias))

    assert said in failures(Wrong, geometry_of(RouterForm(scale=2.5)), "choice")["choice", "balanced"]
