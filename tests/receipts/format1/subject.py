"""The receipts here bind the bytes of this folder's Python files, and their private key is gone. Edit nothing."""

import torch
import torch.distributed as dist
from exchange import gather


class Sound:
    kind = "transport"
    limits = {"backward": False}

    def __init__(self, group, geometry, device):
        self.group, self.rank = group, dist.get_rank(group)
        self.local_experts = geometry.experts // dist.get_world_size(group)

    def dispatch(self, x, expert_ids, weights):
        sent = gather(self.group, (x, expert_ids))
        ids = torch.cat([ids for _, ids in sent])
        tokens, slots = (ids // self.local_experts == self.rank).nonzero(as_tuple=True)
        first = sum(len(rows) for rows, _ in sent[: self.rank])
        rows = torch.cat([rows for rows, _ in sent])[tokens]
        return rows, ids[tokens, slots], (tokens, slots, first, weights, expert_ids >= 0)

    def combine(self, rows, handle):
        tokens, slots, first, weights, active = handle
        terms = torch.zeros(*weights.shape, rows.shape[1])
        for its_rows, its_tokens, its_slots in gather(self.group, (rows, tokens, slots)):
            mine = (its_tokens >= first) & (its_tokens < first + len(weights))
            terms[its_tokens[mine] - first, its_slots[mine]] = its_rows[mine].float()
        return (terms * torch.where(active, weights, 0)[..., None]).sum(1).bfloat16()


class Faulty(Sound):
    def combine(self, rows, handle):
        return super().combine(rows * 2, handle)
