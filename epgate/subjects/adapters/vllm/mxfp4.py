"""The kernels that vLLM serves gpt-oss with on Hopper: `matmul_ogs` from `triton_kernels`, on swizzled MXFP4."""

from typing import Any

import torch
from torch import Tensor

from epgate.subjects.adapters.expert_arguments import CHECKS_NOTE, require_experts, require_tokens
from epgate.subjects.adapters.outside import cuda_import_problem
from epgate.subjects.adapters.vllm.library import interleaved, moe, moe_config, release, start_workspace
from epgate.subjects.kernels.arguments import resolved
from epgate.subjects.protocols import Activation, Geometry

_GPT_OSS = Activation("swiglu-oai", limit=7.0, alpha=1.702)


def _experts() -> Any:
    return moe("experts.gpt_oss_triton_kernels_moe").OAITritonExperts


def _form_problem(geometry: Geometry) -> str | None:
    return None if geometry.activation == _GPT_OSS else "it has gpt-oss's limit of 7 and alpha of 1.702 built in"


class Mxfp4:
    kind = "experts"
    activations = ("swiglu-oai",)
    formats = ("mxfp4",)
    features = ("bias", "expert-map", "cuda-graph")
    # It chooses its tiles by the number of tokens. It compiles only for GEMMs of more than 128 outputs, and vLLM's
    # loader pads I to a multiple of 64: 192 is the least step that has both.
    limits = {
        "devices": ("cuda",),
        "backward": False,
        "batch_invariant": False,
        "width_multiple": 192,
        "intermediate_multiple": 192,
    }

    @staticmethod
    def unavailable(device: str, world: int, geometry: Geometry) -> str | None:
        return _form_problem(geometry) or cuda_import_problem(device, _experts)

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        if problem := _form_problem(geometry):
            raise NotImplementedError(problem)
        self.geometry, self.device = geometry, resolved(device)
        self.config = moe_config(geometry, self.device, "swigluoai", moe().FusedMoEParallelConfig.make_no_parallel())
        start_workspace(self.device)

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
        require_tokens(geometry, self.device, x, expert_ids, weights, range(-1, experts))
        require_experts(geometry, self.device, geometry.experts, **held)
        kernel, w1, w2 = self._loaded(held)
        out: Tensor = kernel.apply(
            x, w1, w2, weights, expert_ids.int(), self.config.activation, experts, expert_map, False
        )
        return out

    def _loaded(self, held: dict[str, Tensor]) -> tuple[Any, Any, Any]:
        """What vLLM does once, after it has read a checkpoint into tensors of its own."""
        oracle = moe("oracle.mxfp4")
        backend = oracle.Mxfp4MoeBackend.TRITON
        own = {name: interleaved(t) if name.endswith("gate_up") else t.clone() for name, t in held.items()}
        parts = [own.get(f"{part}_{projection}") for part in "wsb" for projection in ("gate_up", "down")]
        w1, w2, s1, s2, b1, b2 = oracle.convert_gpt_oss_weight_to_mxfp4_moe_kernel_format(
            backend, torch.nn.Module(), *parts
        )
        quant = oracle.make_mxfp4_moe_quant_config(backend, s1, s2, w1_bias=b1, w2_bias=b2)
        return oracle.make_mxfp4_moe_kernel(quant, self.config, _experts(), backend), w1, w2

    def receipt_notes(self) -> list[str]:
        return [f"{release()}: OAITritonExperts; the weights are swizzled in each call", CHECKS_NOTE]
