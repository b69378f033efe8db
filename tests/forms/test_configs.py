"""A model's form, from configs that hold only the keys that bear on it."""

import json
from dataclasses import replace

import pytest

from epgate.harness.errors import UsageError
from epgate.harness.inputs.models import PRESETS, read_model
from epgate.subjects.protocols import ACTIVATIONS, FORMATS, SCORINGS, Activation, Geometry, RouterForm

SIZES = {"hidden_size": 64, "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.fixture
def form(tmp_path):
    def read(model_type, **keys):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **SIZES, **keys}))
        return read_model("config.json", tmp_path).form

    return read


@pytest.mark.parametrize(
    ("model_type", "keys", "activation"),
    [
        ("qwen3_moe", {"hidden_act": "silu"}, Activation()),
        (None, {}, Activation()),
        ("deepseek_v4", {"hidden_act": "silu"}, Activation("swiglu-clamp", 10.0)),
        ("deepseek_v4", {"swiglu_limit": 3}, Activation("swiglu-clamp", 3.0)),
        ("deepseek_v4", {"swiglu_limit": 0}, Activation()),
        ("step3p7", {"swiglu_limits": [7, 7.0]}, Activation("swiglu-clamp-after", 7.0)),
        ("step3p7", {"swiglu_limits": [None, 0]}, Activation()),
        ("gpt_oss", {"hidden_act": "silu"}, Activation("swiglu-oai", 7.0, 1.702)),
        ("minimax_m3_vl_text", {"swiglu_alpha": 2}, Activation("swiglu-oai", 7.0, 2.0)),
        ("kimi_linear", {"hidden_act": "situ", "activation_situ_beta": 4}, Activation("situ", beta=4.0)),
        ("gemma4_text", {}, Activation("geglu")),
        ("nemotron_h", {"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu"}, Activation("relu2")),
        ("dbrx", {"ffn_config": {"ffn_act_fn": {"name": "silu"}}}, Activation()),
    ],
)
def test_activations(model_type, keys, activation, form):
    assert form(model_type, **keys).activation == activation


@pytest.mark.parametrize(
    ("model_type", "keys", "why"),
    [
        ("new_moe", {"hidden_act": "silu"}, "new_moe"),
        ("qwen3_moe", {"hidden_act": "gelu"}, "gelu"),
        ("qwen3_moe", {"hidden_act": "relu2"}, "relu2"),
        ("qwen3_moe", {"swiglu_limit": 7}, "swiglu_limit"),
        (None, {"swiglu_limit": 7}, "swiglu_limit"),
        ("mixtral", {"mlp_bias": True}, "mlp_bias"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "silu"),
        ("deepseek_v4", {"hidden_act": "gelu_new"}, "gelu_new"),
        ("step3p7", {"swiglu_limits": [0, 7]}, "differs between layers"),
    ],
)
def test_an_unknown_activation_is_named_and_is_not_swiglu(model_type, keys, why, form):
    name = form(model_type, **keys).activation.name
    assert name.startswith("unknown (")
    assert why in name


def compressed(weights, inputs=None):
    group = {"weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
FP8, INT4 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 4, "group_size": 32}


@pytest.mark.parametrize(
    ("quantization", "name"),
    [
        (None, "bf16"),
        (BLOCKS, "fp8-block"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "mxfp8"}, "mxfp8"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, "mxfp8"),
        (compressed(INT4), "int4"),
        (compressed({**FP8, "strategy": "channel"}, {**FP8, "strategy": "token"}), "fp8-channel"),
        (compressed({**FP8, "strategy": "channel"}, {**FP8, "strategy": "tensor"}), "unknown"),
        (compressed({**INT4, "symmetric": False}), "unknown"),
        (compressed({**INT4, "group_size": 128}), "unknown"),
        ({"quant_method": "fp8"}, "unknown"),
        ({"quant_method": "awq", "bits": 4}, "unknown"),
    ],
)
def test_formats(quantization, name, form):
    assert form("qwen3_moe", quantization_config=quantization).format.split()[0] == name


def test_of_several_groups_the_one_that_names_the_experts_decides(form):
    def mixed(targets):
        other = {"weights": {**INT4, "num_bits": 8}, "targets": ["re:.*self_attn.*", "re:.*shared_experts.*"]}
        groups = {"a": other, "b": {"weights": INT4, "targets": [targets]}}
        return form("qwen3_moe", quantization_config={**compressed(INT4), "config_groups": groups}).format

    assert (mixed("re:.*mlp.experts.*"), mixed("Linear")) == ("int4", "unknown (2 kinds of config_groups)")


def test_deepseek_v4s_experts_have_a_format_of_their_own(form):
    assert form("deepseek_v4", quantization_config=BLOCKS).format == "mxfp4-fp8"
    assert form("deepseek_v4", quantization_config=BLOCKS, expert_dtype="fp8").format == "fp8-block"


def test_routers_biases_and_shared_experts(form):
    v3 = form("deepseek_v3", n_group=4, topk_group=2, n_shared_experts=2, topk_method="noaux_tc")
    assert (v3.router, v3.shared_intermediate) == (RouterForm("sigmoid", True, True, 2.5, 4, 2, "top2"), 64)
    v2 = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 16}
    assert form("deepseek_v2", **v2).router == RouterForm(renormalise=False, scale=16.0)
    assert form("deepseek_v2", **v2, topk_method="group_limited_greedy").router.groups == 4
    assert [form("qwen3_moe", norm_topk_prob=flag).router.renormalise for flag in (True, False)] == [True, False]
    qwen = form("qwen3_5_moe_text", shared_expert_intermediate_size=48)
    assert (qwen.shared_intermediate, qwen.shared_gate) == (48, True)
    assert (form("gpt_oss").bias, form("gpt_oss").router.linear_bias, form("llama4_text").weight_on_input) == (
        True,
    ) * 3
    for unknown in (form("jamba"), form("deepseek_v3", scoring_func="tanh"), form("deepseek_v3", n_group=5)):
        assert unknown.router.scoring.startswith("unknown (")


@pytest.mark.parametrize(
    "keys",
    [
        {"swiglu_limit": "10"},
        {"swiglu_limit": -1},
        {"swiglu_limit": True},
        {"swiglu_limit": float("nan")},
        {"hidden_act": 3},
        {"norm_topk_prob": "false"},
        {"routed_scaling_factor": [1]},
        {"n_shared_experts": 1.5},
        {"quantization_config": "fp8"},
    ],
)
def test_a_bad_value_is_refused_by_name(keys, form):
    with pytest.raises(UsageError, match=next(iter(keys))):
        form("deepseek_v4", **keys)


def test_every_preset_has_a_known_form():
    for model in PRESETS.values():
        form = model.form
        assert (form.activation.name in ACTIVATIONS, form.format in FORMATS, form.router.scoring in SCORINGS) == (
            True,
        ) * 3
    assert PRESETS["qwen3-30b"].geometry(5) == Geometry(2048, 128, 8, 768, 5)
    assert replace(PRESETS["gpt-oss-20b"], experts=128).geometry(1) == PRESETS["gpt-oss-120b"].geometry(1)
