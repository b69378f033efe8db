"""Routing as SGLang and vLLM save it: recorder dumps, and responses that carry their routed experts."""

import base64
import binascii
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epgate.harness.errors import UsageError
from epgate.harness.inputs.files import shown, whole
from epgate.harness.inputs.tensor_files import load_tensors

_MAP = "last_physical_to_logical_map"
_RAW_TYPES = ("int32", "int16", "uint16", "uint8")


def server_arrays(found: dict[str, Any], experts: int, top_k: int) -> list[tuple[str, Any]]:
    """What a server's dump or response holds, as `routed_experts` or `logical_count`. Other files give nothing."""
    if _MAP in found and isinstance(found.get("records"), list):
        return [_recorded(record, _array(found, _MAP, 2), experts, top_k) for record in found["records"]]
    choices = found["choices"] if isinstance(found.get("choices"), list) else []
    parts = [(found, "prompt_routed_experts"), (found.get("meta_info"), "routed_experts")]
    parts += [(choice, "routed_experts") for choice in choices]
    # Ids that stand alone as a list are no server's, and are read like any other trace.
    if found.get("prompt_routed_experts") is not None or isinstance(found.get("routed_experts"), str):
        parts.append((found, "routed_experts"))
    present = [(part, name) for part, name in parts if isinstance(part, dict) and part.get(name) is not None]
    return [("routed_experts", _decoded(part, name, top_k)) for part, name in present]


def _array(found: object, name: str, axes: int) -> NDArray[np.int64]:
    value = found.get(name) if isinstance(found, dict) else None
    if not (isinstance(value, np.ndarray) and value.ndim == axes and value.size and value.dtype.kind in "iu"):
        raise UsageError(f"in a dump of SGLang's recorder, {name} must be a tensor of integers with {axes} axes")
    return value.astype(np.int64)


def _recorded(record: object, logical: NDArray[np.int64], experts: int, top_k: int) -> tuple[str, Any]:
    """One forward pass. The recorder counts physical experts, which `logical` maps to the model's."""
    if logical.min() < 0 or logical.max() != experts - 1:
        raise UsageError(f"{_MAP} is for {logical.max() + 1} experts, but the model has {experts}")
    layers = np.arange(len(logical))[:, None]
    if isinstance(record, dict) and isinstance(found := record.get("topk_ids_of_layer"), np.ndarray):
        if not found.size:
            return "routed_experts", found
        ids = _array(record, "topk_ids_of_layer", 3)  # [layers, tokens, slots], padded with -1
        if len(ids) != len(logical) or ids.min() < -1 or ids.max() >= logical.shape[1]:
            raise UsageError(f"topk_ids_of_layer does not fit {_MAP}")
        ids = ids if (ids[..., top_k:] >= 0).any() else ids[..., :top_k]
        return "routed_experts", np.where(ids < 0, -1, logical[layers[..., None], ids]).swapaxes(0, 1)
    counts, load = _array(record, "global_physical_count", 2), np.zeros((len(logical), experts), np.int64)
    if counts.shape != logical.shape:
        raise UsageError(f"global_physical_count does not fit {_MAP}")
    np.add.at(load, (layers, logical), counts)
    return "logical_count", load


def _decoded(part: dict[str, Any], name: str, top_k: int) -> Any:
    """Ids [tokens, layers, K] from a list, from vLLM's base64 of a .npy file, or from SGLang's of bare integers."""
    if not isinstance(part[name], str):
        return part[name]
    try:
        data = base64.b64decode(part[name], validate=True)
    except (binascii.Error, ValueError):
        raise UsageError(f"{name} is text, but not base64") from None
    if data.startswith(b"\x93NUMPY"):
        return load_tensors(data, ".npy")
    if (dtype := part.get("routed_experts_dtype", "int32")) not in _RAW_TYPES:
        raise UsageError(f"routed_experts_dtype is {shown(dtype)}, not one of {', '.join(_RAW_TYPES)}")
    # Nothing is routed for the last token that was generated.
    tokens = sum(whole(part.get(count)) or 0 for count in ("prompt_tokens", "completion_tokens")) - 1
    if tokens < 1 or len(data) % (tokens * top_k * np.dtype(dtype).itemsize):
        raise UsageError(
            f"{name} has {len(data):,} bytes, which prompt_tokens and completion_tokens beside it must divide into "
            f"[tokens, layers, {top_k}] of {dtype}"
        )
    return np.frombuffer(data, dtype).reshape(tokens, len(data) // (tokens * top_k * np.dtype(dtype).itemsize), top_k)
