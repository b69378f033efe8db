import json

import pytest
import torch
from safetensors.torch import save_file

from epgate.subjects.protocols import REFUSALS, Geometry
from epgate.subjects.redundant.checkpoint import read_experts

# H = I, so no shape gives away which projection is which, and 11 experts, so that "1" is a prefix of "10".
GEOMETRY = Geometry(hidden=4, experts=11, top_k=2, intermediate=4, max_tokens=3)
PREFIX = "model.layers.1.mlp.experts"
NAMES = ("gate_proj", "up_proj", "down_proj")


def distinct(layer, expert, projection):
    """No two elements of a checkpoint have the same bits."""
    first = 0x3000 + 16 * (3 * (16 * layer + expert) + projection)
    return torch.arange(first, first + 16, dtype=torch.int16).view(torch.bfloat16).view(4, 4)


def tensors(names=NAMES):
    return {
        f"model.layers.{layer}.mlp.experts.{expert}.{name}.weight": distinct(layer, expert, projection)
        for layer in (1, 10)
        for expert in range(11)
        for projection, name in enumerate(names)
    }


@pytest.mark.parametrize("names", [NAMES, ("w1", "w3", "w2")])
@pytest.mark.parametrize("form", ["file", "shards", "index"])
def test_every_element_lands_in_its_place(tmp_path, names, form):
    items = list(tensors(names).items())
    shards = {"a.safetensors": items} if form == "file" else {"a.safetensors": items[::2], "b.safetensors": items[1::2]}
    for file, part in shards.items():
        save_file(dict(part), tmp_path / file)
    if form == "index":
        save_file(dict(items), tmp_path / "consolidated.safetensors")
        weight_map = {name: file for file, part in shards.items() for name, _ in part}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    w_gate_up, w_down = read_experts(
        tmp_path / "a.safetensors" if form == "file" else tmp_path, PREFIX, GEOMETRY, [10, 1]
    )
    for row, expert in enumerate([10, 1]):
        for projection, got in enumerate((w_gate_up[row, :4], w_gate_up[row, 4:], w_down[row])):
            assert torch.equal(got, distinct(1, expert, projection))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("0.up_proj.weight", None, "has no tensor .*0.up_proj.weight"),
        ("0.up_proj.weight", torch.zeros(4, 4), "only BF16"),
        ("0.up_proj.weight", torch.zeros(4, 4, dtype=torch.float8_e4m3fn), "quantised"),
        ("0.down_proj.weight", torch.zeros(2, 8, dtype=torch.bfloat16), r"shape \[2, 8\]"),
        ("7.up_proj.weight_scale_inv", torch.ones(1), "quantised.*weight_scale_inv"),
        ("7.up_proj.bias", torch.ones(4), "expert bias"),
        ("11.up_proj.weight", torch.ones(4), "holds 12 experts.*fused shared"),
        ("7.gate_up_proj.weight", torch.ones(4), "projections"),
        ("gate_up_proj", torch.ones(4), "fused tensors"),
    ],
)
def test_other_tensors_are_refused(tmp_path, name, value, cause):
    changed = {**tensors(), f"{PREFIX}.{name}": value}
    save_file({key: tensor for key, tensor in changed.items() if tensor is not None}, tmp_path / "model.safetensors")
    with pytest.raises(REFUSALS, match=cause):
        read_experts(tmp_path, PREFIX, GEOMETRY, [0])


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("config.json", '{"text_config": {"hidden_act": "gelu"}}', "activation 'gelu'"),
        ("config.json", '{"quantization_config": {"bits": 4}}', "quantised"),
        ("config.json", "[", "no readable JSON"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../other.safetensors"}}', "no file of its own folder"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "absent.safetensors"}}', "no readable safetensors"),
        ("other.safetensors", "junk", "no readable safetensors"),
    ],
)
def test_other_files_are_refused(tmp_path, file, text, cause):
    save_file(tensors(), tmp_path / "model.safetensors")
    (tmp_path / file).write_text(text)
    with pytest.raises(REFUSALS, match=cause):
        read_experts(tmp_path, PREFIX, GEOMETRY, [0])


def test_a_wrong_prefix_is_named(tmp_path):
    save_file(tensors(), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"starts with 'layers\.1\.'"):
        read_experts(tmp_path, "layers.1", GEOMETRY, [0])
