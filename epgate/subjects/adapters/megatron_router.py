"""Megatron-Core's routing function, without TransformerEngine."""

from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from epgate.subjects.adapters.megatron_core import TRITON_PARTS, is_at_least, moe_module
from epgate.subjects.adapters.outside import import_problem, triton_notes
from epgate.subjects.protocols import Geometry


def _function() -> Any:
    return moe_module("moe_utils").topk_routing_with_score_function


class MegatronRouter:
    kind = "router"
    # On the CPU, torch computes the last few elements of a tensor with other instructions than the rest.
    limits = {"batch_invariant": False}

    @staticmethod
    def unavailable(device: str, world: int, geometry: Geometry) -> str | None:
        return import_problem(_function, "megatron")

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        router, self.top_k = geometry.router, geometry.top_k
        function, grouped = router.scoring.removeprefix("topk-"), router.groups > 1
        if function == "sqrtsoftplus" and not is_at_least("0.21"):
            raise NotImplementedError("this adapter takes sqrtsoftplus from Megatron-Core 0.21 on")
        if router.bias and router.scoring not in ("sigmoid", "sqrtsoftplus"):
            raise NotImplementedError("Megatron adds a bias only to a sigmoid or a sqrtsoftplus")
        if function != "softmax" and router.renormalise != (self.top_k > 1):
            raise NotImplementedError(f"Megatron renormalises a {function} unless K is 1")
        before = router.scoring == "softmax" and not router.renormalise
        best = 2 if router.group_score == "top2" else 1
        if grouped and (self.top_k // router.top_groups != best or (function == "softmax" and not before)):
            raise NotImplementedError("Megatron ranks a group by the sum of its K / top_groups best scores")
        self.settings = {
            "use_pre_softmax": before,
            "num_groups": router.groups if grouped else None,
            "group_topk": router.top_groups if grouped else None,
            "scaling_factor": router.scale,
            "score_function": function,
        }

    def route(self, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        weights, chosen = _function()(logits, self.top_k, expert_bias=bias, **self.settings)
        ids = chosen.nonzero()[:, 1].view(len(logits), self.top_k)
        return ids, weights.gather(1, ids)

    def receipt_notes(self) -> list[str]:
        called = f"megatron-core {version('megatron-core')}: topk_routing_with_score_function, not fused"
        return [called, *triton_notes(*TRITON_PARTS)]
