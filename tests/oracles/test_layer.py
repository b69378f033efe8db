"""The hand-written gradients against autograd."""

import torch

from epgate.oracles import gradients
from epgate.oracles.combine import Slots
from epgate.oracles.layer import moe_layer


def test_the_layer_and_its_gradients_equal_autograd_on_a_plain_loop():
    torch.manual_seed(0)
    shapes = (5, 6), (5, 2), (4, 8, 6), (4, 6, 4)
    x, weights, gate_up, down = leaves = [torch.randn(shape, dtype=torch.float64).requires_grad_() for shape in shapes]
    ids, grad = torch.tensor([[0, 1], [2, -1], [-1, -1], [1, 1], [2, 0]]), torch.randn(5, 6, dtype=torch.float64)
    out = torch.zeros_like(x)
    for token, slot in (ids >= 0).nonzero().tolist():
        gate, up = (gate_up[ids[token, slot]] @ x[token]).chunk(2)
        out[token] += weights[token, slot] * (down[ids[token, slot]] @ (torch.nn.functional.silu(gate) * up))
    wanted = torch.autograd.grad(out, leaves, grad)
    with torch.no_grad():
        value, size = moe_layer(x, ids, weights, lambda e: (gate_up[e], down[e]), grad)
    assert sorted(value.d_down) == [0, 1, 2]
    by_expert = [torch.stack([found[e] for e in range(3)]) for found in (value.d_gate_up, value.d_down)]
    torch.testing.assert_close(
        [value.out, value.d_x, value.d_weights, *by_expert], [out, *wanted[:2], wanted[2][:3], wanted[3][:3]]
    )
    assert (size.out >= value.out.abs()).all() and (size.d_x >= value.d_x.abs()).all()


def test_the_canonical_gradients_lie_within_the_bounds_for_any_order():
    torch.manual_seed(0)
    ids = torch.randint(-1, 5, (9, 4))
    slots, grad = Slots(torch.randn(9, 4, 37).bfloat16(), torch.rand(9, 4), ids, ids), torch.randn(9, 37).bfloat16()
    for got, (exact, slack) in (
        (gradients.canonical_weight_gradient(slots, grad), gradients.weight_gradient(slots, grad)),
        (gradients.canonical_input_gradient(slots.terms, ids), gradients.input_gradient(slots.terms, ids)),
        (
            gradients.canonical_row_gradient(grad, slots.weights[:, 0]),
            gradients.row_gradient(grad, slots.weights[:, 0]),
        ),
    ):
        assert ((exact - slack).to(got.dtype) <= got).all() and (got <= (exact + slack).to(got.dtype)).all()
        assert got.any()
