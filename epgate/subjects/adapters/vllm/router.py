"""The router that vLLM's MoE layer builds for a recipe."""

import torch
from torch import Tensor

from epgate.subjects.adapters.expert_arguments import CHECKS_NOTE, require_contiguous
from epgate.subjects.adapters.outside import cuda_import_problem
from epgate.subjects.adapters.vllm.library import moe, release
from epgate.subjects.kernels.arguments import resolved
from epgate.subjects.protocols import Geometry


class Router:
    kind = "router"
    features = ("cuda-graph",)
    limits = {"devices": ("cuda",), "backward": False}

    @staticmethod
    def unavailable(device: str, world: int, geometry: Geometry) -> str | None:
        return cuda_import_problem(device, moe)

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        recipe, self.geometry, self.device = geometry.router, geometry, resolved(device)
        scoring, grouped = recipe.scoring.removeprefix("topk-"), recipe.groups > 1
        if recipe.scoring == "topk-sigmoid":
            raise NotImplementedError("vLLM has no kernel for this scoring, and leaves it to the model's own code")
        if scoring != recipe.scoring and (recipe.bias or grouped):
            raise NotImplementedError("vLLM chooses on the scores, so it has no bias or groups on the logits")
        if grouped and (scoring == "sqrtsoftplus" or recipe.bias != (recipe.group_score == "top2")):
            raise NotImplementedError("vLLM ranks groups of sigmoids or softmaxes, by their two best only with a bias")
        if not recipe.bias and (scoring == "sqrtsoftplus" or (recipe.scale != 1 and not grouped)):
            raise NotImplementedError("without a bias or groups, vLLM's router has no scale and no sqrtsoftplus")
        self.settings = {
            "scoring_func": scoring,
            "renormalize": recipe.renormalise or recipe.scoring == "topk-softmax",
            "routed_scaling_factor": recipe.scale,
            "use_grouped_topk": grouped,
            "num_expert_group": recipe.groups,
            "topk_group": recipe.top_groups,
        }
        self.built: set[str] = set()

    def route(self, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        experts = self.geometry.experts
        require_contiguous("logits", logits, torch.float32, ("T", experts), self.device)
        if bias is not None:
            require_contiguous("bias", bias, torch.float32, (experts,), self.device)
        create = moe("router.router_factory").create_fused_moe_router
        router = create(self.geometry.top_k, experts, e_score_correction_bias=bias, **self.settings)
        self.built.add(type(router).__name__)
        # Of the hidden states it reads only the length and the device.
        weights, ids = router.select_experts(logits, logits)
        return ids, weights

    def receipt_notes(self) -> list[str]:
        return [*(f"{release()}: {name}" for name in sorted(self.built)), CHECKS_NOTE]
