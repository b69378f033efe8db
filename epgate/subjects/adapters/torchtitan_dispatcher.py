"""torchtitan's all-to-all token dispatcher."""

from importlib.metadata import version
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from epgate.subjects.adapters.outside import ARGUMENTS_NOTE, import_problem, imported, spare_triton, triton_notes
from epgate.subjects.kernels.arguments import require, resolved
from epgate.subjects.protocols import Geometry
from epgate.subjects.transports.routes import check_dispatch

_TRITON_PART = "torchtitan.distributed.minimal_async_ep"  # 0.3 imports it for another dispatcher's sake


def _is_0_3() -> bool:
    return version("torchtitan").startswith("0.3.")


def _load() -> Any:
    imported("torchtitan")
    if _is_0_3():
        spare_triton(_TRITON_PART)
    return imported(f"torchtitan.models.common.{'' if _is_0_3() else 'moe.'}token_dispatcher").AllToAllTokenDispatcher


class _OverGloo:
    """`torch.distributed` for spmd_types, which asks for a list all-to-all of uneven parts. gloo has none."""

    def __getattr__(self, name: str) -> Any:
        return getattr(dist, name)

    @staticmethod
    def all_to_all(outputs: list[Tensor], inputs: list[Tensor], group: dist.ProcessGroup) -> None:
        received, sent = ([len(part) for part in parts] for parts in (outputs, inputs))
        whole = torch.cat(outputs)
        dist.all_to_all_single(whole, torch.cat(inputs), received, sent, group=group)
        for output, part in zip(outputs, whole.split(received), strict=True):
            output.copy_(part)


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
        self.mesh, self.registry = DeviceMesh.from_group(group, self.device.type, mesh_dim_names=("ep",)), None
        if _is_0_3():  # it has a backend that does without the list all-to-all
            imported("torchtitan.distributed.utils").set_spmd_backend("partial_dtensor")
            self.dispatcher.wire_meshes(ep_mesh=self.mesh)
        else:
            imported("spmd_types").set_dist(_OverGloo())
            self.registry = imported("torchtitan.distributed.spmd_types")

    def _in_its_mesh(self) -> Any:
        """The dispatcher takes its mesh from the thread, which instances on other groups share."""
        if self.registry:
            self.registry.set_spmd_meshes(dense_mesh=self.mesh, sparse_mesh=self.mesh, dense_sp_enabled=False)
        return self.dispatcher

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Any]:
        check_dispatch(self.geometry, self.device, x, expert_ids, weights)
        if (expert_ids < 0).any():
            raise NotImplementedError("torchtitan has no inactive slot")
        counts = torch.bincount(expert_ids.flatten(), minlength=self.geometry.experts)
        dispatcher = self._in_its_mesh()
        rows, received, metadata = dispatcher.dispatch(x, weights.contiguous(), expert_ids.contiguous(), counts)
        return rows, self.local_experts.repeat_interleave(received), (metadata, x, rows.shape)

    def combine(self, rows: Tensor, handle: Any) -> Tensor:
        metadata, x, shape = handle
        require("rows", rows, torch.bfloat16, shape, self.device)
        return cast(Tensor, self._in_its_mesh().combine(rows, metadata, x))

    def receipt_notes(self) -> list[str]:
        called = f"torchtitan {version('torchtitan')}: AllToAllTokenDispatcher"
        if _is_0_3():
            return [f"{called}, SPMD backend partial_dtensor", ARGUMENTS_NOTE, *triton_notes(_TRITON_PART)]
        return [called, ARGUMENTS_NOTE, "patch: spmd_types' list all-to-all goes through all_to_all_single, for gloo"]
