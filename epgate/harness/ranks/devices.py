"""A rank's device and process group, and what it observes of them."""

import contextlib
import ctypes
import os
import platform
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from epgate.harness.ranks import process
from epgate.harness.ranks.channel import Message

# The supervisor keeps the deadlines. A backend that gave up first would hide which rank was stuck.
_NEVER = timedelta(days=1)
_BLOCKING_SYNC = 4  # CU_CTX_SCHED_BLOCKING_SYNC


def choose(device: str, rank: int, nodes: list[str], loopback: bool) -> torch.device:
    """A GPU of its own where this node has enough, and otherwise a share of one."""
    local_rank, local_world = nodes[:rank].count(nodes[rank]), nodes.count(nodes[rank])
    place = {"RANK": rank, "WORLD_SIZE": len(nodes), "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": local_world}
    os.environ.update({name: str(value) for name, value in place.items()})
    if loopback:
        names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME")
        os.environ.update(dict.fromkeys(names, "lo0" if sys.platform == "darwin" else "lo"))
    if device == "cpu":
        process.keep_to_one_core(local_rank, local_world)
        process.poison_allocations()
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    index = local_rank % gpus
    torch.cuda.set_device(index)
    if local_world > gpus:
        # NCCL refuses two ranks of one host on one GPU, so each poses as a host and talks over sockets.
        os.environ.update(NCCL_HOSTID=f"epgate-{rank}", NCCL_IB_DISABLE="1", NVSHMEM_REMOTE_TRANSPORT="none")
        _sleep_while_waiting(index)
    return torch.device("cuda", index)


def _sleep_while_waiting(index: int) -> None:
    """Ranks that take turns on a GPU wait for milliseconds. CUDA would spin, on cores that the others' oracles need."""
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxSetFlags_v2(index, _BLOCKING_SYNC)


def join(rendezvous: Message, backend: str, rank: int, world: int, device: torch.device) -> Any:
    store: Store
    if "file" in rendezvous:
        store = FileStore(rendezvous["file"], world)
    else:
        address, port = rendezvous["master"]
        store = PrefixStore(rendezvous["prefix"], TCPStore(address, port, timeout=_NEVER))
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=_NEVER)
    # NCCL connects on first use, which would otherwise count against the first case's deadline.
    probe = torch.zeros(world, device=device if backend == "nccl" else "cpu")
    dist.all_to_all_single(torch.empty_like(probe), probe)
    dist.all_reduce(probe)
    probe.cpu()
    return dist.group.WORLD


def observe(device: torch.device) -> Message:
    if device.type == "cpu":
        return {"gpu": None, "gpu_id": None}
    properties = torch.cuda.get_device_properties(device)
    return {"gpu": properties.name, "gpu_id": str(properties.uuid)}


def environment(device: str) -> Message:
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "platform": f"{sys.platform}-{platform.machine()}",
        "cuda": torch.version.cuda,
        "driver": _driver() if device == "cuda" else None,
    }


def _driver() -> str | None:
    try:
        nvml, version = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.create_string_buffer(80)
    except OSError:
        return None
    return None if nvml.nvmlInit_v2() or nvml.nvmlSystemGetDriverVersion(version, 80) else version.value.decode()
