import json
import re
import subprocess
import sys
from dataclasses import astuple
from pathlib import Path

import pytest

from epgate.harness.errors import UsageError
from epgate.harness.inputs import models
from epgate.harness.inputs.models import PRESETS, read_model

SHAPE = (96, 16, 4, 40)
MIXTRAL = {
    "model_type": "mixtral",
    "hidden_size": 96,
    "num_local_experts": 16,
    "num_experts_per_tok": 4,
    "intermediate_size": 40,
}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "hidden_size": 96,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "intermediate_size": 999,
    "moe_intermediate_size": 40,
}
VISION = {"hidden_size": 7, "intermediate_size": 9, "num_experts": 3}


def without(config, *names):
    return {name: value for name, value in config.items() if name not in names}


@pytest.fixture
def read(tmp_path):
    def read(config):
        (tmp_path / "config.json").write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        return read_model("config.json", tmp_path).shape

    return read


@pytest.mark.parametrize(
    ("text", "name", "shape"),
    [
        ("qwen3.5-397b", "qwen3.5-397b", (4096, 512, 10, 1024)),
        ("Qwen3.5-397B-A17B", "qwen3.5-397b", (4096, 512, 10, 1024)),
        ("DeepSeek_V3", "deepseek-v3", (7168, 256, 8, 2048)),
        ("Kimi-K2-Instruct", "kimi-k2", (7168, 384, 8, 2048)),
        ("qwen3", "qwen3-30b", (2048, 128, 8, 768)),
        ("gpt-oss", "gpt-oss-120b", (2880, 128, 4, 2880)),
        ("Mixtral", "mixtral-8x7b", (4096, 8, 2, 14336)),
        ("granite-3.0-1b", "granite-3.0-1b", (1024, 32, 8, 512)),
    ],
)
def test_presets_answer_to_their_usual_names(text, name, shape, tmp_path):
    assert astuple(read_model(text, tmp_path))[:5] == (name, *shape)


def test_no_alias_hides_a_preset(tmp_path):
    assert {name: read_model(name, tmp_path) for name in PRESETS} == PRESETS


@pytest.mark.parametrize("text", ["deepsek-v3", "missing/deepseek-v3", "deepseek-v3.json"])
def test_a_typo_or_missing_path_gets_a_suggestion_and_no_model(text, tmp_path):
    with pytest.raises(UsageError, match=r"Did you mean deepseek-v3\?"):
        read_model(text, tmp_path)


@pytest.mark.parametrize("text", ["", "x" * 5000, "a\0b"], ids=["empty", "long", "nul"])
def test_a_name_that_is_no_path_is_refused(text, tmp_path):
    with pytest.raises(UsageError, match="no preset"):
        read_model(text, tmp_path)


