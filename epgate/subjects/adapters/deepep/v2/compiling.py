"""Fills DeepEP's own kernel cache before any case runs, each kernel by one rank of a node.

V2 compiles inside the first call of each shape, on every rank at once, and a call cannot run on one rank alone. But it
can be recorded there, in a CUDA graph that is never replayed.
"""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from epgate.subjects.adapters.deepep.library import dense_ids, unfilled
from epgate.subjects.adapters.deepep.v2.link import Mode, Shape, is_one_domain, new_buffer

Step = Callable[[], object]


def compile_shapes(
    package: Any, group: dist.ProcessGroup, device: torch.device, mode: Mode, shapes: Collection[Shape]
) -> None:
    """Collective. Every rank gives the same shapes in the same order."""
    one_domain = is_one_domain(package, group)
    size = max(shape.buffer_bytes(package, group, mode, one_domain) for shape in shapes)
    # No counts come from a kernel that is only recorded, so the wait for them must end at once. Sorting cannot be
    # recorded, and needs no kernel of DeepEP's.
    owned = new_buffer(package, group, size, replace(mode, deterministic=False), num_cpu_timeout_secs=-1)
    calls = [_Calls(package, owned.value, device, mode, shape) for shape in shapes]
    outward = {replace(call.shape, columns=0): call for call in calls}.values()
    first: list[Step] = [partial(owned.value.barrier, sequential=True), *(call.dispatch for call in outward)]
    first += [call.dispatch_and_wait for call in outward if mode.cpu_sync]
    # These need a handle, and so the first kernels.
    second: list[Step] = [call.combine for call in calls if call.shape.columns]
    second += [call.repeat for call in calls if call.shape.repeated]
    for steps in (first, second):
        for step in _share(steps, group):
            with _recorded(device), unfilled():
                step()
        dist.barrier(group)
    owned.release()


def _share(steps: list[Step], group: dist.ProcessGroup) -> list[Step]:
    """This rank's. Nodes may not have a folder in common, so each compiles everything."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", group.size()))
    return steps[int(os.environ.get("LOCAL_RANK", group.rank())) :: ranks]


@contextmanager
def _recorded(device: torch.device) -> Iterator[None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):  # a kernel is loaded meanwhile
        yield
    del graph
    torch.cuda.empty_cache()


class _Calls:
    """Calls of one shape, on a token that is never read."""

    def __init__(self, package: Any, buffer: Any, device: torch.device, mode: Mode, shape: Shape) -> None:
        self.buffer, self.shape, self.options = buffer, shape, shape.options(mode)
        self.empty = partial(torch.empty, device=device)
        self.ids = dense_ids(package, self.empty(1, shape.top_k, dtype=torch.int64))

    def dispatch(self, cpu_sync: bool = False) -> tuple[int, Any]:
        """The number of rows, and the handle."""
        payload: Any = self.empty(1, self.shape.row_bytes, dtype=torch.uint8)
        if words := self.shape.scale_words:
            payload = payload, self.empty(1, words, dtype=torch.int32)
        rows, _, _, handle, _ = self.buffer.dispatch(payload, topk_idx=self.ids, do_cpu_sync=cpu_sync, **self.options)
        return len(rows[0] if words else rows), handle

    def dispatch_and_wait(self) -> None:
        with suppress(RuntimeError):  # the wait ran out. A compiler's error comes again in the first case
            self.dispatch(cpu_sync=True)
        torch.cuda.current_stream().wait_stream(self.buffer.get_comm_stream())

    def combine(self) -> None:
        rows, handle = self.dispatch()
        rows = 1 if self.shape.expand else rows
        self.buffer.combine(self.empty(rows, self.shape.columns, dtype=torch.bfloat16), handle)

    def repeat(self) -> None:
        rows = self.empty(1, self.shape.columns, dtype=torch.bfloat16)
        self.buffer.dispatch(rows, handle=self.dispatch()[1], **self.options)
