"""The smallest inputs of vLLM's faults on the results page, given to it with no gate between."""

import math

import pytest
import torch

from epgate.subjects.adapters.outside import cuda_import_problem
from epgate.subjects.adapters.vllm.library import moe
from epgate.subjects.adapters.vllm.mxfp4 import Mxfp4
from epgate.subjects.protocols import Activation, Geometry

PROBLEM = cuda_import_problem("cuda", moe)
pytestmark = pytest.mark.skipif(PROBLEM is not None, reason=str(PROBLEM))


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, device="cuda").to(dtype)


def experts(x, w1, w2, ids=(0,), **more):
    ids = torch.tensor(ids, dtype=torch.int32, device="cuda").repeat(len(x), 1)
    return moe().fused_experts(x, w1, w2, (ids >= 0).float(), ids, **more)


def int4(x, codes, inner=128, ids=(0,), count=1):
    """Every gate and up row holds these codes, and each output is the first channel. All scales are 1."""

    def packed(row, rows):
        row = (row + 8).to("cuda", torch.uint8)
        return (row[::2] + 16 * row[1::2]).repeat(count, rows, 1), ones(count, rows, len(row) // 32)

    (w1, s1), (w2, s2) = packed(codes, 2 * inner), packed(torch.eye(inner)[0], x.shape[1])
    return experts(x, w1, w2, ids, quant_config=moe("config").int4_w4a16_moe_quant_config(s1, s2, block_shape=[0, 32]))


def chosen(logits, top_k=1, bias=True, **recipe):
    logits = torch.tensor([logits], device="cuda")
    create, bias = moe("router.router_factory").create_fused_moe_router, torch.zeros_like(logits[0]) if bias else None
    weights, ids = create(top_k, logits.shape[1], e_score_correction_bias=bias, **recipe).select_experts(logits, logits)
    return ids[0].tolist(), weights[0].tolist()


def test_an_id_of_minus_one_adds_stale_memory_unless_there_is_a_map():
    given = ones(1, 8), ones(2, 16, 8), ones(2, 8, 8), (0, -1)
    assert experts(*given, expert_map=torch.arange(2, device="cuda").int())[0, 0] == 512
    assert experts(*given)[0, 0] == 520


def test_no_tokens_leave_an_error_for_the_next_kernel():
    given = ones(0, 8), ones(1, 16, 8), ones(1, 8, 8)
    with pytest.raises(torch.AcceleratorError, match="invalid argument"):
        experts(*given), ones(1)


@pytest.mark.parametrize(("activation", "value"), [("swiglustep", -392), ("swigluoai", 448)])
def test_a_clamp_turns_nan_into_a_number(activation, value):
    given = ones(1, 8) * math.nan, ones(1, 16, 8), ones(1, 8, 8)
    assert experts(*given).isnan().all()
    assert experts(*given, activation=moe().MoEActivation(activation))[0, 0] == value


@pytest.mark.parametrize("block", [True, False])
def test_the_fp8_quantiser_turns_nan_into_a_number(block):
    x, rows = ones(1, 128), 1 if block else 128
    x[0, 0] = math.nan
    recipe = {"block_shape": [128, 128]} if block else {"per_act_token_quant": True, "per_out_ch_quant": True}
    scales = (ones(1, count * rows, 1, dtype=torch.float32) / 128 for count in (2, 1))
    weights = (ones(1, count * 128, 128, dtype=torch.float8_e4m3fn) for count in (2, 1))
    assert (
        experts(x, *weights, quant_config=moe("config").fp8_w8a8_moe_quant_config(*scales, **recipe)).isfinite().all()
    )


def test_int4_keeps_partial_sums_in_bf16_for_few_rows():
    x, codes = ones(7, 256), torch.zeros(256)
    x[:, [0, 255]], codes[[0, 32]], codes[255] = 1024, 1, -1
    assert int4(x, codes)[0, 0].item() == pytest.approx(1 / (1 + math.exp(-1)), rel=2**-7)
    assert int4(x[:1], codes)[0, 0] == 0


def test_int4_chooses_a_tile_that_it_cannot_launch_for_one_token():
    with pytest.raises(RuntimeError, match="BLOCK_SIZE_K // group_size"):
        int4(ones(1, 2048), torch.zeros(2048), 768, range(8), 8)


def test_mxfp4_is_wrong_where_a_token_names_an_expert_twice():
    geometry = Geometry(192, 2, 2, 192, 1, Activation("swiglu-oai", limit=7.0, alpha=1.702), format="mxfp4")
    held = {}
    for projection, rows in (("gate_up", 384), ("down", 192)):  # every weight is 1
        held[f"w_{projection}"] = ones(2, rows, 96, dtype=torch.uint8) * 0x22
        held[f"s_{projection}"] = ones(2, rows, 6, dtype=torch.uint8) * 127

    def output(*ids):
        routes = torch.tensor([ids], device="cuda"), ones(1, 2, dtype=torch.float32)
        return Mxfp4(geometry, "cuda").forward(ones(1, 192), *routes, **held)[0, 0].item()

    assert output(0, 0) != output(0, 1) == 2 * 192 * 56


def test_softplus_loses_small_scores():
    assert chosen([-18.0, -17.0], scoring_func="sqrtsoftplus", renormalize=False) == ([0], [0])


def test_the_grouped_sigmoid_loses_small_scores():
    groups = {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 1}
    assert chosen([-30.0, -30.0, -20.0, -20.0], scoring_func="sigmoid", renormalize=False, **groups) == ([0], [0])


def test_experts_whose_softmax_underflows_tie():
    assert chosen([0.0, -300.0, -200.0, -400.0], 2, bias=False) == ([0, 1], [1, 0])
