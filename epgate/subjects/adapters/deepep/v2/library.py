"""Finds DeepEP V2, and says why it cannot run here."""

import ctypes
import os
from typing import Any

import torch

from epgate.subjects.adapters.deepep import library

NAMES = ("EPBuffer", "ElasticBuffer")
MAX_RANKS = 1024
_NCCL_SHARES_GPUS = 23007


def load() -> Any:
    package = library.load(NAMES)
    # V2 refuses to start without NCCL's GPU-initiated networking unless it is told to, even on one node.
    if os.environ.get("NCCL_IB_DISABLE") == "1":
        os.environ.setdefault("EP_DISABLE_GIN", "1")
    return package


def buffer_class(package: Any) -> Any:
    return next(getattr(package, name) for name in NAMES if hasattr(package, name))


def nccl_code() -> int:
    """The version of the NCCL that DeepEP is linked to, as in 23007."""
    code = ctypes.c_int()
    ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(code))
    return code.value


def nccl_name(code: int) -> str:
    return f"NCCL {code // 10000}.{code // 100 % 100}.{code % 100}"


def obstacle(world: int) -> str | None:
    """What this machine lacks for V2 at this world, or None."""
    if not torch.cuda.is_available():
        return "DeepEP needs a CUDA device, and this machine has none"
    if world > MAX_RANKS:
        return f"DeepEP V2 takes at most {MAX_RANKS} ranks"
    try:
        load()
    except library.Missing as error:
        return str(error)
    if torch.cuda.get_device_capability() < (9, 0):
        return f"DeepEP V2 needs a Hopper GPU or later, not {torch.cuda.get_device_name()}"
    if world > 2 and "PCIE" in torch.cuda.get_device_name():
        return "DeepEP takes at most 2 ranks on PCIe GPUs"
    if library.ranks_share_gpus(world):
        if (code := nccl_code()) < _NCCL_SHARES_GPUS:
            return f"DeepEP V2's ranks can share a GPU from {nccl_name(_NCCL_SHARES_GPUS)} on, not {nccl_name(code)}"
        if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "1") != "1":
            return "DeepEP V2's ranks cannot share a GPU while NCCL_MULTI_RANK_GPU_ENABLE is off"
    elif world > 1 and not any(library.RDMA_DEVICES.glob("*")) and os.environ.get("EP_DISABLE_GIN", "0") == "0":
        return "this machine has no RDMA device; DeepEP V2 does without in one NVLink domain if EP_DISABLE_GIN=1"
    return None