FAMILIES = {
    "mixtral": MIXTRAL,
    "deepseek": DEEPSEEK,
    "no family and one width": without(MIXTRAL, "model_type"),
    "sampling top_k": MIXTRAL | {"top_k": 50},
    "two names that agree": MIXTRAL | {"experts_per_token": 4, "num_experts": None},
    "floats": MIXTRAL | {"hidden_size": 96.0, "num_local_experts": 1.6e1},
    "nested": {"hidden_size": 5, "vision_config": VISION, "text_config": DEEPSEEK},
    "omni": {
        "talker_config": {"text_config": DEEPSEEK | {"hidden_size": 8}},
        "thinker_config": {"text_config": DEEPSEEK},
    },
    "llama4": {"text_config": MIXTRAL | {"model_type": "llama4_text", "intermediate_size_mlp": 80}},
    "dbrx": {
        "model_type": "dbrx",
        "d_model": 96,
        "ffn_config": {
            "model_type": "",
            "hidden_size": 6,
            "ffn_hidden_size": 40,
            "moe_num_experts": 16,
            "moe_top_k": 4,
        },
    },
    "lists by layer": without(DEEPSEEK, "num_experts_per_tok") | {"moe_topk": [0, 4, 4], "n_routed_experts": [16] * 3},
    "text and vision lists": {
        "text_config": DEEPSEEK | {"model_type": "ernie4_5_vl_moe_text", "moe_intermediate_size": [40, 8]}
    },
    "longcat": without(DEEPSEEK, "moe_intermediate_size") | {"expert_ffn_hidden_size": 40, "zero_expert_num": 8},
    "the dense width has its own name": MIXTRAL | {"model_type": "new", "dense_intermediate_size": 999},
    "latent": DEEPSEEK | {"hidden_size": 384, "moe_latent_size": 96},
    "no latent": DEEPSEEK | {"moe_latent_size": None},
    "switch": {"model_type": "switch_transformers", "d_model": 96, "num_experts": 16, "d_ff": 40, "moe_k": 4},
    "a plan's geometry": {"hidden": 96, "experts": 16, "top_k": 4, "intermediate": 40},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_families(read, family):
    assert read(FAMILIES[family]) == SHAPE


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends(read, encoding):
    text = json.dumps(MIXTRAL | {"note": "café"}, indent=1, ensure_ascii=False)
    assert read(f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding)) == SHAPE


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (without(MIXTRAL, "num_local_experts"), "dense model.*num_experts is missing"),
        ({"text_config": without(MIXTRAL, "num_local_experts"), "vision_config": VISION}, "dense model"),
        (MIXTRAL | {"num_local_experts": 1, "num_experts_per_tok": 1}, "dense model.*num_local_experts is 1"),
        (MIXTRAL | {"num_local_experts": 0}, "dense model.*num_local_experts is 0"),
        (DEEPSEEK | {"enable_moe_block": False}, "dense model: enable_moe_block"),
        (without(MIXTRAL, "num_experts_per_tok") | {"top_k": 4}, "num_experts_per_tok is missing"),
        (without(MIXTRAL, "hidden_size"), "hidden_size is missing"),
        (without(MIXTRAL, "intermediate_size"), "intermediate_size is missing"),
        (without(DEEPSEEK, "moe_intermediate_size"), "moe_intermediate_size is missing.*dense MLP"),
        (without(DEEPSEEK, "moe_intermediate_size", "model_type"), "moe_intermediate_size is missing"),
        (MIXTRAL | {"model_type": "qwen3_moe"}, "moe_intermediate_size is missing"),
        (MIXTRAL | {"model_type": "new", "routed_ffn_dim": 8}, "moe_intermediate_size is missing"),
        (DEEPSEEK | {"moe_intermediate_size": None}, "moe_intermediate_size is null"),
        (DEEPSEEK | {"moe_hidden_size": 48}, "moe_hidden_size"),
        (MIXTRAL | {"num_experts": 8}, "num_experts is 8, but num_local_experts is 16"),
        ({"num_experts": 8, "text_config": MIXTRAL}, "num_experts is 8 in one section"),
        (MIXTRAL | {"num_experts_per_tok": [4, 2]}, "num_experts_per_tok differs between layers"),
        (MIXTRAL | {"num_experts_per_tok": 17}, "num_experts_per_tok is 17.*only 16"),
        *[(MIXTRAL | {"hidden_size": bad}, "hidden_size must be") for bad in (-1, 1.5, True, "9", float("nan"), 1e30)],
        ([MIXTRAL], "JSON object"),
        (b'{"num_experts": 8, "num_experts": 16}', "'num_experts' is given twice"),
        (b'{\n"hidden_size": 96,\n}', "not valid JSON.*comma"),
        (b"\n// mine\n{}", "line 2, column 1: not valid JSON.*no comments"),
        (b" \r\n", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_refusals_name_the_file_and_the_field(read, config, message):
    with pytest.raises(UsageError, match=f"config.json: .*{message}"):
        read(config)


def test_a_folder_is_read_by_its_config(tmp_path):
    with pytest.raises(UsageError, match=r"config\.json: No such file"):
        read_model(str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps(MIXTRAL))
    assert astuple(read_model(str(tmp_path)))[:5] == ("config.json", *SHAPE)


def test_a_folder_named_like_a_preset(tmp_path):
    (tmp_path / "mixtral").mkdir()
    assert read_model("mixtral", tmp_path) == PRESETS["mixtral-8x7b"]
    (tmp_path / "mixtral/config.json").write_text(json.dumps(MIXTRAL))
    with pytest.raises(UsageError, match="both a preset and"):
        read_model("mixtral", tmp_path)
    assert read_model("./mixtral", tmp_path).hidden == 96


def test_size_limit(read, monkeypatch):
    monkeypatch.setattr(models, "MAX_CONFIG_BYTES", 10)
    with pytest.raises(UsageError, match="limit"):
        read(MIXTRAL)


def test_models_need_neither_torch_nor_numpy():
    code = "import sys, epgate.harness.inputs.models; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_manual_lists_the_presets(tmp_path):
    page = (Path(__file__).parents[2] / "docs/inputs.md").read_text()
    rows = re.findall(r"^\| `(\S+)` \| (\d+) \| (\d+) \| (\d+) \| (\d+) \|(.*)\|$", page, re.MULTILINE)
    assert [(name, *map(int, shape)) for name, *shape, _ in rows] == [astuple(model)[:5] for model in PRESETS.values()]
    for name, *_, aliases in rows:
        assert all(read_model(alias, tmp_path).name == name for alias in re.findall("`(.+?)`", aliases))
