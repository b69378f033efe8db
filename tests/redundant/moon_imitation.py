"""An imitation of both generations of MoonEP's API on gloo, to test the adapter's calls without NVLink.

It is handed to the adapter's buffer as an object. It is never importable as `moonep`, and its subjects have names of
their own, so no receipt can take it for the real library. It insists on what upstream insists on, and leaves NaN
wherever upstream leaves memory undefined.
"""

import os
import tempfile
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist

from epgate.subjects.adapters.moonep import MoonEP, open_buffer
from epgate.subjects.redundant.adapter import Adapter
from epgate.subjects.redundant.planner import balance

NAN = float("nan")
GRANULARITY = 3 << 14  # divides no pool, so every rank's chunk is padded


def need(tensor, dtype, *shape):
    if tensor.dtype != dtype or tensor.shape != shape or not tensor.is_contiguous():
        raise AssertionError(f"got {tensor.dtype} {list(tensor.shape)}, required contiguous {dtype} {list(shape)}")


def need_tiles(tensor, dtype, *leading):
    need(tensor, dtype, *leading, *(max(128, size // 128 * 128) for size in tensor.shape[-2:]))


class Common:
    def __init__(self, S, H, K, E, R, padding, B, group):
        self.S, self.H, self.K, self.E, self.R, self.B, self.padding, self.group = S, H, K, E, R, B, padding, group
        self.rank, self.L = dist.get_rank(group), E // R
        self.NvS = S * K + 2 * self.L * (padding - 1)
        self.own = slice(self.rank * self.L, (self.rank + 1) * self.L)

    def everyone(self, tensor):
        parts = [torch.empty_like(tensor) for _ in range(self.R)]
        dist.all_gather(parts, tensor, self.group)
        return torch.stack(parts)

    def groups(self, values):
        return values

    def make_plan(self, ids, counts):
        need(ids, torch.int32, self.S, self.K)
        need(counts, torch.int32, self.E)
        if not torch.equal(ids.flatten().bincount(minlength=self.E), counts.long()):
            raise AssertionError("tokens_per_expert is not the histogram of the ids")
        ids = self.everyone(ids).long().numpy()
        plan = balance(self.everyone(counts).long().numpy(), self.B)
        ranks = np.stack([plan.destinations(rank, ids[rank]) for rank in range(self.R)])
        rows = np.empty_like(ranks)
        for rank in range(self.R):
            rows[ranks == rank] = plan.places(rank, self.padding, ids[ranks == rank])
        ends = plan.cu_seqlens(self.rank, self.padding)
        filled = np.bincount(plan.physical_rows(self.rank)[ids[ranks == self.rank]], minlength=len(ends))
        pads = np.diff(ends, prepend=0) - filled
        return SimpleNamespace(
            ranks=torch.from_numpy(ranks),
            rows=torch.from_numpy(rows),
            ends=self.groups(torch.from_numpy(ends).int()),
            zero_fill_ranges=self.groups(torch.from_numpy(np.stack([(ends - pads) * (pads > 0), pads], 1)).int()),
            experts_to_copy=torch.tensor([plan.experts_to_copy(rank) for rank in range(self.R)], dtype=torch.int32),
        )

    def dispatch(self, hidden_sh, route_weights_sk=None, topk_experts_sk=None, tokens_per_expert=None, plan=None):
        need(hidden_sh, torch.bfloat16, self.S, self.H)
        fresh = plan is None
        plan = plan or self.make_plan(topk_experts_sk, tokens_per_expert)
        source, token, slot = (plan.ranks == self.rank).nonzero(as_tuple=True)
        rows, weights = hidden_sh.new_full((self.NvS, self.H), NAN), None
        rows[: plan.ends[-1]] = 0
        rows[plan.rows[source, token, slot]] = self.everyone(hidden_sh)[source, token]
        if route_weights_sk is not None:
            need(route_weights_sk, torch.float32, self.S, self.K)
            weights = torch.full((self.NvS,), NAN)
            weights[plan.rows[source, token, slot]] = self.everyone(route_weights_sk)[source, token, slot]
        return rows, weights, plan.ends if fresh else None, plan

    def combine(self, plan=None, hidden_nvsh=None, route_weights_nvs=None):
        need(hidden_nvsh, torch.bfloat16, self.NvS, self.H)
        ranks, rows, weights = plan.ranks[self.rank], plan.rows[self.rank], None
        terms = self.everyone(hidden_nvsh)[ranks, rows].float()
        partials = [terms.where((ranks == rank)[:, :, None], 0).sum(1).bfloat16() for rank in range(self.R)]
        if route_weights_nvs is not None:
            need(route_weights_nvs, torch.float32, self.NvS)
            weights = self.everyone(route_weights_nvs)[ranks, rows]
        return torch.stack(partials).float().sum(0).bfloat16(), weights, None

    def lent(self, plan):
        """(rank, slot, local expert) for each copy of one of this rank's experts."""
        listed = plan.experts_to_copy
        return [(r, b, listed[r, b] % self.L) for r, b in (listed // self.L == self.rank).nonzero().tolist()]

    def reduce(self, plan, home, pool):
        for rank, slot, expert in self.lent(plan):
            home[expert] += pool[rank, slot]
        dist.barrier(self.group)
        pool[self.rank][plan.experts_to_copy[self.rank] >= 0] = 0

    def destroy(self):
        dist.barrier(self.group)


class FirstBuffer(Common):
    def __init__(self, S, H, K, E, num_ep_ranks, token_padding=128, B=None, group=None, explicitly_destroy=False):
        super().__init__(S, H, K, E, num_ep_ranks, token_padding, B or E // num_ep_ranks, group)

    def prefetch_weight(self, plan=None, *, full_gate_weight, full_up_weight, full_down_weight):
        for full in (full_gate_weight, full_up_weight, full_down_weight):
            need_tiles(full, torch.bfloat16, self.E + self.B)
            for slot, expert in enumerate(plan.experts_to_copy[self.rank].tolist()):
                if expert >= 0:
                    full[self.E + slot] = full[expert]

    def reduce_grad(self, plan=None, **tensors):
        for name in ("gate", "up", "down"):
            full, pool = tensors.pop(f"full_{name}_grad"), tensors.pop(f"{name}_reduce_buffer")
            need_tiles(full, torch.float32, self.E + self.B)
            need(pool, torch.float32, self.R, self.B, *full.shape[1:])
            self.reduce(plan, full[self.own], pool)


class SecondBuffer(Common):
    def __init__(self, S, H, K, E, num_ep_ranks, token_padding=128, group=None, explicitly_destroy=False):
        super().__init__(S, H, K, E, num_ep_ranks, token_padding, E // num_ep_ranks, group)
        self.NvS = -(-self.NvS // token_padding) * token_padding

    def groups(self, values):
        return torch.cat([values[self.own], values[self.E :]])

    def prefetch_weight(self, plan=None, *, local_gate_weight, gate_prefetch_buffer, **tensors):
        pairs = [
            (tensors.pop(f"local_{name}_weight"), tensors.pop(f"{name}_prefetch_buffer")) for name in ("up", "down")
        ]
        for local, pool in [(local_gate_weight, gate_prefetch_buffer), *pairs]:
            need_tiles(local, torch.bfloat16, self.L)
            need(pool[self.R - 1], torch.bfloat16, *local.shape)
            for rank, slot, expert in self.lent(plan):
                pool[rank, slot] = local[expert]
        dist.barrier(self.group)

    def reduce_grad(self, plan=None, **tensors):
        for name in ("gate", "up", "down"):
            local, pool = tensors.pop(f"local_{name}_grad"), tensors.pop(f"{name}_reduce_buffer")
            need_tiles(local, torch.float32, self.L)
            need(pool[self.R - 1], torch.float32, *local.shape)
            self.reduce(plan, local, pool)


def create_nvl_dist_tensor(chunk_shape, dtype, local_rank, world_size, group=None):
    """One mapping of all ranks' chunks, from a file that they share."""
    (chunk,) = chunk_shape
    if chunk * dtype.itemsize % GRANULARITY:
        raise AssertionError("the chunk is not padded to the granularity")
    path = [None]
    if local_rank == 0:
        descriptor, path[0] = tempfile.mkstemp()
        os.ftruncate(descriptor, world_size * chunk * dtype.itemsize)
        os.close(descriptor)
    dist.broadcast_object_list(path, group=group, group_src=0)
    mapped = torch.from_file(path[0], shared=True, size=world_size * chunk, dtype=dtype)
    mapped.view(world_size, chunk)[local_rank] = NAN
    dist.barrier(group)
    if local_rank == 0:
        os.unlink(path[0])
    return mapped


MEMORY = SimpleNamespace(
    pad_to_granularity=lambda size: -(-size // GRANULARITY) * GRANULARITY, create_nvl_dist_tensor=create_nvl_dist_tensor
)


class First(Adapter):
    library = SimpleNamespace(__name__="imitation", Buffer=FirstBuffer, buffer=MEMORY)
    limits = {**MoonEP.limits, "devices": ("cpu",), "fewer_slots": True}
    default_padding = 8

    def allocate(self, slots, padding):
        return open_buffer(self.library, self.peers, self.geometry, slots, padding)


class Second(First):
    library = SimpleNamespace(__name__="imitation", Buffer=SecondBuffer, buffer=MEMORY)
    limits = {**First.limits, "fewer_slots": False}
