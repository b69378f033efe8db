"""Each model family's own experts in Hugging Face transformers, as its eager code computes them."""

from importlib.metadata import version
from typing import Any, cast

import torch
from torch import Tensor

from epgate.subjects.adapters.outside import ARGUMENTS_NOTE, import_problem, imported
from epgate.subjects.kernels.arguments import require, resolved
from epgate.subjects.protocols import Geometry
from epgate.subjects.transports.routes import check_dispatch


class _Family:
    kind = "experts"
    reduction = "bf16_by_expert"
    # torch picks a GEMM by its shape, and promises nothing about a row's bits in another batch.
    limits: dict[str, object] = {"batch_invariant": False}
    package: str  # under transformers.models
    config_class: str
    module_class: str
    # The config's names for E and I.
    sizes = "num_experts", "moe_intermediate_size"
    conventions = "id -1 is passed as id E with weight 0"

    @classmethod
    def unavailable(cls, device: str, world: int, geometry: Geometry) -> str | None:
        return import_problem(lambda: cls.build(geometry), "transformers")

    @classmethod
    def build(cls, geometry: Geometry) -> Any:
        """The library's module without storage: each call lends it the weights."""
        library = imported(f"transformers.models.{cls.package}.modeling_{cls.package}")
        config = getattr(library, cls.config_class)()
        activation = geometry.activation
        stated = {
            **dict(zip(cls.sizes, (geometry.experts, geometry.intermediate), strict=True)),
            "hidden_size": geometry.hidden,
            "swiglu_limit": activation.limit,
            "swiglu_alpha": activation.alpha,
            "_experts_implementation": "eager",
        }
        for name, value in stated.items():
            if value is not None:
                setattr(config, name, value)
        with torch.device("meta"):
            return getattr(library, cls.module_class)(config)

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.geometry, self.device, self.module = geometry, resolved(device), self.build(geometry)

    def forward(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor, **more: Tensor
    ) -> Tensor:
        check_dispatch(self.geometry, self.device, x, expert_ids, weights)
        hidden, inner = self.geometry.hidden, self.geometry.intermediate
        first = inner * (1 + self.geometry.activation.gated)
        shapes = {"w_gate_up": (first, hidden), "w_down": (hidden, inner), "b_gate_up": (first,), "b_down": (hidden,)}
        for name, stack in {"w_gate_up": w_gate_up, "w_down": w_down, **more}.items():
            require(name, stack, torch.bfloat16, (self.geometry.experts, *shapes[name]), self.device)
        lent, arguments = self.parameters(w_gate_up, w_down, more), self.arguments(x, expert_ids, weights)
        out = torch.func.functional_call(self.module, lent, arguments)
        return cast(Tensor, out[0] if isinstance(out, tuple) else out)

    def parameters(self, w_gate_up: Tensor, w_down: Tensor, more: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"gate_up_proj": w_gate_up, "down_proj": w_down}

    def arguments(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        inactive = expert_ids < 0
        return x, expert_ids.masked_fill(inactive, self.geometry.experts), weights.masked_fill(inactive, 0.0)

    def receipt_notes(self) -> list[str]:
        return [f"transformers {version('transformers')}: {self.module_class}, eager", self.conventions, ARGUMENTS_NOTE]


class Qwen35(_Family):
    package, config_class, module_class = "qwen3_5_moe", "Qwen3_5MoeTextConfig", "Qwen3_5MoeExperts"


class DeepSeekV3(_Family):
    package, config_class, module_class = "deepseek_v3", "DeepseekV3Config", "DeepseekV3Experts"
    sizes = "n_routed_experts", "moe_intermediate_size"


class DeepSeekV4(DeepSeekV3):
    activations = ("swiglu-clamp",)
    package, config_class, module_class = "deepseek_v4", "DeepseekV4Config", "DeepseekV4Experts"


class Gemma4(_Family):
    activations = ("geglu",)
    package, config_class, module_class = "gemma4", "Gemma4TextConfig", "Gemma4TextExperts"


class Nemotron(_Family):
    activations = ("relu2",)
    package, config_class, module_class = "nemotron_h", "NemotronHConfig", "NemotronHExperts"
    sizes = "n_routed_experts", "moe_intermediate_size"

    def parameters(self, w_gate_up: Tensor, w_down: Tensor, more: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"up_proj": w_gate_up, "down_proj": w_down}


class GptOss(_Family):
    activations = ("swiglu-oai",)
    features = ("bias",)
    # Its one-hot mask has no class for the id E, which the other families skip.
    limits = {**_Family.limits, "inactive_slots": False}
    package, config_class, module_class = "gpt_oss", "GptOssConfig", "GptOssExperts"
    sizes = "num_local_experts", "intermediate_size"
    conventions = "gate and up are interleaved, and the weights transposed"

    @classmethod
    def unavailable(cls, device: str, world: int, geometry: Geometry) -> str | None:
        return super().unavailable(device, world, geometry) if geometry.bias else "gpt-oss's experts always have biases"

    def parameters(self, w_gate_up: Tensor, w_down: Tensor, more: dict[str, Tensor]) -> dict[str, Tensor]:
        def interleaved(halves: Tensor) -> Tensor:
            return torch.stack(halves.chunk(2, dim=-1), dim=-1).flatten(-2)

        return {
            "gate_up_proj": interleaved(w_gate_up.mT),
            "gate_up_proj_bias": interleaved(more["b_gate_up"]),
            "down_proj": w_down.mT,
            "down_proj_bias": more["b_down"],
        }

    def arguments(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        if (expert_ids < 0).any():
            raise NotImplementedError("gpt-oss's eager experts have no inactive slot")
        return x, expert_ids, weights


class _GivenScores(torch.nn.Module):
    """Stands where Llama 4's router does."""

    scores: Tensor

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return self.scores, None


class _NoSharedExpert(torch.nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x)


class Llama4(_Family):
    """The block is measured, since it is what weighs the input. It runs every expert on every token."""

    reduction = "any_order"
    features = ("weight-on-input",)
    package, config_class, module_class = "llama4", "Llama4TextConfig", "Llama4TextMoe"
    sizes = "num_local_experts", "intermediate_size"
    conventions = "the router is replaced by the given weights as dense BF16 scores, and the shared expert by zeros"

    @classmethod
    def unavailable(cls, device: str, world: int, geometry: Geometry) -> str | None:
        if not geometry.weight_on_input:
            return "Llama 4 always weighs the input; give a Llama 4 --model"
        return super().unavailable(device, world, geometry)

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        super().__init__(geometry, device)
        self.module.router, self.module.shared_expert = _GivenScores(), _NoSharedExpert()

    def parameters(self, w_gate_up: Tensor, w_down: Tensor, more: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"experts.gate_up_proj": w_gate_up.mT, "experts.down_proj": w_down.mT}

    def arguments(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        experts, ordered = self.geometry.experts, expert_ids.sort(dim=1).values
        if ((ordered.diff(dim=1) == 0) & (ordered[:, 1:] >= 0)).any():
            raise NotImplementedError("dense scores cannot name an expert twice")
        places = expert_ids.masked_fill(expert_ids < 0, experts).long()
        scores = weights.new_zeros(len(x), experts + 1).scatter(1, places, weights)
        self.module.router.scores = scores[:, :experts].bfloat16()
        return (x,)
