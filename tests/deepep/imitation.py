"""An imitation of DeepEP's V1 `Buffer` on gloo, to test the adapters' logic. It says nothing about DeepEP.

It is at least as strict as commit 567632d: what would fail a host check or trap there raises here. Results of an
asynchronous call are junk until its event or hook is waited for, and low latency receives in a new order every time.
"""

import random
from dataclasses import dataclass

import torch
import torch.distributed as dist

from epgate.subjects.adapters.deepep.fp8 import quantise
from epgate.subjects.kernels.combine import canonical_combine_v1

topk_idx_t = torch.int64
WORLDS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
WIDTHS = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)


def need(holds, what):
    if not holds:
        raise RuntimeError(f"DeepEP would fail or trap: {what}")


def need_dense(name, tensor, dtype=None, dim=2):
    need(tensor.dim() == dim and tensor.is_contiguous(), f"{name} must be contiguous with {dim} dimensions")
    need(dtype in (None, tensor.dtype), f"{name} must be {dtype}")


def need_rows(x, dtype=None, dim=2):
    need_dense("x", x, dtype, dim)
    need(x.data_ptr() % 16 == 0, "x is misaligned")


def as_bytes(tensor):
    return tensor.new_empty(*tensor.shape, 1).copy_(tensor[..., None]).view(torch.uint8).flatten(1)


def junk(shape, dtype):
    return torch.full((*shape, dtype.itemsize), 0xFF, dtype=torch.uint8).view(dtype).view(shape)


@dataclass
class Config:
    def get_nvl_buffer_size_hint(self, hidden_bytes, num_ranks):
        return 128 * (hidden_bytes + 2056)

    def get_rdma_buffer_size_hint(self, hidden_bytes, num_ranks):
        return 128 * (hidden_bytes + 2072) if num_ranks > 8 else 0


class EventOverlap:
    def __init__(self, finish=None):
        self.finish = finish

    def current_stream_wait(self):
        need(self.finish is not None, "there is no event to wait for")
        self.finish()


