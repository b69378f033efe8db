"""A rank's device and process group, and what it observes of them."""

import contextlib
import ctypes
import hashlib
import os
import platform
import socket
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from epgate.harness.ranks import launched, process
from epgate.harness.ranks.messages import Rendezvous

# The supervisor keeps the deadlines. A backend that gave up first would hide which rank was stuck.
_NEVER = timedelta(days=1)
_NCCL_SHARES_GPUS = (2, 30, 7)  # older versions refuse two ranks of one host on one GPU
_BLOCKING_SYNC = 4  # CU_CTX_SCHED_BLOCKING_SYNC


def node_id() -> str:
    """An id that all processes of one running machine share, whatever their launcher told them."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return hashlib.sha256(boot.read_bytes() if boot.exists() else socket.gethostname().encode()).hexdigest()[:16]


def choose(device: str, rank: int, nodes: list[str]) -> torch.device:
    """The rank's device: a GPU of its own where it sees enough of them."""
    local_rank, local_world = nodes[:rank].count(nodes[rank]), nodes.count(nodes[rank])
    place = {"RANK": rank, "WORLD_SIZE": len(nodes), "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": local_world}
    os.environ.update({name: str(value) for name, value in place.items()})
    if device == "cuda":
        index = local_rank % torch.cuda.device_count()
        torch.cuda.set_device(index)
        return torch.device("cuda", index)
    process.keep_to_one_core(local_rank, local_world)
    process.poison_allocations()
    return torch.device("cpu")


def interpreter_problem() -> str | None:
    """Triton's interpreter runs kernels on the host, truncates to BF16, and multiplies BF16 values as integers."""
    if os.environ.get("TRITON_INTERPRET", "").lower() in ("", "0", "n", "no", "off", "false"):
        return None
    return "TRITON_INTERPRET is set, so Triton's kernels would run on the host, and wrongly in BF16 and FP8"


def nccl_version() -> tuple[int, int, int]:
    """The version of the NCCL that is really loaded, which LD_PRELOAD can make another than torch was built with."""
    for library in (None, "libnccl.so.2"):
        with contextlib.suppress(OSError, AttributeError):
            code = ctypes.c_int()
            if ctypes.CDLL(library, os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(code)) == 0:
                return code.value // 10000, code.value // 100 % 100, code.value % 100
    # Linked into torch itself, or absent.
    major, minor, patch = torch.cuda.nccl.version()[:3] if dist.is_nccl_available() else (0, 0, 0)
    return int(major), int(minor), int(patch)


def set_up_nccl(rank: int, device: torch.device, shared_gpu: bool) -> str:
    """Lets NCCL run several ranks on one GPU where they share one, and says for the receipt how it runs."""
    version = nccl_version()
    name = f"NCCL {'.'.join(map(str, version))}"
    if not shared_gpu:
        return name
    # Ranks that take turns wait for milliseconds. CUDA would spin, on cores that the others need.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxSetFlags_v2(device.index, _BLOCKING_SYNC)
    os.environ.update(NCCL_IB_DISABLE="1", NVSHMEM_REMOTE_TRANSPORT="none")
    if version >= _NCCL_SHARES_GPUS and os.environ.setdefault("NCCL_MULTI_RANK_GPU_ENABLE", "1") == "1":
        os.environ.setdefault("NCCL_MAX_CTAS", "2")
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
        return f"{name}, with several ranks on one GPU (NCCL_MULTI_RANK_GPU_ENABLE)"
    os.environ["NCCL_HOSTID"] = f"epgate-{rank}"
    return f"{name}, over sockets: ranks that share a GPU each pose as a host (NCCL_HOSTID)"


def choose_interface(supervisor: str) -> None:
    """Keeps a run on one machine to loopback. Across nodes, gloo takes the interface that reaches the supervisor."""
    if launched.is_loopback(supervisor):
        names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME")
        os.environ.update(dict.fromkeys(names, "lo0" if sys.platform == "darwin" else "lo"))
        return
    own, _ = launched.route_to(supervisor)
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def join(rendezvous: Rendezvous, backend: str, rank: int, world: int, device: torch.device) -> Any:
    store: Store
    if rendezvous.file:
        store = FileStore(rendezvous.file, world)
    else:
        master = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_NEVER)
        store = PrefixStore(rendezvous.prefix, master)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=_NEVER)
    # NCCL connects on first use, which would otherwise count against the first case's deadline.
    probe = torch.zeros(world, device=device if backend == "nccl" else "cpu")
    dist.all_to_all_single(torch.empty_like(probe), probe)
    dist.all_reduce(probe)
    probe.cpu()
    return dist.group.WORLD


def observe(device: torch.device) -> dict[str, Any]:
    if device.type == "cpu":
        return {"gpu": None, "gpu_id": None}
    properties = torch.cuda.get_device_properties(device)
    return {"gpu": properties.name, "gpu_id": str(properties.uuid)}


def free_gpu_memory() -> list[int]:
    free = []
    for index in range(torch.cuda.device_count()):
        try:
            free.append(torch.cuda.mem_get_info(index)[0])
        except RuntimeError:  # too full even for a context
            free.append(0)
    return free


def environment(device: str) -> dict[str, Any]:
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
