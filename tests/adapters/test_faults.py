"""The smallest inputs of docs/library-faults.md, given to transformers' own module with no adapter between."""

import os

import pytest
import torch

pytestmark = pytest.mark.skipif("EPGATE_THIRD_PARTY" not in os.environ, reason="run by .ci/adapters")

SKIP = 2  # the library's inactive id, with two experts


def experts(implementation, expert_parallel=True):
    """For a token of ones, expert 0 returns ones and expert 1 twos."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    config = Qwen3MoeConfig(hidden_size=8, moe_intermediate_size=8, num_experts=2, num_experts_per_tok=1)
    config._experts_implementation = implementation
    module = Qwen3MoeExperts(config).bfloat16()
    module._is_expert_parallel = expert_parallel
    with torch.no_grad():
        module.gate_up_proj[:, :8], module.gate_up_proj[:, 8:] = 64 * torch.eye(8), torch.eye(8) / 64
        module.down_proj[0], module.down_proj[1] = torch.eye(8), 2 * torch.eye(8)
    return module


def call(module, ids, x=1.0):
    ids = torch.tensor(ids, dtype=torch.int64)[:, None]
    return module(torch.full((len(ids), 8), x, dtype=torch.bfloat16), ids, ((ids >= 0) & (ids < SKIP)).float())


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_grouped_mm_gives_another_token_the_wrong_expert_after_an_id_of_minus_one(expert_parallel):
    assert call(experts("grouped_mm"), [SKIP, 0, 1])[:, 0].tolist() == [0, 1, 2]
    assert call(experts("grouped_mm", expert_parallel), [-1, 0, 1])[1, 0] == 2


@pytest.mark.parametrize(("implementation", "leaks"), [("batched_mm", True), ("grouped_mm", False)])
def test_a_skipped_slot_meets_the_last_expert(implementation, leaks):
    module = experts(implementation)
    call(module, [SKIP], x=torch.nan).backward(torch.ones(1, 8, dtype=torch.bfloat16))
    assert module.down_proj.grad[1].isnan().any() == leaks
    module.down_proj.data[1, 0, 0] = torch.inf
    assert call(module, [SKIP])[0, 0].isnan() == leaks


@pytest.mark.parametrize("implementation", ["batched_mm", "grouped_mm"])
def test_no_tokens_raise_when_gradients_are_on(implementation):
    with torch.no_grad():
        assert call(experts(implementation), []).shape == (0, 8)
    with pytest.raises(IndexError):
        call(experts(implementation), [])


def test_eager_leaves_autograd_when_no_slot_is_active():
    assert [call(experts("eager"), ids).requires_grad for ids in ([0], [SKIP], [])] == [True, False, False]