class Buffer:
    num_sms = 20

    def __init__(self, group, *, num_nvl_bytes, num_rdma_bytes, low_latency_mode, num_qps_per_rank, explicitly_destroy):
        self.group, self.rank, self.world = group, group.rank(), group.size()
        need(num_nvl_bytes % 128 == 0 and num_rdma_bytes % 128 == 0, "sizes must be multiples of 128")
        need(self.world < 8 or self.world % 8 == 0, "unsupported ranks")
        need(not num_rdma_bytes or self.world > 8 or low_latency_mode, "RDMA bytes on one node")
        self.nvl, self.rdma, self.low_latency = num_nvl_bytes, num_rdma_bytes, low_latency_mode
        self.queues, self.explicit = num_qps_per_rank, explicitly_destroy
        self.alive, self.pending, self.layout = True, False, None
        self.shuffler = random.Random(self.rank)
        dist.barrier(group)

    def destroy(self):
        need(self.explicit and self.alive, "destroy needs explicitly_destroy, and works once")
        dist.barrier(self.group)
        self.alive = False

    @staticmethod
    def get_dispatch_config(num_ranks):
        need(num_ranks in WORLDS, "unsupported ranks")
        return Config()

    get_combine_config = get_dispatch_config

    @staticmethod
    def capture():
        return EventOverlap(lambda: None)

    @staticmethod
    def get_low_latency_rdma_size_hint(tokens, hidden, num_ranks, experts):
        return 8 * experts * tokens * hidden

    def _begin(self):
        need(self.alive, "the buffer was destroyed")
        need(not self.pending, "the last call was not waited for")
        filling = torch.are_deterministic_algorithms_enabled() and torch.utils.deterministic.fill_uninitialized_memory
        need(not filling, "torch's NaN fill races with the communication stream")

    def _finish(self, tensors, previous_event=None, async_finish=False, allocate_on_comm_stream=False):
        need(not allocate_on_comm_stream or (previous_event and async_finish), "allocate_on_comm_stream needs both")
        if not async_finish:
            return EventOverlap()
        due = [(tensor, tensor.clone()) for tensor in tensors if tensor is not None]
        for tensor, _ in due:
            tensor.copy_(junk(tensor.shape, tensor.dtype))
        self.pending = True

        def finish():
            self.pending = False
            for tensor, value in due:
                tensor.copy_(value)

        return EventOverlap(finish)

    def _exchange(self, parts, send, receive=None):
        """Rows of several tensors side by side; None stays None."""
        if receive is None:
            counts = torch.empty(self.world, dtype=torch.int64)
            dist.all_to_all_single(counts, torch.tensor(send), group=self.group)
            receive = counts.tolist()
        given = [as_bytes(part) for part in parts if part is not None]
        arrived = torch.empty(sum(receive), sum(part.shape[1] for part in given), dtype=torch.uint8)
        dist.all_to_all_single(arrived, torch.cat(given, dim=1), receive, send, self.group)
        pieces = iter(arrived.split([part.shape[1] for part in given], dim=1))
        moved = [None if part is None else part.new_empty(sum(receive), part.shape[1]) for part in parts]
        for part in moved:
            if part is not None:
                part.view(torch.uint8).copy_(next(pieces))
        return moved, receive

    def get_dispatch_layout(self, topk_idx, num_experts, **timing):
        self._begin()
        need_dense("topk_idx", topk_idx, topk_idx_t)
        need(num_experts > 0 and num_experts % self.world == 0, "experts must divide among ranks")
        valid = (topk_idx >= 0) & (topk_idx < num_experts)
        homes = (topk_idx // (num_experts // self.world)).masked_fill(~valid, -1)
        in_rank = (homes[:, :, None] == torch.arange(self.world)).any(dim=1)
        per_node = in_rank.unflatten(1, (-1, 8)).any(dim=2).sum(dim=0).int() if self.world > 8 else None
        layout = in_rank.sum(dim=0).int(), per_node, topk_idx[valid].bincount(minlength=num_experts).int(), in_rank
        return *layout, self._finish(layout, **timing)

    def dispatch(
        self,
        x,
        *,
        handle=None,
        num_tokens_per_rank=None,
        num_tokens_per_rdma_rank=None,
        is_token_in_rank=None,
        num_tokens_per_expert=None,
        topk_idx=None,
        topk_weights=None,
        **timing,
    ):
        self._begin()
        x, scales = x if isinstance(x, tuple) else (x, None)
        need_rows(x)
        size, top_k = x.shape[1] * x.element_size(), 0 if topk_idx is None else topk_idx.shape[1]
        need(size % 32 == 0 and size <= 16352 and top_k <= 32, "row size or top-k")
        need(self.nvl >= Config().get_nvl_buffer_size_hint(size, self.world), "the buffer is too small")
        need(self.rdma >= Config().get_rdma_buffer_size_hint(size, self.world), "the RDMA buffer is too small")
        need((topk_idx is None) == (topk_weights is None), "ids and weights come together")
        if scales is not None:
            need(x.element_size() == 1 and scales.dtype in (torch.float32, torch.int32), "types of an FP8 pair")
            need(scales.dim() == 2 and len(scales) == len(x) and scales.shape[1] <= 128, "shape of the scales")
            need(self.world <= 8 or scales.shape[1] % 2 == 0, "an odd number of scales misaligns the source")
        if topk_idx is not None:
            need(handle is None, "a handle forbids top-k arguments")
            need_dense("topk_idx", topk_idx, topk_idx_t)
            need_dense("topk_weights", topk_weights, torch.float32)
            need(topk_idx.shape == topk_weights.shape == (len(x), top_k), "shape of ids and weights")
        in_rank, receive = handle or (is_token_in_rank, None)
        need_dense("is_token_in_rank", in_rank, torch.bool)
        need(in_rank.shape == (len(x), self.world), "shape of is_token_in_rank")
        counts = None
        if handle is None:
            need(torch.equal(num_tokens_per_rank, in_rank.sum(dim=0).int()), "num_tokens_per_rank")
            need((num_tokens_per_rdma_rank is not None) == (self.world > 8), "num_tokens_per_rdma_rank")
            local = len(num_tokens_per_expert) // self.world
            need(local <= (64 if self.world > 8 else 128), "too many local experts")
            ones = [1] * self.world
            counts = self._exchange([num_tokens_per_expert.view(self.world, local)], ones, ones)[0][0].sum(0).tolist()
        tokens = in_rank.T.nonzero()[:, 1]
        parts = [None if part is None else as_bytes(part)[tokens].view(part.dtype) for part in (x, scales)]
        parts += [None if part is None else part[tokens] for part in (topk_idx, topk_weights)]
        (rows, scales, ids, weights), receive = self._exchange(parts, in_rank.sum(dim=0).tolist(), receive)
        if ids is not None:
            foreign = ids // local != self.rank
            ids, weights = (ids % local).masked_fill(foreign, -1), weights.masked_fill(foreign, 0.0)
        event = self._finish([rows, scales, ids, weights], **timing)
        return (
            rows if scales is None else (rows, scales),
            ids,
            weights,
            counts,
            None if handle else (in_rank, receive),
            event,
        )

    def combine(self, x, handle, *, topk_weights=None, **timing):
        self._begin()
        in_rank, receive = handle
        need_rows(x, torch.bfloat16)
        need(len(x) == sum(receive) and x.shape[1] % (256 if self.world > 8 else 8) == 0, "shape of x")
        if topk_weights is not None:
            need_dense("topk_weights", topk_weights, torch.float32)
        (rows, weights), _ = self._exchange([x, topk_weights], receive, in_rank.sum(dim=0).tolist())
        ranks, tokens = in_rank.T.nonzero().unbind(1)
        out = torch.zeros(len(in_rank), x.shape[1])
        for first in range(0, self.world, 8):
            node = torch.zeros_like(out)
            for rank in range(first, min(first + 8, self.world)):
                node[tokens[ranks == rank]] += rows[ranks == rank].float()
            out += node.bfloat16().float()
        out = out.bfloat16()
        sums = None if weights is None else torch.zeros(len(out), weights.shape[1]).index_add_(0, tokens, weights)
        return out, sums, self._finish([out, sums], **timing)

    def clean_low_latency_buffer(self, tokens, hidden, experts):
        need(self.low_latency and self.alive, "not a live low-latency buffer")
        dist.barrier(self.group)
        self.layout = None

    def _begin_low_latency(self, ids, capacity, hidden, experts):
        self._begin()
        need(self.low_latency and self.queues >= experts // self.world, "mode or queue pairs")
        need(self.rdma >= self.get_low_latency_rdma_size_hint(capacity, hidden, self.world, experts), "buffer size")
        need(self.layout in (None, (capacity, hidden, experts)), "the shape changed, but the buffer was not cleaned")
        need_dense("topk_idx", ids, topk_idx_t)
        need(hidden in WIDTHS and ids.shape[1] <= 11 and len(ids) <= capacity <= 511, "hidden, top-k or tokens")
        need(
            experts % self.world == 0 and self.world * capacity % 4 == 0 and (ids < experts).all(), "experts, capacity"
        )
        self.layout = capacity, hidden, experts

    def _finish_low_latency(self, tensors, async_finish, return_recv_hook):
        need(not (async_finish and return_recv_hook), "an event and a hook together")
        event = self._finish(tensors, async_finish=async_finish or return_recv_hook)
        return (EventOverlap(), event.finish) if return_recv_hook else (event, None)

    def low_latency_dispatch(
        self,
        x,
        topk_idx,
        capacity,
        experts,
        *,
        use_fp8=True,
        round_scale=False,
        use_ue8m0=False,
        async_finish=False,
        return_recv_hook=False,
    ):
        need_rows(x, torch.bfloat16)
        self._begin_low_latency(topk_idx, capacity, x.shape[1], experts)
        need(len(x) == len(topk_idx) and (round_scale or not use_ue8m0), "tokens, or UE8M0 without round_scale")
        local, room = experts // self.world, self.world * capacity
        token, slot = (topk_idx >= 0).nonzero(as_tuple=True)
        expert, order = topk_idx[token, slot].sort()
        token = token[order]
        need(len(set(zip(token.tolist(), expert.tolist(), strict=True))) == len(token), "a repeated id")
        wire = "fp8_ue8m0" if use_ue8m0 else "fp8_pow2" if round_scale else "fp8"
        parts = [as_bytes(part)[token].view(part.dtype) for part in (quantise(x, wire) if use_fp8 else [x])]
        labels = torch.stack([torch.full_like(token, self.rank), token, expert], dim=1)
        (*parts, labels), _ = self._exchange(
            [*parts, labels], (expert // local).bincount(minlength=self.world).tolist()
        )

        counts, places = [0] * local, [0] * len(labels)
        blocks = self.shuffler.sample(range(self.world), self.world)
        arrivals = [(blocks[source], self.shuffler.random(), e % local) for source, _, e in labels.tolist()]
        for row in sorted(range(len(arrivals)), key=arrivals.__getitem__):
            expert = arrivals[row][2]
            places[row], counts[expert] = expert * room + counts[expert], counts[expert] + 1
        places, counts = torch.tensor(places, dtype=torch.int64), torch.tensor(counts, dtype=torch.int32)
        packed = [junk((local, room, part.shape[1]), part.dtype) for part in parts]
        for whole, part in zip(packed, parts, strict=True):
            whole.flatten(0, 1).view(torch.uint8)[places] = part.view(torch.uint8)
        if use_fp8:
            packed[1] = packed[1].mT.contiguous().mT
        event, hook = self._finish_low_latency([*packed, counts], async_finish, return_recv_hook)
        return tuple(packed) if use_fp8 else packed[0], counts, (places, labels, *self.layout), event, hook

    def low_latency_combine(
        self, x, topk_idx, topk_weights, handle, *, use_logfmt=False, async_finish=False, return_recv_hook=False
    ):
        places, labels, capacity, hidden, experts = handle
        self._begin_low_latency(topk_idx, capacity, hidden, experts)
        need_rows(x, torch.bfloat16, 3)
        need_dense("topk_weights", topk_weights, torch.float32)
        need(x.shape == (experts // self.world, self.world * capacity, hidden), "shape of x")
        need(topk_weights.shape == topk_idx.shape, "shape of the weights")
        rows = x.flatten(0, 1)[places]
        send = labels[:, 0].bincount(minlength=self.world).tolist()
        (rows, labels), _ = self._exchange([logfmt(rows) if use_logfmt else rows, labels], send)
        row_of = torch.full((len(topk_idx), experts + 1), -1)
        row_of[labels[:, 1], labels[:, 2]] = torch.arange(len(rows))
        out = canonical_combine_v1(rows, row_of.gather(1, topk_idx % (experts + 1)), topk_weights.detach())
        return out, *self._finish_low_latency([out], async_finish, return_recv_hook)


def logfmt(rows):
    """A sign and 9 logarithmic bits, for each 512 channels whose magnitudes are all below 1."""
    logs = rows.float().abs().log2().unflatten(1, (-1, 4, 128))
    top = logs.amax(dim=3, keepdim=True)
    bottom = torch.maximum(logs.amin(dim=3, keepdim=True), top - 32)
    step = (top - bottom) / 510
    coded = ((logs - bottom) / step).round() * step + bottom
    engaged = ((top < 0) & (bottom < top)).all(dim=2, keepdim=True).expand_as(logs).flatten(1)
    return torch.where(engaged, coded.exp2().flatten(1).copysign(rows.float()).bfloat16(), rows)
