"""Dispatch, SwiGLU experts and combine, on every rank. Replace the end of `forward` with a call to yours."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import linear, silu

from epgate.subjects.transports.all_to_all import AllToAll


def expert(rows: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
    gate, up = linear(rows.float(), w_gate_up.float()).chunk(2, dim=1)
    return linear(silu(gate) * up, w_down.float()).bfloat16()


class MyLayer:
    kind = "layer"
    reduction = "canonical_v1"  # how it sums a token's slots; outputs are held to that, bit for bit
    limits = {"batch_invariant": False}  # torch picks a GEMM kernel by the number of rows

    def __init__(self, group: dist.ProcessGroup, geometry: Any, device: torch.device) -> None:
        self.geometry, self.local = geometry, geometry.experts // group.size()
        self.transport = AllToAll(group, geometry, device)  # it refuses bad tokens, ids and routing weights

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        """[T,H], global ids [T,K], [T,K], and this rank's L experts, [L,2I,H] and [L,H,I] -> [T,H]."""
        hidden, inner = self.geometry.hidden, self.geometry.intermediate
        for stack, shape in ((w_gate_up, (self.local, 2 * inner, hidden)), (w_down, (self.local, hidden, inner))):
            if stack.shape != shape or stack.dtype != torch.bfloat16:
                raise ValueError(f"expert weights are {stack.dtype} {list(stack.shape)}, required BF16 {list(shape)}")

        rows, row_experts, handle = self.transport.dispatch(x, expert_ids, weights)
        local, order = (row_experts % self.local).sort(stable=True)
        groups = rows[order].split(local.bincount(minlength=self.local).tolist())
        # Idle experts run too, so that a rank with no rows still joins the backward pass.
        outputs = torch.cat(list(map(expert, groups, w_gate_up.unbind(), w_down.unbind())))
        return self.transport.combine(outputs[order.argsort()], handle)
