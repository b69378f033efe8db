"""An imitation of DeepEP V2's buffer on gloo, to test the adapters' logic. It says nothing about DeepEP.

It is at least as strict as commit dd758ca within one NVLink domain. Rows arrive in a new order every time unless it is
deterministic, and whatever V2 leaves unwritten is junk.
"""

import random
from types import SimpleNamespace

import imitation
import torch
import torch.distributed as dist
from imitation import as_bytes, junk, need, need_dense, need_rows

from epgate.subjects.protocols import round_up

topk_idx_t = torch.int64
COMPILED = []  # for each call, what V2 would compile its kernels for


def dispatch_bytes(world, tokens, row, scales, top_k):
    return world * tokens * (row + round_up(4 * scales, 32) + round_up(12 * top_k + 4, 32))


def combine_bytes(world, tokens, hidden, top_k, multiple):
    return (min(world, top_k) if multiple else top_k) * tokens * (2 * hidden + round_up(8 * top_k, 32))


def reduce(rows):
    """BF16 rows, in order."""
    if len(rows) == 2:
        return rows[0] + rows[1]
    return sum((row.float() for row in rows), torch.zeros(())).bfloat16()


def placed(part, places, count, zeroed=0):
    """Junk, but for `part` at `places` and zeros in the first `zeroed` rows."""
    if part is None:
        return None
    whole = junk((count, part.shape[1]), part.dtype)
    whole.view(torch.uint8)[:zeroed] = 0
    whole.view(torch.uint8)[places] = as_bytes(part)
    return whole


def taken(part, index):
    return None if part is None else as_bytes(part)[index].view(part.dtype)


