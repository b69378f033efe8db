import pytest
import torch


@pytest.fixture
def layer_inputs():
    """x, ids, scores, w_gate_up, w_down and an output gradient. Ids repeat, and some are -1."""

    def make(rows=9, hidden=24, intermediate=8, experts=4, top_k=3, seed=0):
        torch.manual_seed(seed)
        x, grad = torch.randn(2, rows, hidden).bfloat16()
        w_gate_up = (torch.randn(experts, 2 * intermediate, hidden) / hidden**0.5).bfloat16()
        w_down = (torch.randn(experts, hidden, intermediate) / intermediate**0.5).bfloat16()
        x, scores, w_gate_up, w_down = (
            t.clone().requires_grad_() for t in (x, torch.rand(rows, top_k), w_gate_up, w_down)
        )
        return x, torch.randint(-1, experts, (rows, top_k)), scores, w_gate_up, w_down, grad

    return make
