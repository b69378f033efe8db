"""The MoE blocks of Hugging Face transformers, with their eager experts."""

from importlib.metadata import version
from typing import Any, cast

import torch
from torch import Tensor, nn

from epgate.subjects.adapters import transformers_routers as routers
from epgate.subjects.drop_in.block import DropIn
from epgate.subjects.drop_in.config import constructor_arguments
from epgate.subjects.protocols import Geometry


class Qwen3(DropIn):
    activations: tuple[str, ...] = ("swiglu",)
    router: type[routers.Qwen3] = routers.Qwen3
    name = "Qwen3MoeSparseMoeBlock"

    @classmethod
    def unavailable(cls, device: str, world: int, geometry: Geometry) -> str | None:
        return cls.router.unavailable(device, world, geometry)

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.router.admit(geometry)
        if geometry.weight_on_input != (self.router is routers.Llama4):
            raise NotImplementedError("Llama 4's block weighs an expert's input, and every other its output")
        super().__init__(geometry, device)

    def build(self, config: Any, **options: Any) -> nn.Module:
        block = routers.library_class(self.router.family, self.name)
        return cast(nn.Module, block(*constructor_arguments(block, config)))

    def receipt_notes(self) -> list[str]:
        return [f"transformers {version('transformers')}: {self.name}", *super().receipt_notes()]


class Qwen35(Qwen3):
    router, name = routers.Qwen35, "Qwen3_5MoeSparseMoeBlock"


class DeepSeekV3(Qwen3):
    router, name = routers.DeepSeekV3, "DeepseekV3MoE"


class DeepSeekV4(Qwen3):
    activations = ("swiglu-clamp",)
    router, name = routers.DeepSeekV4, "DeepseekV4SparseMoeBlock"


class GptOss(Qwen3):
    activations = ("swiglu-oai",)
    router, name = routers.GptOss, "GptOssMLP"


class Nemotron(Qwen3):
    activations = ("relu2",)
    router, name = routers.Nemotron, "NemotronHMoE"


class Llama4(Qwen3):
    router, name = routers.Llama4, "Llama4TextMoe"


class _Gemma4Moe(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.router = routers.without_input_norm(routers.library_class("gemma4", "Gemma4TextRouter")(config))
        self.experts = routers.library_class("gemma4", "Gemma4TextExperts")(config)

    def forward(self, tokens: Tensor) -> Tensor:
        _, weights, ids = self.router(tokens[0])
        return cast(Tensor, self.experts(tokens[0], ids, weights))


class Gemma4(Qwen3):
    """The library has no block for it: its decoder layer calls the router and the experts, between norms."""

    activations = ("geglu",)
    router, name = routers.Gemma4, "Gemma4TextRouter and Gemma4TextExperts, without the norms"

    def build(self, config: Any, **options: Any) -> nn.Module:
        return _Gemma4Moe(config)
