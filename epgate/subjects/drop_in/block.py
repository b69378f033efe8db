"""A `block` made from a module class: it is built from the model's config, and lent the weights of each call."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from epgate.subjects.declaration import BIAS, EXPERT_SCALE, LOGIT_BIAS, WEIGHT_ON_INPUT
from epgate.subjects.drop_in.config import config_for, constructor_arguments
from epgate.subjects.drop_in.layout import laid_out
from epgate.subjects.protocols import ACTIVATIONS, Geometry, block_shapes


class DropIn:
    """The module is held to the model's whole form, so everything is declared."""

    kind = "block"
    activations: tuple[str, ...] = ACTIVATIONS
    features: tuple[str, ...] = (BIAS, WEIGHT_ON_INPUT, LOGIT_BIAS, EXPERT_SCALE)
    # torch picks a GEMM by its shape, and promises nothing about a row's bits in another batch.
    limits: dict[str, object] = {"batch_invariant": False}
    module_class: type[nn.Module]
    config: Mapping[str, Any] = {}

    def __init__(self, geometry: Geometry, device: torch.device, **options: Any) -> None:
        self.geometry, self.shapes = geometry, block_shapes(geometry)
        config = config_for(geometry, self.config)
        # Without storage at first, since its own weights would double the memory and never be read.
        with torch.device("meta"):
            self.module = self.build(config, **options)
            lent = laid_out(self.module, geometry, {name: torch.empty(shape) for name, shape in self.shapes.items()})
        if _has_other_tensors(self.module, lent):
            with torch.device(device):
                self.module = self.build(config, **options)

    def build(self, config: Any, **options: Any) -> nn.Module:
        return self.module_class(*constructor_arguments(self.module_class, config), **options)

    def forward(self, x: Tensor, w_router: Tensor, w_gate_up: Tensor, w_down: Tensor, **more: Tensor) -> Tensor:
        given = {"w_router": w_router, "w_gate_up": w_gate_up, "w_down": w_down, **more}
        for name, tensor in {"x": x, **given}.items():
            shape = self.shapes.get(name, (len(x), self.geometry.hidden))
            dtype = torch.float32 if name == "router_bias" else torch.bfloat16
            if (tensor.shape, tensor.dtype) != (shape, dtype):
                raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}, not {dtype} {list(shape)}")
        self.module.train(any(tensor.requires_grad for tensor in (x, *given.values())))
        lent = laid_out(self.module, self.geometry, given)
        result = torch.func.functional_call(self.module, lent, (x.contiguous()[None],))
        out = result[0] if isinstance(result, tuple) else result
        return cast(Tensor, out[0] if out.shape == (1, *x.shape) else out)

    def receipt_notes(self) -> list[str]:
        name = type(self.module).__name__
        return [
            f"{name} was built from the config; epgate refuses wrong shapes for it, and makes its inputs contiguous"
        ]


def is_drop_in(subject: type) -> bool:
    return issubclass(subject, nn.Module) and not hasattr(subject, "kind")


def as_block(module: type, config: Mapping[str, Any]) -> type:
    """The module's own `limits` and `unavailable` count, if it has them."""
    limits = getattr(module, "limits", {})
    members = {
        "module_class": module,
        "config": config,
        "limits": {**DropIn.limits, **limits} if isinstance(limits, Mapping) else limits,
        "unavailable": staticmethod(getattr(module, "unavailable", lambda *setting: None)),
    }
    return type(module.__name__, (DropIn,), members)


def _has_other_tensors(module: nn.Module, lent: Mapping[str, Tensor]) -> bool:
    plain = (value for part in module.modules() for value in vars(part).values())
    return any(name not in lent for name, _ in module.named_buffers()) or any(map(torch.is_tensor, plain))
