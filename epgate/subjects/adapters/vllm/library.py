"""Imports vLLM, and puts a geometry in its terms."""

from functools import cache
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from epgate.subjects.adapters.outside import imported
from epgate.subjects.protocols import Geometry

BLOCK = [128, 128]
FP8_LIMITS: dict[str, dict[str, Any]] = {
    "fp8-block": {"width_multiple": 128, "intermediate_multiple": 128},
    "fp8-channel": {"promotion_interval": False},
}


def moe(module: str = "") -> Any:
    """vLLM's `fused_moe` package, or a module of it."""
    return imported(f"vllm.model_executor.layers.fused_moe.{module}".rstrip("."))


def release() -> str:
    return f"vllm {version('vllm')}"


@cache
def start_workspace(device: torch.device) -> None:
    """Modular kernels take their scratch memory from one manager, which a vLLM worker starts."""
    imported("vllm.v1.worker.workspace").init_workspace_manager(device)


def interleaved(halves: Tensor) -> Tensor:
    """[E,2I,...] with the gate half first -> gate and up rows in turn, as in gpt-oss's checkpoints."""
    return torch.stack(halves.chunk(2, dim=1), dim=2).flatten(1, 2)


def moe_config(geometry: Geometry, device: torch.device, activation: str, parallel: Any, **more: Any) -> Any:
    return moe().FusedMoEConfig(
        num_experts=geometry.experts,
        num_logical_experts=geometry.experts,
        num_local_experts=geometry.experts // parallel.ep_size,
        experts_per_token=geometry.top_k,
        hidden_dim=geometry.hidden,
        intermediate_size=geometry.intermediate,
        activation=moe().MoEActivation(activation),
        routing_method=moe().RoutingMethodType.Unspecified,
        moe_parallel_config=parallel,
        device=device,
        in_dtype=torch.bfloat16,
        has_bias=geometry.bias,
        **more,
    )
