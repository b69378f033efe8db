"""The format of a checkpoint's expert weights, from its `quantization_config`."""

import re

from epgate.harness.errors import UsageError
from epgate.harness.inputs.files import shown
from epgate.harness.inputs.model_config import Fields
from epgate.subjects.protocols import unknown_form

_MODELOPT = {
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
    "MXFP8": "mxfp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8-channel",
}
# The type, bits and extent of a scale in compressed-tensors, with the type and bits of the activations.
_COMPRESSED: list[tuple[tuple[object, ...], str]] = [
    (("float", 8, [128, 128], "float", 8), "fp8-block"),
    (("float", 8, "channel", "float", 8), "fp8-channel"),
    (("float", 8, 32, "float", 8), "mxfp8"),
    (("float", 4, 32, None, None), "mxfp4"),
    (("float", 4, 32, "float", 4), "mxfp4"),
    (("float", 4, 32, "float", 8), "mxfp4-fp8"),
    (("float", 4, 16, None, None), "nvfp4"),
    (("float", 4, 16, "float", 4), "nvfp4"),
    (("int", 4, 32, None, None), "int4"),
]


def format_of(config: Fields, fields: Fields, family: str) -> str:
    """`fields` are the language model's, which may be a section of `config`."""
    stated = _section(fields, "quantization_config") or _section(config, "quantization_config")
    if not stated:
        return "bf16"
    method = stated.get("quant_method")
    if method == "fp8":
        return _fp8(stated, config.get("expert_dtype", fields.get("expert_dtype", family == "deepseek_v4" and "fp4")))
    if method in ("mxfp4", "mxfp8"):
        return str(method)
    if method == "compressed-tensors":
        named = _section(stated, "config_groups")
        groups = [_section(named, name) for name in named]
        # Attention is often stored in another format than the experts.
        own = [group for group in groups if re.search(r"(?<!shared_)experts", str(group.get("targets")))]
        found = {_compressed(group) for group in own or groups}
        return found.pop() if len(found) == 1 else unknown_form(f"{len(found)} kinds of config_groups")
    if method in ("modelopt", None) and (algorithm := stated.get("quant_algo")):
        return _MODELOPT.get(str(algorithm)) or unknown_form(f"quant_algo is {shown(algorithm)}")
    return unknown_form(f"quant_method is {shown(method)}")


def _fp8(stated: Fields, expert_dtype: object) -> str:
    if expert_dtype and expert_dtype != "fp8":
        return "mxfp4-fp8" if expert_dtype == "fp4" else unknown_form(f"expert_dtype is {shown(expert_dtype)}")
    for key, known in (("weight_block_size", [128, 128]), ("fmt", "e4m3"), ("activation_scheme", "dynamic")):
        if (value := stated.get(key, None if key == "weight_block_size" else known)) != known:
            return unknown_form(f"fp8 whose {key} is {shown(value)}")
    return "fp8-block"


def _compressed(group: Fields) -> str:
    weights, inputs = _section(group, "weights"), _section(group, "input_activations")
    extent = weights.get("block_structure") or weights.get("group_size") or weights.get("strategy")
    found = weights.get("type"), weights.get("num_bits"), extent, inputs.get("type"), inputs.get("num_bits")
    name = next((name for known, name in _COMPRESSED if known == found), None)
    regular = weights.get("symmetric", True) is True and weights.get("actorder") in (None, False, "weight", "static")
    if name and regular and (name != "fp8-channel" or inputs.get("strategy") == "token"):
        return name
    return unknown_form(f"compressed-tensors of type {shown(found[0])} in {shown(found[1])} bits, by {shown(extent)}")


def _section(fields: Fields, key: str) -> Fields:
    if not isinstance(section := fields.get(key), dict | None):
        raise UsageError(f"{shown(key)} must be a JSON object, not {shown(section)}")
    return section or {}
