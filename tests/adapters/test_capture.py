"""The manual's hook on real transformers models, with the weights from the checkpoint that the library writes."""

import os

import pytest
import torch

from epgate.harness.provenance.spec import load, parse
from epgate.subjects.faults.blocks import PlainBlock
from tests.capture.conftest import judged, planned  # noqa: F401 (fixtures)
from tests.harness.test_manual import blocks

pytestmark = pytest.mark.skipif("EPGATE_THIRD_PARTY" not in os.environ, reason="run by .ci/adapters")

SIZES = {
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "vocab_size": 50,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32}
MODELS = {
    "qwen3": ("qwen3_moe", {"num_experts": 8, "moe_intermediate_size": 32, "norm_topk_prob": True}),
    "deepseek-v3": (
        "deepseek_v3",
        {"n_routed_experts": 8, "moe_intermediate_size": 32, "n_group": 2, "topk_group": 1, "q_lora_rank": 16},
    ),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 8}),
}


@pytest.mark.parametrize("family", MODELS)
def test_the_hook_saves_a_file_that_is_judged(judged, tmp_path, monkeypatch, family):  # noqa: F811
    from transformers import AutoConfig, AutoModelForCausalLM

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    config = AutoConfig.for_model(MODELS[family][0], **SIZES, **HEADS, **MODELS[family][1])
    model, outputs = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval(), []
    block = model.model.layers[3].mlp
    for name, parameter in block.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.5)
    model.save_pretrained("checkpoint", max_shard_size="200KB")
    block.register_forward_hook(lambda module, given, out: outputs.append(out[0] if isinstance(out, tuple) else out))
    exec(blocks("captures.md", "python")[0], {"model": model, "input_ids": torch.randint(50, (2, 20))})

    class Recording(PlainBlock):
        def forward(self, *given, **more):
            outputs.append(super().forward(*given, **more))
            return outputs[-1]

    # epgate's own block gives the model's output only if each weight was read as the model means it.
    torch.save(torch.load("layer3.pt") | block.state_dict(), "whole.pt")
    for file, options in (
        ("layer3.pt", {"checkpoint": "checkpoint"}),
        ("whole.pt", {"model": "checkpoint/config.json"}),
    ):
        assert not judged(Recording, tmp_path / file, gates=["forward"], **options)
        real, ours = outputs[0].flatten(0, 1).float(), outputs[-1].float()
        assert ((ours - real).norm(dim=1) / real.norm(dim=1)).median() < 0.02
    experts = "transformers-eager" if family == "qwen3" else f"transformers-{family}-experts"
    for name in (experts, f"transformers-{family}-router", f"transformers-{family}-block"):
        assert not judged(load(parse(name)), tmp_path / "layer3.pt", checkpoint="checkpoint"), name
