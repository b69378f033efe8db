"""Finds the real DeepEP, and says why it cannot run here."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import torch
import torch.utils.deterministic
from torch import Tensor

from epgate.subjects.adapters.deepep.limits import RANKS_A_NODE

RDMA_DEVICES = Path("/sys/class/infiniband")


class Missing(RuntimeError):
    """The real package cannot be used. The message says why."""


def load(names: Sequence[str] = ("Buffer",)) -> Any:
    """The `deep_ep` package, which must have a class of one of these names.

    One whose runtime is not compiled is an imitation, and must earn DeepEP no receipt.
    """
    try:
        package = import_module("deep_ep")
    except Exception as error:  # a build for another torch or driver fails in many ways
        raise Missing(f"the deep_ep package does not import: {type(error).__name__}: {error}") from error
    name = next((name for name in names if hasattr(package, name)), None)
    if name is None:
        raise Missing(f"the deep_ep package is of another generation: it has no {' or '.join(names)}")
    if runtime_of(getattr(package, name)) is None:
        raise Missing(f"the deep_ep on the import path is not DeepEP: its {name} does not rest on the compiled runtime")
    return package


def runtime_of(wrapper: type) -> ModuleType | None:
    """Each of DeepEP's buffers is a Python wrapper round the compiled class of the same name."""
    for value in getattr(getattr(wrapper, "dispatch", None), "__globals__", {}).values():
        compiled = isinstance(value, ModuleType) and isinstance(value.__loader__, ExtensionFileLoader)
        if compiled and hasattr(value, wrapper.__name__):
            return cast(ModuleType, value)
    return None


def obstacle(world: int, low_latency: bool) -> str | None:
    """What this machine lacks for DeepEP at this world, or None."""
    if not torch.cuda.is_available():
        return "DeepEP needs a CUDA device, and this machine has none"
    gpus, ranks = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", world))
    if ranks < (together := min(world, RANKS_A_NODE)):
        return f"DeepEP at world {world} needs {together} ranks on a node, and this one has {ranks}"
    if world > RANKS_A_NODE:
        if gpus < max(ranks, RANKS_A_NODE):
            return (
                f"DeepEP at world {world} needs nodes of {RANKS_A_NODE} GPUs, a GPU for each rank, and RDMA between "
                f"them; this machine has {gpus} for {ranks} ranks"
            )
        if not any(RDMA_DEVICES.glob("*")):
            return f"DeepEP at world {world} needs RDMA, and this machine has no RDMA device"
    try:
        package = load()
    except Missing as error:
        return str(error)
    if getattr(runtime_of(package.Buffer), "__name__", "").startswith("uccl") and ranks > gpus:
        return "this deep_ep is UCCL-EP, which takes LOCAL_RANK as its device, so its ranks cannot share a GPU"
    if package.Buffer.is_sm90_compiled() and torch.cuda.get_device_capability() < (9, 0):
        return f"this build of DeepEP needs a Hopper GPU or later, not {torch.cuda.get_device_name()}"
    if world > 2 and "PCIE" in torch.cuda.get_device_name():
        return "DeepEP takes at most 2 ranks on PCIe GPUs"
    if low_latency or world > RANKS_A_NODE:
        try:
            package.Buffer.get_dispatch_config(2).get_rdma_buffer_size_hint(32, 2)
        except RuntimeError:
            return "this build of DeepEP has no NVSHMEM, which low latency and worlds above 8 need"
    return None


def ranks_share_gpus(world: int) -> bool:
    return int(os.environ.get("LOCAL_WORLD_SIZE", world)) > torch.cuda.device_count()


def dense(tensor: Tensor) -> Tensor:
    """As DeepEP's kernels read it: row-major, from a 16-byte boundary. It checks only the first."""
    tensor = tensor.detach()
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and tensor.shape[0] > 1:
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)


def dense_ids(package: Any, ids: Tensor) -> Tensor:
    """The width of an id is a build option."""
    return dense(ids.to(getattr(package, "topk_idx_t", torch.int64)))


@contextmanager
def unfilled() -> Iterator[None]:
    """Under deterministic algorithms torch fills new tensors with NaN, on a stream that DeepEP does not wait for."""
    switch: Any = torch.utils.deterministic
    before, switch.fill_uninitialized_memory = switch.fill_uninitialized_memory, False
    try:
        yield
    finally:
        switch.fill_uninitialized_memory = before
