"""The routers of Hugging Face transformers. Each is given the logits as its tokens, and the identity as its weight."""

from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn

from epgate.subjects.adapters.outside import import_problem, imported
from epgate.subjects.drop_in.config import config_for
from epgate.subjects.protocols import Geometry

_SHAPES = "the adapter, not the library, refuses wrong shapes"


def library_class(family: str, name: str) -> Any:
    return getattr(imported(f"transformers.models.{family}.modeling_{family}"), name)


def without_input_norm(router: Any) -> Any:
    """Gemma 4 norms and scales the token first, which belongs to neither a router nor a block here."""
    del router.scale
    router.norm, router.scale, router.scalar_root_size = nn.Identity(), 1.0, 1.0
    return router


class Qwen3:
    kind = "router"
    # On the CPU, torch computes the last few elements of a tensor with other instructions than the rest.
    limits = {"batch_invariant": False}
    family, name = "qwen3_moe", "Qwen3MoeTopKRouter"
    # The parts of a recipe that the class does not read from its config.
    fixed: dict[str, object] = {"scoring": "softmax", "bias": False, "scale": 1.0, "groups": 1}

    @classmethod
    def unavailable(cls, device: str, world: int, geometry: Geometry) -> str | None:
        return import_problem(lambda: library_class(cls.family, cls.name), "transformers")

    @classmethod
    def admit(cls, geometry: Geometry) -> None:
        for part, value in cls.fixed.items():
            if getattr(geometry.router, part) != value:
                raise NotImplementedError(f"{cls.name} has {part} {value}, not {getattr(geometry.router, part)}")

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.admit(geometry)
        self.top_k, self.experts = geometry.top_k, geometry.experts
        config = config_for(replace(geometry, hidden=geometry.experts), {})
        self.module = library_class(self.family, self.name)(config).to(device).requires_grad_(False)
        for name, parameter in self.module.named_parameters():
            if name.endswith("weight"):
                nn.init.eye_(parameter)

    def route(self, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        if bias is not None:
            self.module.e_score_correction_bias = bias
        _, weights, ids = self.call(logits)
        return ids, weights

    def call(self, logits: Tensor) -> Any:
        if logits.shape[1:] != (self.experts,):  # the library would reshape them, as it does tokens
            raise ValueError(f"the logits are {list(logits.shape)}, not [T,{self.experts}]")
        return self.module(logits)

    def receipt_notes(self) -> list[str]:
        return [f"transformers {version('transformers')}: {self.name}, with the identity as its weight", _SHAPES]


class Qwen35(Qwen3):
    family, name = "qwen3_5_moe", "Qwen3_5MoeTopKRouter"
    fixed = {**Qwen3.fixed, "renormalise": True}


class DeepSeekV3(Qwen3):
    family, name = "deepseek_v3", "DeepseekV3TopkRouter"
    fixed = {"scoring": "sigmoid", "bias": True}

    @classmethod
    def admit(cls, geometry: Geometry) -> None:
        super().admit(geometry)
        router = geometry.router
        if geometry.experts < 2 * router.groups or (router.groups > 1 and router.group_score != "top2"):
            raise NotImplementedError(f"{cls.name} ranks each group by its two best experts")


class Nemotron(DeepSeekV3):
    family, name = "nemotron_h", "NemotronHTopkRouter"


class DeepSeekV4(Qwen3):
    family, name = "deepseek_v4", "DeepseekV4TopKRouter"
    fixed = {"scoring": "sqrtsoftplus", "bias": True, "renormalise": True, "groups": 1}


class GptOss(Qwen3):
    family, name = "gpt_oss", "GptOssTopKRouter"
    fixed = {**Qwen3.fixed, "scoring": "topk-softmax"}


class Gemma4(Qwen35):
    family, name = "gemma4", "Gemma4TextRouter"

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        super().__init__(geometry, device)
        without_input_norm(self.module)


class Llama4(Qwen3):
    family, name = "llama4", "Llama4Router"
    fixed = {**Qwen3.fixed, "scoring": "topk-sigmoid", "renormalise": False}

    def route(self, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        scores, _ = self.call(logits)
        # It gives only scores [T,E]. Where a chosen one has underflowed, the logits say which it was.
        ids = logits.detach().masked_fill(scores != 0, torch.inf).topk(self.top_k).indices
        return ids, scores.gather(1, ids)
