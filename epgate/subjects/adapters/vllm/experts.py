"""vLLM's `fused_experts`."""

from typing import Any

import torch
from torch import Tensor

from epgate.subjects.adapters.expert_arguments import CHECKS_NOTE, require_experts, require_tokens
from epgate.subjects.adapters.outside import cuda_import_problem
from epgate.subjects.adapters.vllm.library import BLOCK, FP8_LIMITS, interleaved, moe, release
from epgate.subjects.kernels.arguments import resolved
from epgate.subjects.protocols import Activation, Geometry

# The function takes no constants, so these are the only ones.
_ACTIVATIONS = {
    Activation("swiglu"): "silu",
    Activation("swiglu-clamp-after", limit=7.0): "swiglustep",
    Activation("swiglu-oai", limit=7.0, alpha=1.702): "swigluoai",
    Activation("geglu"): "gelu_tanh",
    Activation("relu2"): "relu2_no_mul",
}


def _form_problem(geometry: Geometry) -> str | None:
    if geometry.activation not in _ACTIVATIONS:
        return "fused_experts has its constants built in: a limit of 7, and an alpha of 1.702"
    if geometry.activation.name == "swiglu-oai" and geometry.format == "fp8-block":
        return "fused_experts wants swiglu-oai's gate and up rows interleaved, which their blocks' scales rule out"
    if geometry.bias and geometry.format == "int4":
        return "fused_experts has no biases in INT4"
    return None


class FusedExperts:
    kind = "experts"
    activations = tuple(activation.name for activation in _ACTIVATIONS)
    formats = ("bf16", "fp8-block", "fp8-channel", "int4")
    features = ("bias", "weight-on-input", "expert-map", "cuda-graph")
    # It chooses its tiles by the number of tokens. Without an expert map, an id of -1 adds stale memory to its token.
    limits = {
        "devices": ("cuda",),
        "backward": False,
        "batch_invariant": False,
        "inactive_slots": False,
        "max_experts": 992,
    }
    format_limits = {**FP8_LIMITS, "int4": {**FP8_LIMITS["fp8-block"], "deterministic": False}}
    lowest_id = 0

    @staticmethod
    def unavailable(device: str, world: int, geometry: Geometry) -> str | None:
        return _form_problem(geometry) or cuda_import_problem(device, moe)

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        if problem := _form_problem(geometry):
            raise NotImplementedError(problem)
        self.geometry, self.device = geometry, resolved(device)
        self.activation = moe().MoEActivation(_ACTIVATIONS[geometry.activation])

    def forward(
        self,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        w_gate_up: Tensor,
        w_down: Tensor,
        expert_map: Tensor | None = None,
        **more: Tensor,
    ) -> Tensor:
        geometry, held = self.geometry, {"w_gate_up": w_gate_up, "w_down": w_down, **more}
        experts = geometry.experts if expert_map is None else len(expert_map)
        require_tokens(geometry, self.device, x, expert_ids, weights, range(self.lowest_id, experts))
        require_experts(geometry, self.device, geometry.experts, **held)
        if geometry.activation.name == "swiglu-oai":
            held |= {name: interleaved(tensor) for name, tensor in held.items() if name.endswith("gate_up")}
        if geometry.format == "int4":  # the same nibbles, two to a byte
            held |= {name: held[name].view(torch.uint8) for name in ("w_gate_up", "w_down")}
        out: Tensor = moe().fused_experts(
            x,
            held["w_gate_up"],
            held["w_down"],
            weights,
            expert_ids.int(),
            activation=self.activation,
            apply_router_weight_on_input=geometry.weight_on_input,
            global_num_experts=experts,
            expert_map=expert_map,
            quant_config=self._quant_config(held),
        )
        return out

    def _quant_config(self, held: dict[str, Tensor]) -> Any:
        config = moe("config")
        biases = {"w1_bias": held.get("b_gate_up"), "w2_bias": held.get("b_down")}
        if self.geometry.format == "bf16":
            return config.biased_moe_quant_config(**biases)
        scales = held["s_gate_up"], held["s_down"]
        if self.geometry.format == "int4":
            return config.int4_w4a16_moe_quant_config(*scales, block_shape=[0, 32])
        if self.geometry.format == "fp8-block":
            return config.fp8_w8a8_moe_quant_config(*scales, **biases, block_shape=BLOCK)
        return config.fp8_w8a8_moe_quant_config(*scales, **biases, per_act_token_quant=True, per_out_ch_quant=True)

    def receipt_notes(self) -> list[str]:
        return [f"{release()}: fused_experts", CHECKS_NOTE]
