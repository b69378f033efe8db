"""What the DeepEP subjects share: finding the package, and refusing a setting before any buffer exists."""

from typing import Any

import torch
import torch.distributed as dist

from epgate.subjects.adapters.deepep import buffers, library
from epgate.subjects.adapters.deepep.build import Installed
from epgate.subjects.adapters.deepep.limits import MAX_NODES_A_TOKEN, NORMAL, RANKS_A_NODE, check_setting
from epgate.subjects.kernels.arguments import resolved
from epgate.subjects.protocols import Geometry


class DeepEPSubject:
    """`overlap` picks DeepEP's path: "none" (it waits itself), "event" (`async_finish`) or "hook" (low latency)."""

    kind = "transport"
    # DeepEP needs the group only to exchange memory handles.
    backend = "gloo"
    limits: Any = Installed(NORMAL)
    features: tuple[str, ...] = ("in-flight", "cleanup-registry")
    low_latency = False

    def __init__(
        self, group: dist.ProcessGroup | None, geometry: Geometry, device: torch.device | str, overlap: str = "none"
    ) -> None:
        choices = ["none", "event", "hook"] if self.low_latency else ["none", "event"]
        if overlap not in choices:
            raise ValueError(f"overlap is {overlap!r}, required one of {choices}")
        self.rank, self.world = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not a member of the group")
        check_setting(self.limits, geometry, self.world, torch.device(device).type)
        self.group: Any = dist.group.WORLD if group is None else group
        self.geometry, self.device, self.overlap = geometry, resolved(device), overlap
        if self.device.type == "cuda" and self.device.index != torch.cuda.current_device():
            raise ValueError(f"DeepEP runs on the current device, cuda:{torch.cuda.current_device()}, not {device}")
        self.local_experts = geometry.experts // self.world
        self.package = self.load()

    @property
    def buffer(self) -> Any:
        """The group's `deep_ep.Buffer` for this mode. Making it is collective."""
        return buffers.normal(self.package, self.group)

    @staticmethod
    def load() -> Any:
        return library.load()

    @classmethod
    def unavailable(cls, device: str, world: int, geometry: Geometry) -> str | None:
        if device != "cuda":
            return "DeepEP runs only on CUDA devices"
        if not cls.low_latency and min(world // RANKS_A_NODE, geometry.top_k) > MAX_NODES_A_TOKEN:
            return f"the built-in routings send a token to more than the {MAX_NODES_A_TOKEN} nodes that DeepEP takes"
        return library.obstacle(world, cls.low_latency)

    @classmethod
    def subgroups_unavailable(cls, device: str, world: int) -> str | None:
        if world >= 4 * RANKS_A_NODE:  # so that a group has several nodes
            return "NVSHMEM keeps to the ranks that it first started with, and groups of several nodes need it"
        return None

    def receipt_notes(self) -> list[str]:
        kernels = "low-latency" if self.low_latency else "internode" if self.world > RANKS_A_NODE else "intranode"
        return [f"{self.package.__name__}.Buffer, {kernels} kernels, overlap={self.overlap}"]
