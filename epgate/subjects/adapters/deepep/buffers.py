"""One DeepEP buffer for each group and mode, shared by all layers as in a trainer.

Making one is collective and slow, so it outlives the subjects. `epgate.subjects.lifetime` destroys it.
"""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from epgate.subjects import lifetime
from epgate.subjects.adapters.deepep.limits import MAX_ROW_BYTES, RANKS_A_NODE

_DEFAULT_QUEUES = 24


@dataclass
class _Held:
    owned: lifetime.Owned[Any]
    size: int  # of the region on NVSHMEM
    queues: int
    layout: tuple[int, int, int] | None = None  # the tokens, hidden size and experts of the last low-latency call


_HELD: dict[tuple[dist.ProcessGroup, bool], _Held] = {}
_RESERVED: dict[dist.ProcessGroup, tuple[int, int]] = {}  # the size and the queues of a low-latency buffer


def normal(package: Any, group: dist.ProcessGroup) -> Any:
    """A buffer for the widest row that the normal kernels take, so that it never has to grow."""
    if held := _find(group, low_latency=False):
        return held.owned.value
    world = group.size()
    configs = package.Buffer.get_dispatch_config(world), package.Buffer.get_combine_config(world)
    nvlink = max(config.get_nvl_buffer_size_hint(MAX_ROW_BYTES, world) for config in configs)
    # A build without NVSHMEM refuses this question even for one node.
    rdma = max(c.get_rdma_buffer_size_hint(MAX_ROW_BYTES, world) for c in configs) if world > RANKS_A_NODE else 0
    return _allocate(package, group, False, nvlink, rdma, max(_DEFAULT_QUEUES, package.Buffer.num_sms)).owned.value


def reserve(package: Any, group: dist.ProcessGroup, tokens: int, hidden: int, experts: int) -> tuple[int, int]:
    """Has the group's low-latency buffers from now on take this shape too. Returns their size and queues."""
    size, queues = _RESERVED.get(group, (0, 0))
    needed = package.Buffer.get_low_latency_rdma_size_hint(tokens, hidden, group.size(), experts)
    _RESERVED[group] = max(size, needed), max(queues, experts // group.size())
    return _RESERVED[group]


def low_latency(package: Any, group: dist.ProcessGroup, tokens: int, hidden: int, experts: int) -> Any:
    """A buffer that is ready for a call of this shape. Every rank must ask for the same."""
    layout = tokens, hidden, experts
    size, queues = reserve(package, group, *layout)
    held = _find(group, low_latency=True)
    if held and (held.size < size or held.queues < queues):
        held.owned.release()
        held = None
    held = held or _allocate(package, group, True, 0, size, queues)
    if held.layout not in (None, layout):
        # The signals and both halves move with the shape: wait for every rank, and clear what is now a signal.
        held.owned.value.clean_low_latency_buffer(*layout)
    held.layout = layout
    return held.owned.value


def _find(group: dist.ProcessGroup, low_latency: bool) -> _Held | None:
    for key in [key for key, held in _HELD.items() if held.owned.released]:
        del _HELD[key]
    return _HELD.get((group, low_latency))


def _allocate(package: Any, group: dist.ProcessGroup, low_latency: bool, nvlink: int, rdma: int, queues: int) -> _Held:
    # A process has one NVSHMEM world. A handle holds no part of a buffer, so the other mode's can go and come back.
    for (other, _), held in _HELD.items():
        if rdma and held.size and not held.owned.released:
            if other is not group:
                raise ValueError("another group's DeepEP buffer holds NVSHMEM: call lifetime.run_cleanups() first")
            held.owned.release()
    owned = lifetime.own(
        lambda: package.Buffer(
            group,
            num_nvl_bytes=nvlink,
            num_rdma_bytes=rdma,
            low_latency_mode=low_latency,
            num_qps_per_rank=queues,
            explicitly_destroy=True,
        ),
        lambda buffer: buffer.destroy(),
    )
    _HELD[group, low_latency] = _Held(owned, rdma, queues)
    return _HELD[group, low_latency]
