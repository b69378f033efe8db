"""What each `model_type` computes where its config does not say. The defaults are those of transformers."""

from dataclasses import replace

from epgate.subjects.protocols import Activation, RouterForm

CLAMP = Activation("swiglu-clamp", limit=10.0)
OPENAI = Activation("swiglu-oai", limit=7.0, alpha=1.702)
# Their `hidden_act` says silu all the same.
CLAMPED = {
    **dict.fromkeys(("deepseek_v4", "glm5_next", "hy_v4", "hy_v4_vl"), CLAMP),
    **dict.fromkeys(("step3p7", "bailing_hybrid"), Activation("swiglu-clamp-after")),
    **dict.fromkeys(("gpt_oss", "minimax_m3_vl"), OPENAI),
}
BIASED = ("gpt_oss",)
OTHER_DEFAULT = {"gemma4": "gelu_pytorch_tanh", "diffusion_gemma": "gelu_pytorch_tanh", "nemotron_h": "relu2"}

TOP_K_SOFTMAX = RouterForm("topk-softmax")
UNNORMALISED = RouterForm(renormalise=False)
SIGMOID = RouterForm("sigmoid", bias=True)
DEEPSEEK_V3 = replace(SIGMOID, scale=2.5, groups=8, top_groups=4, group_score="top2")
GPT_OSS = replace(TOP_K_SOFTMAX, linear_bias=True)
LLAMA_4 = RouterForm("topk-sigmoid", renormalise=False)
# These read their scoring, choice, groups and scale from the config.
CONFIGURED_ROUTERS = {
    "deepseek_v2": UNNORMALISED,
    **dict.fromkeys(("deepseek_v3", "deepseek_v32"), DEEPSEEK_V3),
    "deepseek_v4": RouterForm("sqrtsoftplus", bias=True, scale=1.5),
    **dict.fromkeys(("glm4_moe", "kimi_k2", "nemotron_h"), SIGMOID),
    "glm_moe_dsa": replace(SIGMOID, scale=2.5),
}
OPTIONAL_RENORMALISING = {
    **dict.fromkeys(("olmoe", "qwen2_moe", "qwen3_moe"), UNNORMALISED),
    "qwen3_next": RouterForm(),
}
ROUTERS = {
    **CONFIGURED_ROUTERS,
    **OPTIONAL_RENORMALISING,
    **dict.fromkeys(("dbrx", "mixtral", "qwen3_5_moe"), RouterForm()),
    **dict.fromkeys(("granitemoe", "granitemoehybrid", "granitemoeshared"), TOP_K_SOFTMAX),
    "gemma4": RouterForm(expert_scale=True),
    "gpt_oss": GPT_OSS,
    "llama4": LLAMA_4,
    "longcat_flash": RouterForm(bias=True, renormalise=False, scale=6.0),
    "minimax_m2": SIGMOID,
    "minimax_m3_vl": replace(SIGMOID, scale=2.0),
}

# Their experts apply the activation that the config names, and nothing else.
UNCLAMPED = {
    *(set(ROUTERS) - set(CLAMPED)),
    *("afmoe", "aria", "cohere2_moe", "diffusion_gemma", "dots1", "ernie4_5_moe", "ernie4_5_vl_moe", "exaone_moe"),
    *("flex_olmo", "glm4_moe_lite", "glm4v_moe", "hunyuan_v1_moe", "hy_v3", "jamba", "kimi_linear", "laguna"),
    *("lfm2_moe", "mellum", "mimo_v2_flash", "minimax", "mistral4", "phimoe", "qwen3_omni_moe", "qwen3_vl_moe"),
    "solar_open",
}

GATED_SHARED = ("qwen2_moe", "qwen3_5_moe", "qwen3_next")
# Shared experts as wide as a routed one, where the config gives no number.
SHARED_COUNT = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "deepseek_v4", "glm4_moe", "glm_moe_dsa", "llama4"), 1),
    **dict.fromkeys(("deepseek_v2", "ernie4_5_moe"), 2),
}
