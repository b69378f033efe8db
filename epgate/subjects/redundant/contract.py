"""The one place that says which expert weights and which settings the redundant-expert adapter takes."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from epgate.subjects.kernels.arguments import require
from epgate.subjects.protocols import Geometry

_LAYOUTS = {
    "up_gate": "CUTLASS loads the up half first",
    "triton": "Triton kernels keep the weights transposed",
    "flashinfer_trtllm": "FlashInfer TRTLLM keeps the weights shuffled into blocks",
    "interleaved": "gate and up rows alternate",
}
_OWNERSHIPS = {
    "mixed": "some experts live on another device",
    "ktep": "KTEP keeps some experts on the CPU",
}
_SETTINGS = {
    "eplb": "EPLB rebalancing would move experts away from the home ranks that the plan copies from",
    "two_batch_overlap": "a second batch in flight would overwrite the slots of the first",
}


@dataclass(frozen=True)
class Traits:
    """What the tensors cannot say of themselves. Only the defaults are supported."""

    quantization: str | None = None
    fused_shared_experts: int = 0
    bias: bool = False
    activation: str = "silu"
    layout: str = "gate_up"
    ownership: str = "home"


def check_traits(traits: Traits) -> None:
    if traits.quantization is not None:
        raise NotImplementedError(f"quantised experts ({traits.quantization}) are not supported, only plain BF16")
    if traits.fused_shared_experts:
        raise NotImplementedError(
            f"fused shared experts ({traits.fused_shared_experts}) are not supported: their rows would be taken for "
            "routed experts or slots; compute them outside this layer"
        )
    if traits.bias is not False and traits.bias is not None:
        raise NotImplementedError("expert bias is not supported: prefetch copies only gate, up and down")
    if traits.activation != "silu":
        raise NotImplementedError(f"the activation {traits.activation!r} is not supported, only 'silu'")
    if traits.layout != "gate_up":
        why = _LAYOUTS.get(traits.layout, "it is unknown")
        raise NotImplementedError(f"the layout {traits.layout!r} is not canonical [Gate, Up] storage: {why}")
    if traits.ownership != "home":
        why = _OWNERSHIPS.get(traits.ownership, "it is unknown")
        raise NotImplementedError(
            f"the ownership {traits.ownership!r} is not supported: {why}, but each must be on its home rank's device"
        )


def check_tensor(name: str, weight: object, shape: tuple[int, ...], device: torch.device) -> None:
    if isinstance(weight, Tensor):
        if weight.is_quantized or weight.element_size() == 1 or not weight.is_floating_point():
            check_traits(Traits(quantization=f"{name} is {weight.dtype}"))
        if weight.dtype != torch.bfloat16:
            raise NotImplementedError(f"{name} is {weight.dtype}: only BF16 weights are supported")
        if weight.device != device:
            raise NotImplementedError(f"{name} is on {weight.device}, not {device}: mixed ownership is not supported")
    require(name, weight, torch.bfloat16, shape, device)
    # Where two sizes are equal, only the strides show a transposed layout.
    if isinstance(weight, Tensor) and not weight.is_contiguous():
        raise ValueError(f"{name} has strides {list(weight.stride())}, required contiguous [Gate, Up] storage")


def check_weights(
    w_gate_up: Tensor, w_down: Tensor, traits: Traits, geometry: Geometry, world: int, device: torch.device
) -> None:
    """Refuse all but this rank's E/R experts as contiguous BF16 [L,2I,H], gate half first, and [L,H,I]."""
    check_traits(traits)
    local, hidden, intermediate = geometry.experts // world, geometry.hidden, geometry.intermediate
    check_tensor("w_gate_up", w_gate_up, (local, 2 * intermediate, hidden), device)
    check_tensor("w_down", w_down, (local, hidden, intermediate), device)


def check_settings(settings: Mapping[str, object]) -> None:
    """Refuse a setting that this transport does not have, so that one meant for another cannot divert it."""
    for name, value in settings.items():
        if name not in _SETTINGS:
            raise TypeError(f"{name!r} is no setting of this transport, which takes only 'slots' and 'padding'")
        if value:
            raise NotImplementedError(f"{name} is not supported: {_SETTINGS[name]}")
