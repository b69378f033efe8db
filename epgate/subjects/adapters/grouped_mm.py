"""PyTorch's `grouped_mm`, as the subjects `grouped-mm` (experts) and `grouped-mm-wgrad`.

The GEMMs are the library's. The glue keeps it away from what it leaves undefined: it writes nothing past the last
offset, some GPUs leave junk in the gradient of an empty group, and it checks neither offsets nor the buffer.
"""

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

from epgate.subjects.kernels.arguments import require, resolved
from epgate.subjects.protocols import Geometry

ALIGN = 8  # BF16 elements: every stride must be a multiple of 16 bytes
MOST_GROUPS = 1023  # on CUDA, one thread block prepares all groups


def _dense(tensor: Tensor) -> Tensor:
    """Contiguous, with the strides of a fresh tensor, and 16-byte aligned."""
    fresh = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and 1 not in tensor.shape
    return tensor if fresh else tensor.clone(memory_format=torch.contiguous_format)


def _starts(ends: Tensor) -> Tensor:
    return torch.cat([ends.new_zeros(1), ends[:-1]])


class _Groups:
    """Rows sorted by expert, with each expert's padded by zero rows to a multiple of ALIGN, and to at least ALIGN."""

    def __init__(self, counts: Tensor, rows: int) -> None:
        padded = ((counts + ALIGN - 1) // ALIGN).clamp(min=1) * ALIGN
        ends = padded.cumsum(0)
        self.offsets, self.size = ends.int(), int(ends[-1])
        shift = (_starts(ends) - _starts(counts.cumsum(0))).repeat_interleave(counts, output_size=rows)
        self.places = torch.arange(rows, device=counts.device) + shift

    def pad(self, rows: Tensor) -> Tensor:
        return rows.new_zeros(self.size, rows.shape[1]).index_copy(0, self.places, rows)


class GroupedMM:
    kind = "experts"
    reduction = "fp32_products"
    # PyTorch chooses its kernel by shape, and promises nothing about a row's bits in another batch.
    limits = {
        "width_multiple": ALIGN,
        "intermediate_multiple": ALIGN,
        "max_local_experts": MOST_GROUPS,
        "batch_invariant": False,
    }

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.geometry, self.device = geometry, resolved(device)

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        hidden, inner, experts = self.geometry.hidden, self.geometry.intermediate, self.geometry.experts
        require("x", x, torch.bfloat16, ("T", hidden), self.device)
        require("expert_ids", expert_ids, torch.int64, (len(x), self.geometry.top_k), self.device)
        require("weights", weights, torch.float32, tuple(expert_ids.shape), self.device)
        require("w_gate_up", w_gate_up, torch.bfloat16, (experts, 2 * inner, hidden), self.device)
        require("w_down", w_down, torch.bfloat16, (experts, hidden, inner), self.device)
        if ((expert_ids < -1) | (expert_ids >= experts)).any():
            raise ValueError(f"expert_ids must be -1 or lie in 0 to {experts - 1}")

        (tokens, top_k), ids = expert_ids.shape, expert_ids.flatten()
        routes = ids.argsort(stable=True)[int((ids < 0).sum()) :]
        groups = _Groups(torch.bincount(ids[routes], minlength=experts), len(routes))
        # Every index below is used once, so no backward pass adds in an order that atomics decide.
        rows = groups.pad(x.float()[:, None].expand(-1, top_k, -1).bfloat16().flatten(0, 1).index_select(0, routes))
        gate, up = grouped_mm(rows, _dense(w_gate_up).mT, offs=groups.offsets).float().chunk(2, dim=1)
        outputs = grouped_mm((silu(gate) * up).bfloat16(), _dense(w_down).mT, offs=groups.offsets)

        products = outputs.index_select(0, groups.places).float() * weights.flatten().index_select(0, routes)[:, None]
        by_slot = products.new_zeros(tokens * top_k, hidden).index_copy(0, routes, products).view(tokens, top_k, hidden)
        return sum(by_slot.unbind(1), products.new_zeros(())).bfloat16()


class GroupedMMWgrad:
    kind = "wgrad"
    limits = {"width_multiple": ALIGN, "intermediate_multiple": ALIGN, "max_local_experts": MOST_GROUPS}

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.geometry, self.device = geometry, resolved(device)

    def accumulate(self, grad_rows: Tensor, act_rows: Tensor, offsets: Tensor, out: Tensor) -> None:
        hidden, inner, experts = self.geometry.hidden, self.geometry.intermediate, self.geometry.experts
        require("grad_rows", grad_rows, torch.bfloat16, ("N", hidden), self.device)
        require("act_rows", act_rows, torch.bfloat16, (len(grad_rows), inner), self.device)
        require("offsets", offsets, torch.int32, (experts,), self.device)
        require("out", out, torch.float32, (experts, hidden, inner), self.device)
        counts = (offsets - _starts(offsets)).long()
        used = int(offsets[-1])
        if used > len(grad_rows) or (counts < 0).any():
            raise ValueError(f"offsets must not decrease, and must lie in 0 to {len(grad_rows)}, the number of rows")

        groups = _Groups(counts, used)
        # The result has the operands' dtype, so BF16 operands would round the addend.
        grad, act = (groups.pad(rows[:used]).float() for rows in (grad_rows, act_rows))
        out += grouped_mm(grad.T, act, offs=groups.offsets)

    def receipt_notes(self) -> list[str]:
        return ["FP32 operands, because grouped_mm rounds its result to their dtype"]
