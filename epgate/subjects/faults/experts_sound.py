"""Sound `experts` and `layer` subjects that differ in legal ways. Each fault of those kinds changes one step of one."""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import silu

from epgate.subjects.faults import sound
from epgate.subjects.faults.transports import exchange
from epgate.subjects.kernels.arguments import require, resolved
from epgate.subjects.protocols import Geometry
from epgate.subjects.transports.routes import check_dispatch


class Loop:
    """One expert after another in FP64, which is so much wider than the result that no batch changes its bytes."""

    kind = "experts"
    dtype = torch.float64

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.geometry, self.device, self.local = geometry, resolved(device), geometry.experts

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        check_dispatch(self.geometry, self.device, x, expert_ids, weights)
        stacks = self.read("w_gate_up", w_gate_up), self.read("w_down", w_down)
        token, slot, experts = self.routes(expert_ids)
        outputs = self.experts(self.gather(x, token), experts, *stacks)
        return self.combine(outputs, weights[token, slot, None], token, len(x))

    def shape_of(self, name: str) -> tuple[int, int, int]:
        hidden, inner = self.geometry.hidden, self.geometry.intermediate
        return (self.local, hidden, inner) if name == "w_down" else (self.local, 2 * inner, hidden)

    def read(self, name: str, stack: Tensor) -> Tensor:
        require(name, stack, torch.bfloat16, self.shape_of(name), self.device)
        return stack.to(self.dtype)

    def routes(self, expert_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The token, slot and expert of each active route, by expert."""
        token, slot = (expert_ids >= 0).nonzero(as_tuple=True)
        experts, order = expert_ids[token, slot].sort(stable=True)
        return token[order], slot[order], experts

    def gather(self, x: Tensor, token: Tensor) -> Tensor:
        return x.to(self.dtype)[token]

    def experts(self, rows: Tensor, experts: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        counts = experts.bincount(minlength=self.local).tolist()
        gate, up = self.project(rows, counts, w_gate_up).chunk(2, dim=1)
        return self.project(self.activate(gate, up), counts, w_down)

    def project(self, rows: Tensor, counts: list[int], stack: Tensor) -> Tensor:
        # Idle experts take part too, so that their gradients are zeros and the output always hangs on its inputs.
        return torch.cat([self.gemm(*pair) for pair in zip(rows.split(counts), stack.unbind(), strict=True)])

    def gemm(self, rows: Tensor, weight: Tensor) -> Tensor:
        return rows @ weight.T

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return silu(gate) * up

    def combine(self, outputs: Tensor, shares: Tensor, token: Tensor, tokens: int) -> Tensor:
        total = outputs.new_zeros(tokens, outputs.shape[1])
        return total.index_add(0, token, (outputs * shares).to(total.dtype)).bfloat16()


@sound
class LoopInBF16(Loop):
    """Rounds every intermediate and the routing weights to BF16, and leaves the GEMMs to the library."""

    limits = {"batch_invariant": False, "devices": ("cpu",)}
    dtype = torch.bfloat16

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return gate * gate.sigmoid() * up

    def combine(self, outputs: Tensor, shares: Tensor, token: Tensor, tokens: int) -> Tensor:
        return super().combine(outputs, shares.bfloat16(), token, tokens)


class _IntoMainGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: Tensor, owner: "MainGradLoop", name: str) -> Tensor:
        ctx.add = lambda grad: owner.accumulate(name, stack.main_grad, grad)  # type: ignore[attr-defined]
        return stack.to(owner.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ctx.add(grad)
        return None, None, None


@sound
class MainGradLoop(Loop):
    """Keeps FP64 until the output, and adds its weight gradients into `main_grad`."""

    features = ("main-grad",)

    def read(self, name: str, stack: Tensor) -> Tensor:
        if not (stack.requires_grad and hasattr(stack, "main_grad")):
            return super().read(name, stack)
        require(name, stack, torch.bfloat16, self.shape_of(name), self.device)
        self.check_main_grad(name, stack.main_grad)
        return cast(Tensor, _IntoMainGrad.apply(stack, self, name))  # type: ignore[no-untyped-call]

    def check_main_grad(self, name: str, main_grad: Tensor) -> None:
        require(f"{name}.main_grad", main_grad, torch.float32, self.shape_of(name), self.device)

    def accumulate(self, name: str, main_grad: Tensor, grad: Tensor) -> None:
        main_grad += grad


@sound
class LoopOnRanks(Loop):
    """A whole layer: each row goes to its expert's rank by all-to-all, and is weighted when it has come back."""

    kind = "layer"

    def __init__(self, group: dist.ProcessGroup, geometry: Geometry, device: torch.device) -> None:
        super().__init__(geometry, device)
        self.group, self.local = group, geometry.experts // group.size()

    def experts(self, rows: Tensor, experts: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        sending = experts.bincount(minlength=self.geometry.experts)
        each = [self.local] * self.group.size()
        arriving = self.exchange(sending, each, each)
        sent, received = (counts.view(-1, self.local).sum(dim=1).tolist() for counts in (sending, arriving))
        local, order = (torch.repeat_interleave(arriving) % self.local).sort(stable=True)
        outputs = self.local_experts(self.exchange(rows, sent, received)[order], local, w_gate_up, w_down)
        return self.exchange(outputs[order.argsort()], received, sent)

    def local_experts(self, rows: Tensor, experts: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        return super().experts(rows, experts, w_gate_up, w_down)

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return exchange(rows, sent, received, self.group)
