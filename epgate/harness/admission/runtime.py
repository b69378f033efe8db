"""What a trainer really runs on. torch is imported on use, so that `verify` never needs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from epgate.harness.errors import UsageError
from epgate.receipts.policy import unknown
from epgate.receipts.schema import Topology


@dataclass(frozen=True)
class Runtime:
    """The device, software and process group that a trainer really has."""

    device: str
    gpu: str | None
    torch: str
    world: int | None
    topology: str | None
    backend: str | None = None
    nodes: int | None = None
    subgroup: bool = False  # the group is not the default one


def topology_of(ranks: Sequence[Mapping[str, Any]]) -> Topology:
    """From each rank's `node` and `gpu_id`."""
    gpus = {rank["gpu_id"] for rank in ranks} - {None}
    if gpus and len(gpus) < len(ranks):
        return "shared-gpu"  # on several nodes too: it shows nothing of their fabric
    if len({rank["node"] for rank in ranks}) > 1:
        return "multi-node"
    return "gpu-per-rank" if gpus else "cpu-processes"


def observe(device: Any, group: Any, world: int | None, topology: str | None) -> Runtime:
    import torch

    ranks = gather_from(group, _own(device))
    if problem := next((rank["problem"] for rank in ranks if "problem" in rank), None):
        raise UsageError(problem)
    if topology not in (None, *get_args(Topology)):
        raise UsageError(unknown("topology", str(topology), get_args(Topology)))
    kind, version = torch.device(device).type, str(torch.__version__)
    gpu = " + ".join(sorted({rank["gpu"] for rank in ranks} - {None})) or None
    if group is None:
        return Runtime(kind, gpu, version, world, topology or ("cpu-processes" if kind == "cpu" else None))
    seen = topology_of(ranks)
    if world not in (None, len(ranks)) or topology not in (None, seen):
        raise UsageError(f"the group has {len(ranks)} ranks as {seen}, not the world or topology that was given")
    # A group may have a backend for each device: "cpu:gloo,cuda:nccl".
    backends = dict(part.split(":") for part in torch.distributed.get_backend_config(group).split(","))
    nodes, subgroup = len({rank["node"] for rank in ranks}), group is not torch.distributed.group.WORLD
    return Runtime(kind, gpu, version, len(ranks), seen, backends.get(kind), nodes, subgroup)


def gather_from(group: Any, value: Any) -> list[Any]:
    """Every rank's value; with no group, this process's."""
    if group is None:
        return [value]
    import torch.distributed as dist

    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def _own(device: Any) -> dict[str, Any]:
    """A problem is returned, not raised, so that this rank still meets its peers."""
    import torch

    from epgate.harness.ranks import devices

    try:
        found = torch.device(device)
    except (RuntimeError, TypeError):
        return {"problem": f"{device!r} is not a device"}
    if found.type not in ("cpu", "cuda"):
        return {"problem": f"nothing can be measured on the device {found}"}
    if found.type == "cuda" and (found.index or 0) >= torch.cuda.device_count():
        return {"problem": f"torch {torch.__version__} finds no device {found} here"}
    return {"node": devices.node_id(), **devices.observe(found)}
