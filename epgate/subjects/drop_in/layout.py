"""Where transformers' MoE blocks keep each of a block's weights, and in which layout."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from epgate.subjects.protocols import Geometry

# A module's names for one tensor, of which it has one, and the tensor.
Offer = tuple[tuple[str, ...], Tensor]

_AS_THEY_ARE = {
    "w_router": ("gate.weight", "router.weight", "router.proj.weight"),
    "router_bias": ("gate.e_score_correction_bias", "router.e_score_correction_bias", "e_score_correction_bias"),
    "logit_bias": ("router.bias", "gate.bias"),
    "expert_scale": ("router.per_expert_scale",),
    "shared_gate": ("shared_expert_gate.weight",),
    "b_down": ("experts.down_proj_bias",),
}
_OLDER = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}  # Mixtral's names


def laid_out(module: nn.Module, geometry: Geometry, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The block's arguments under the module's own names. Raises `ValueError` unless the two hold the same parts."""
    held, found = dict(module.named_parameters()) | dict(module.named_buffers()), {}
    for names, tensor in _offers(module, geometry, given):
        name = next((name for name in names if name in held), None)
        if name is None:
            raise ValueError(f"{type(module).__name__} has no {' or '.join(names)}, which this model's block has")
        if held[name].shape != tensor.shape:
            raise ValueError(f"{name} is {list(held[name].shape)}, where this model's is {list(tensor.shape)}")
        # A module that keeps the correction bias in a narrow type must show what that does.
        found[name] = (tensor.to(held[name].dtype) if tensor.dtype == torch.float32 else tensor).contiguous()
    if spare := [name for name, _ in module.named_parameters() if name not in found]:
        raise ValueError(f"{type(module).__name__} has the parameter {spare[0]}, which this model's block lacks")
    return found


def _offers(module: nn.Module, geometry: Geometry, given: Mapping[str, Tensor]) -> Iterator[Offer]:
    yield from ((names, given[name]) for name, names in _AS_THEY_ARE.items() if name in given)
    if "shared_down" in given:
        yield from _one_expert(
            geometry, given["shared_gate_up"], given["shared_down"], "shared_experts", "shared_expert"
        )
    experts, first, down = getattr(module, "experts", None), given["w_gate_up"], given["w_down"]
    if isinstance(experts, nn.ModuleList):
        for number, pair in enumerate(zip(first, down, strict=True)):
            yield from _one_expert(geometry, *pair, f"experts.{number}")
    else:
        # gpt-oss, the one family with biases, interleaves gate and up. It and Llama 4 store weights transposed.
        interleaved = not getattr(experts, "is_concatenated", not geometry.bias)
        transposed = getattr(experts, "is_transposed", geometry.bias or geometry.weight_on_input)
        first = _interleaved(first) if interleaved else first
        name = "experts.gate_up_proj" if geometry.activation.gated else "experts.up_proj"
        yield (name,), first.mT if transposed else first
        yield ("experts.down_proj",), down.mT if transposed else down
    if (bias := given.get("b_gate_up")) is not None:
        plain = getattr(experts, "is_concatenated", False)
        yield ("experts.gate_up_proj_bias",), bias if plain else _interleaved(bias)


def _one_expert(geometry: Geometry, first: Tensor, down: Tensor, *prefixes: str) -> Iterator[Offer]:
    parts = ("gate_proj", "up_proj") if geometry.activation.gated else ("up_proj",)
    for part, tensor in (*zip(parts, first.chunk(len(parts)), strict=True), ("down_proj", down)):
        yield tuple(f"{prefix}.{name}.weight" for prefix in prefixes for name in (part, _OLDER[part])), tensor


def _interleaved(halves: Tensor) -> Tensor:
    return torch.stack(halves.chunk(2, dim=1), dim=2).flatten(1, 2)
