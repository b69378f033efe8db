"""torchtitan's all-to-all token dispatcher."""

import sys
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, cast
from unittest.mock import Mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from epgate.subjects.adapters.outside import ARGUMENTS_NOTE, import_problem, imported
from epgate.subjects.kernels.arguments import require, resolved
from epgate.subjects.protocols import Geometry
from epgate.subjects.transports.routes import check_dispatch

# Imported for another dispatcher's sake. It needs Triton, which a CPU build of torch does not bring.
_TRITON_PART = "torchtitan.distributed.minimal_async_ep"


def _load() -> Any:
    if find_spec("triton") is None:
        sys.modules.setdefault(_TRITON_PART, Mock(name=_TRITON_PART))
    return imported("torchtitan.models.common.token_dispatcher").AllToAllTokenDispatcher


class TorchTitan:
    kind = "transport"
    # The sum is torch's scatter_add, whose CUDA kernel is another program.
    reduction = "rounded_products"
    limits = {"inactive_slots": False, "devices": ["cpu"]}

    @staticmethod
    def unavailable(device: str, world: int, geometry: Geometry) -> str | None:
        return import_problem(_load, "torchtitan")

    def __init__(self, group: dist.ProcessGroup, geometry: Geometry, device: torch.device) -> None:
        self.geometry, self.device = geometry, resolved(device)
        self.local_experts = torch.arange(geometry.experts, device=device).view(group.size(), -1)[group.rank()]
        dispatcher = _load()
        self.dispatcher = dispatcher(dispatcher.Config(num_experts=geometry.experts, top_k=geometry.top_k))
        # Its default backend uses a list all-to-all of uneven parts, which gloo lacks.
        imported("torchtitan.distributed.utils").set_spmd_backend("partial_dtensor")
        self.dispatcher.wire_meshes(ep_mesh=DeviceMesh.from_group(group, self.device.type))

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Any]:
        check_dispatch(self.geometry, self.device, x, expert_ids, weights)
        if (expert_ids < 0).any():
            raise NotImplementedError("torchtitan has no inactive slot")
        counts = torch.bincount(expert_ids.flatten(), minlength=self.geometry.experts)
        rows, received, metadata = self.dispatcher.dispatch(x, weights.contiguous(), expert_ids.contiguous(), counts)
        return rows, self.local_experts.repeat_interleave(received), (metadata, x, rows.shape)

    def combine(self, rows: Tensor, handle: Any) -> Tensor:
        metadata, x, shape = handle
        require("rows", rows, torch.bfloat16, shape, self.device)
        return cast(Tensor, self.dispatcher.combine(rows, metadata, x))

    def receipt_notes(self) -> list[str]:
        notes = [
            f"torchtitan {version('torchtitan')}: AllToAllTokenDispatcher, SPMD backend partial_dtensor",
            ARGUMENTS_NOTE,
        ]
        if isinstance(sys.modules.get(_TRITON_PART), Mock):
            notes.append(f"patch: {_TRITON_PART} is a stand-in, as Triton is absent; this dispatcher never calls it")
        return notes
