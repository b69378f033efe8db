"""The experts of Hugging Face transformers, in one process and under its expert parallelism."""

from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from epgate.subjects.adapters.outside import ARGUMENTS_NOTE, import_problem, imported
from epgate.subjects.kernels.arguments import require, resolved
from epgate.subjects.protocols import Geometry
from epgate.subjects.transports.routes import check_dispatch

# torch picks a GEMM by its shape, and promises nothing about a row's bits in another batch.
_GEMM_LIMITS: dict[str, object] = {"batch_invariant": False}
# The sum is torch.sum. On the CPU it adds in slot order only within whole blocks of 32 columns, and up to 17 slots.
_SUM_LIMITS = {**_GEMM_LIMITS, "devices": ["cpu"], "width_multiple": 32, "max_top_k": 17}
# torch's grouped_mm takes only strides that are multiples of 16 bytes.
_GROUPED_LIMITS = {**_SUM_LIMITS, "intermediate_multiple": 8}


def _build(geometry: Geometry, implementation: str) -> Any:
    """The library's module without storage: each call lends it the weights."""
    qwen = imported("transformers.models.qwen3_moe.modeling_qwen3_moe")
    config = qwen.Qwen3MoeConfig(
        hidden_size=geometry.hidden,
        moe_intermediate_size=geometry.intermediate,
        num_experts=geometry.experts,
        num_experts_per_tok=geometry.top_k,
    )
    config._experts_implementation = implementation
    with torch.device("meta"):
        module = qwen.Qwen3MoeExperts(config)
    # As the library sets it when it shards the experts. The id one past the last then means "skip this slot".
    module._is_expert_parallel = True
    return module


def _call(module: Any, x: Tensor, ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
    require("w_gate_up", w_gate_up, torch.bfloat16, module.gate_up_proj.shape, x.device)
    require("w_down", w_down, torch.bfloat16, module.down_proj.shape, x.device)
    if module.config._experts_implementation == "grouped_mm" and not (
        w_gate_up.is_contiguous() and w_down.is_contiguous()
    ):
        raise NotImplementedError("torch's grouped_mm takes few layouts; pass contiguous expert weights")
    lent = {"gate_up_proj": w_gate_up, "down_proj": w_down}
    return cast(Tensor, torch.func.functional_call(module, lent, (x, ids, weights)))


class Eager:
    kind = "experts"
    reduction = "bf16_by_expert"
    limits = _GEMM_LIMITS
    implementation = "eager"

    @classmethod
    def unavailable(cls, device: str, world: int, geometry: Geometry) -> str | None:
        return import_problem(lambda: _build(geometry, cls.implementation), "transformers")

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.geometry, self.device = geometry, resolved(device)
        self.module = _build(geometry, self.implementation)

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        check_dispatch(self.geometry, self.device, x, expert_ids, weights)
        return _call(self.module, x, *self.translate(expert_ids, weights), w_gate_up, w_down)

    def translate(self, expert_ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The library's inactive slot is id E with weight 0."""
        inactive = expert_ids < 0
        return expert_ids.masked_fill(inactive, self.geometry.experts), weights.masked_fill(inactive, 0.0)

    def receipt_notes(self) -> list[str]:
        return [
            f"transformers {version('transformers')}: Qwen3MoeExperts, {self.implementation}",
            "id -1 is passed as id E with weight 0, and the module's _is_expert_parallel is set",
            ARGUMENTS_NOTE,
        ]


class BatchedMM(Eager):
    reduction = "fp32_products"
    limits = _SUM_LIMITS
    implementation = "batched_mm"


class GroupedMM(BatchedMM):
    limits = _GROUPED_LIMITS
    implementation = "grouped_mm"


@cache
def _meshes(group: dist.ProcessGroup, device: str) -> tuple[DeviceMesh, DeviceMesh]:
    """The expert mesh, and a tensor-parallel mesh of this rank alone. A process group is too costly to make twice."""
    alone = dist.new_group([dist.get_rank()], use_local_synchronization=True)
    return DeviceMesh.from_group(group, device), DeviceMesh.from_group(alone, device)


class ExpertParallel:
    """Dispatch, experts and combine in one call."""

    kind = "layer"
    reduction = "fp32_products"
    limits = {**_GROUPED_LIMITS, "inactive_slots": False}

    @staticmethod
    def unavailable(device: str, world: int, geometry: Geometry) -> str | None:
        return import_problem(lambda: (_style(), _build(geometry, "grouped_mm")), "transformers")

    def __init__(self, group: dist.ProcessGroup, geometry: Geometry, device: torch.device) -> None:
        self.geometry, self.device = geometry, resolved(device)
        self.module = _build(replace(geometry, experts=geometry.experts // group.size()), "grouped_mm")
        ep_mesh, tp_mesh = _meshes(group, self.device.type)
        _style().install_forward(self.module, ep_mesh, tp_mesh=tp_mesh, ep_implementation="all_to_all")

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        check_dispatch(self.geometry, self.device, x, expert_ids, weights)
        if (expert_ids < 0).any():
            raise NotImplementedError("transformers' all-to-all has no inactive slot")
        return _call(self.module, x, expert_ids, weights, w_gate_up, w_down)

    def receipt_notes(self) -> list[str]:
        return [f"transformers {version('transformers')}: AllToAllEP with Qwen3MoeExperts, grouped_mm", ARGUMENTS_NOTE]


def _style() -> Any:
    return imported("transformers.distributed.expert_parallel").EpDispatchExpertsParallel()