class ElasticBuffer:
    capture = staticmethod(imitation.Buffer.capture)
    _begin, _exchange = imitation.Buffer._begin, imitation.Buffer._exchange

    def __init__(
        self,
        group,
        *,
        num_bytes,
        deterministic,
        allow_hybrid_mode,
        allow_multiple_reduction,
        explicitly_destroy,
        num_cpu_timeout_secs=300,
    ):
        self.recording = num_cpu_timeout_secs < 0  # only then are calls made on one rank alone, and never run
        need(explicitly_destroy and not allow_hybrid_mode, "the imitation has neither a destructor nor hybrid mode")
        self.group, self.rank, self.world = group, group.rank(), group.size()
        self.num_bytes, self.deterministic, self.multiple = num_bytes, deterministic, allow_multiple_reduction
        self.alive, self.pending, self.shuffler = True, False, random.Random(self.rank)
        dist.barrier(group)

    def destroy(self):
        dist.barrier(self.group)
        self.alive = False

    def barrier(self, sequential):
        COMPILED.append(("barrier",))

    def get_comm_stream(self):
        pass

    @staticmethod
    def get_buffer_size_hint(group, tokens, hidden, top_k, *, allow_hybrid_mode, allow_multiple_reduction):
        """Not rounded up, so that a size which is only a little short shows."""
        back = combine_bytes(group.size(), tokens, hidden, top_k, allow_multiple_reduction)
        return max(dispatch_bytes(group.size(), tokens, 2 * hidden, 0, top_k), back)

    def _finish(self, tensors, previous_event=None, async_with_compute_stream=False, allocate_on_comm_stream=False):
        need(allocate_on_comm_stream or not previous_event, "previous_event needs allocate_on_comm_stream")
        return imitation.Buffer._finish(self, tensors, async_finish=async_with_compute_stream)

    def dispatch(
        self,
        x,
        *,
        num_experts,
        num_max_tokens_per_rank,
        expert_alignment,
        num_sms,
        do_expand,
        do_zero_padding,
        topk_idx=None,
        topk_weights=None,
        handle=None,
        do_cpu_sync=None,
        **timing,
    ):
        self._begin()
        x, scales = x if isinstance(x, tuple) else (x, None)
        need((topk_idx is None) != (handle is None) and not (handle and do_cpu_sync), "ids, or a handle and no sync")
        ids, capacity, local = handle.ids if handle else topk_idx, num_max_tokens_per_rank, num_experts // self.world
        need_rows(x)
        need_dense("topk_idx", ids, topk_idx_t)
        size, top_k, words = x.shape[1] * x.element_size(), ids.shape[1], 0 if scales is None else scales.shape[1]
        need(size % 32 == 0 and top_k <= 32 and len(ids) == len(x) <= capacity, "row size, top-k or tokens")
        need(num_experts % self.world == 0 and local <= 256 and num_experts <= 2048 and num_sms > 0, "experts or SMs")
        need(dispatch_bytes(self.world, capacity, size, words, top_k) <= self.num_bytes, "the buffer is too small")
        need(do_expand or not do_zero_padding, "zero padding without the expanded layout")
        name = "cached dispatch" if handle else "waiting dispatch" if do_cpu_sync else "dispatch"
        COMPILED.append((name, size, words, capacity, local, top_k, expert_alignment, do_expand, num_sms))
        if self.recording:
            need(not do_cpu_sync, "no counts came")
            rows = x.new_empty(self.world * capacity, x.shape[1])
            made = SimpleNamespace(ids=ids, capacity=capacity, local=local, expand=do_expand, used=0, room=len(rows))
            return rows if scales is None else (rows, scales), None, None, made, None
        need(all(len({*token} - {-1}) == top_k - token.count(-1) for token in ids.tolist()), "a repeated id")

        in_rank = ((ids // local)[:, :, None] == torch.arange(self.world)).any(dim=1)
        tokens, sent = in_rank.T.nonzero()[:, 1], in_rank.sum(dim=0).tolist()
        parts = [taken(part, tokens) for part in (x, scales, topk_weights, ids)]
        (*parts, arrived), received = self._exchange(parts, sent)
        arrived = (arrived % local).masked_fill(arrived // local != self.rank, -1)
        if handle is None:
            made = self._lay_out(arrived, received, local, capacity, do_expand, expert_alignment, do_cpu_sync)
            vars(made).update(ids=ids, tokens=tokens, sent=sent, received=received, capacity=capacity, local=local)
        else:
            need((handle.expand, handle.capacity) == (do_expand, capacity), "a handle of another layout")
        layout = handle or made
        rows, scales, weights = (taken(part, layout.row) for part in parts)
        if do_expand and weights is not None:
            weights = weights.gather(1, layout.slot[:, None])
        zeroed = layout.used * do_zero_padding
        rows, scales, weights = (placed(part, layout.places, layout.room, zeroed) for part in (rows, scales, weights))
        if do_expand:
            arrived, weights = None, None if weights is None else weights[:, 0]
        else:
            arrived = placed(arrived[layout.row], layout.places, layout.room, zeroed=layout.room)  # 0 is an expert
        event = self._finish([rows, scales, arrived, weights], **timing)
        return rows if scales is None else (rows, scales), arrived, weights, layout, event

    def _lay_out(self, ids, received, local, capacity, expand, alignment, cpu_sync):
        """Arrival `row`, for its `slot` if expanded, is put at `places`."""
        counts = ids[ids >= 0].bincount(minlength=local)
        padded = round_up(counts, alignment)
        row, slot = (ids >= 0).nonzero(as_tuple=True) if expand else (torch.arange(len(ids)),) * 2
        order = torch.tensor(self.shuffler.sample(range(len(row)), len(row)), dtype=torch.int64)
        row, slot = (row, slot) if self.deterministic else (row[order], slot[order])
        places, used, worst = torch.arange(len(row)), len(row), self.world * capacity
        if expand:
            experts, order = ids[row, slot].sort(stable=True)
            row, slot, places = (
                row[order],
                slot[order],
                places + ((padded - counts).cumsum(0) - padded + counts)[experts],
            )
            used, worst = int(padded.sum()), worst * min(local, ids.shape[1]) + alignment * local
        return SimpleNamespace(
            row=row,
            slot=slot,
            places=places,
            used=used,
            room=used if cpu_sync else worst,
            expand=expand,
            num_recv_tokens_per_expert_list=padded.tolist() if cpu_sync else [],
            num_unaligned_recv_tokens_per_expert=counts.int() if expand else None,
            psum_num_recv_tokens_per_expert=(padded.cumsum(0) - (padded - counts) * expand).int(),
            psum_num_recv_tokens_per_scaleup_rank=torch.tensor(received).cumsum(0).int(),
        )

    def combine(self, x, handle, *, topk_weights=None, **timing):
        self._begin()
        need_rows(x, torch.bfloat16)
        (tokens, top_k), hidden = handle.ids.shape, x.shape[1]
        need(hidden % 256 == 0 and (len(x) >= handle.used if handle.expand else len(x) == handle.room), "shape of x")
        size = combine_bytes(self.world, handle.capacity, hidden, top_k, self.multiple)
        need(size <= self.num_bytes, "the buffer is too small")
        COMPILED.append(("combine", hidden, handle.capacity, handle.local, top_k, handle.expand, self.multiple))
        if self.recording:
            return None
        every_route, count = handle.expand and not self.multiple, sum(handle.received)
        weights = None
        if topk_weights is not None:
            need(not every_route, "weights in a single reduction")
            need_dense("topk_weights", topk_weights, torch.float32, 1 if handle.expand else 2)
            need(len(topk_weights) == len(x), "shape of the weights")
            weights = torch.zeros(count, top_k)
            weights[(handle.row, handle.slot) if handle.expand else handle.row] = topk_weights[handle.places]
        # Every slot's row goes home, and the sums of both ranks are done there.
        slots = x.new_zeros(count, top_k if handle.expand else 1, hidden)
        slots[handle.row, handle.slot * handle.expand] = x[handle.places]
        (slots, weights), _ = self._exchange([slots.flatten(1), weights], handle.received, handle.sent)
        slots = slots.unflatten(1, (-1, hidden))
        ranks = torch.arange(self.world).repeat_interleave(torch.tensor(handle.sent))
        row_of = {pair: at for at, pair in enumerate(zip(handle.tokens.tolist(), ranks.tolist(), strict=True))}
        out, back = x.new_empty(tokens, hidden), None if weights is None else torch.zeros(tokens, top_k)
        for token, homes in enumerate((handle.ids // handle.local).tolist()):
            partial_sums = {}
            for slot, rank in enumerate(homes):
                if rank >= 0:
                    key, at = slot if every_route else rank, row_of[token, rank]
                    before = partial_sums.pop(key, []) * handle.expand  # and so it moves to the end
                    partial_sums[key] = [*before, slots[at, slot * handle.expand]]
                    if back is not None:
                        back[token, slot] = weights[at, slot]
            out[token] = reduce([rows[0] if len(rows) == 1 else reduce(rows) for rows in partial_sums.values()])
        return out, back, self._finish([out, back], **timing)
