"""A sound subject of each kind, and the faults on which release 0.1.0 saved the files in `cases`."""

import torch
import torch.distributed as dist
from transport import MyTransport, require

from epgate.subjects.redundant.subject import RedundantExperts


class Transport(MyTransport):
    pass


class TransportNarrowsWeights(Transport):
    def dispatch(self, x, expert_ids, weights):
        return super().dispatch(x, expert_ids, weights.bfloat16().float())


class TransportDetachesWeights(Transport):
    def dispatch(self, x, expert_ids, weights):
        return super().dispatch(x, expert_ids, weights.detach() + 0 * weights)


class TransportReshapes(Transport):
    def dispatch(self, x, expert_ids, weights):
        if x.numel() == len(expert_ids) * self.geometry.hidden:
            x = x.reshape(len(expert_ids), self.geometry.hidden)
        return super().dispatch(x, expert_ids, weights)


class TransportIgnoresStrides(Transport):
    def dispatch(self, x, expert_ids, weights):
        if x.dim() == 2 and x.T.is_contiguous():
            x = x.T.reshape(x.shape)
        return super().dispatch(x, expert_ids, weights)


class Combine:
    kind = "combine"
    reduction = "fp32_products"

    def __init__(self, geometry, device, reverse=False):
        self.reverse = reverse

    def combine(self, rows, slot_to_row, weights):
        rows = torch.cat([rows, rows.new_zeros(1, rows.shape[1])]).float()
        terms = (rows[slot_to_row] * weights.where(slot_to_row >= 0, 0)[..., None]).unbind(1)
        return sum(reversed(terms) if self.reverse else terms).bfloat16()


class CombineNarrowsWeights(Combine):
    def combine(self, rows, slot_to_row, weights):
        return super().combine(rows, slot_to_row, weights.bfloat16().float())


class Experts:
    kind = "experts"
    limits = {"batch_invariant": False}

    def __init__(self, geometry, device):
        pass

    def forward(self, x, expert_ids, weights, w_gate_up, w_down):
        out = torch.zeros(x.shape)
        for expert, (gate_up, down) in enumerate(zip(w_gate_up.float(), w_down.float(), strict=True)):
            tokens, slots = (expert_ids == expert).nonzero(as_tuple=True)
            gate, up = (x.float()[tokens] @ gate_up.T).chunk(2, dim=1)
            rows = (torch.nn.functional.silu(gate) * up) @ down.T
            out = out.index_add(0, tokens, rows * weights[tokens, slots, None])
        return out.bfloat16()


class ExpertsSwapHalves(Experts):
    def forward(self, x, expert_ids, weights, w_gate_up, w_down):
        return super().forward(x, expert_ids, weights, w_gate_up.roll(w_down.shape[2], dims=1), w_down)


class ExpertsDoubleGradient(Experts):
    def forward(self, x, expert_ids, weights, w_gate_up, w_down):
        return super().forward(x, expert_ids, weights, w_gate_up, 2 * w_down - w_down.detach())


class Layer(Experts):
    kind = "layer"
    limits = {"batch_invariant": False, "backward": False}

    def __init__(self, group, geometry, device):
        self.group = group

    def gather(self, mine):
        parts = [torch.empty_like(mine) for _ in range(self.group.size())]
        dist.all_gather(parts, mine.detach().contiguous(), self.group)
        return parts

    def forward(self, x, expert_ids, weights, w_gate_up, w_down):
        return super().forward(x, expert_ids, weights, *(torch.cat(self.gather(w)) for w in (w_gate_up, w_down)))


class LayerReversesRanks(Layer):
    def gather(self, mine):
        return super().gather(mine)[::-1]


class Wgrad:
    kind = "wgrad"

    def __init__(self, geometry, device):
        self.shape = geometry.experts, geometry.hidden, geometry.intermediate

    def accumulate(self, grad_rows, act_rows, offsets, out):
        require("out", out, self.shape, torch.float32)
        ends = offsets.tolist()
        for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            out[expert] += grad_rows[start:end].float().T @ act_rows[start:end].float()


class WgradOverwrites(Wgrad):
    def accumulate(self, grad_rows, act_rows, offsets, out):
        super().accumulate(grad_rows, act_rows, offsets, out.zero_())


class Redundant(RedundantExperts):
    pass


class RedundantForgetsPrefetch(Redundant):
    def prefetch(self, handle):
        pass

    def compute(self, rows, handle):
        return rows.clone()
