"""Sound experts in every form. Each fault in a form changes one step of one."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from epgate.subjects.faults import sound
from epgate.subjects.faults.transports import exchange
from epgate.subjects.kernels.arguments import require, resolved
from epgate.subjects.protocols import ACTIVATIONS, Geometry
from epgate.subjects.transports.routes import check_dispatch


class AnyForm:
    """One expert after another, with every step of the activation rounded to `dtype`."""

    kind = "experts"
    activations: tuple[str, ...] = ACTIVATIONS
    features: tuple[str, ...] = ("bias", "weight-on-input", "expert-map")
    dtype = torch.float64

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.geometry, self.device, self.local = geometry, resolved(device), geometry.experts
        self.limit, self.alpha = geometry.activation.limit or math.inf, geometry.activation.alpha or 1.0

    def forward(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor, **more: Tensor
    ) -> Tensor:
        if "expert_map" in more:
            expert_ids = self.local_ids(expert_ids, more.pop("expert_map"))
        check_dispatch(self.geometry, self.device, x, expert_ids, weights)
        stacks = self.read({"w_gate_up": w_gate_up, "w_down": w_down, **more})
        token, slot = (expert_ids >= 0).nonzero(as_tuple=True)
        experts, order = expert_ids[token, slot].sort(stable=True)
        token, slot = token[order], slot[order]
        rows, shares = x.to(self.dtype)[token], weights[token, slot, None].to(self.dtype)
        outputs = self.weighted(rows, shares, experts, stacks)
        return outputs.new_zeros(x.shape).index_add(0, token, outputs).bfloat16()

    def local_ids(self, expert_ids: Tensor, expert_map: Tensor) -> Tensor:
        return expert_map[expert_ids].long().masked_fill(expert_ids < 0, -1)

    def read(self, stacks: dict[str, Tensor]) -> dict[str, Tensor]:
        hidden, inner = self.geometry.hidden, self.geometry.intermediate
        first = inner * (1 + self.geometry.activation.gated)
        shapes = {"w_gate_up": (first, hidden), "w_down": (hidden, inner), "b_gate_up": (first,), "b_down": (hidden,)}
        for name, stack in stacks.items():
            require(name, stack, torch.bfloat16, (self.local, *shapes[name]), self.device)
        return {name: stack.to(self.dtype) for name, stack in stacks.items()}

    def weighted(self, rows: Tensor, shares: Tensor, experts: Tensor, stacks: dict[str, Tensor]) -> Tensor:
        if self.geometry.weight_on_input:
            return self.experts(rows * shares, experts, stacks)
        return self.experts(rows, experts, stacks) * shares

    def experts(self, rows: Tensor, experts: Tensor, stacks: dict[str, Tensor]) -> Tensor:
        first = self.project(rows, experts, stacks["w_gate_up"], stacks.get("b_gate_up"))
        act = self.activate(*first.chunk(2, dim=1)) if self.geometry.activation.gated else self.square(first)
        return self.project(act, experts, stacks["w_down"], stacks.get("b_down"))

    def project(self, rows: Tensor, experts: Tensor, stack: Tensor, bias: Tensor | None) -> Tensor:
        # Idle experts take part too, so that their gradients are zeros and the output always hangs on its inputs.
        parts = rows.split(experts.bincount(minlength=self.local).tolist())
        products = torch.cat([part @ weight.T for part, weight in zip(parts, stack.unbind(), strict=True)])
        return products if bias is None else products + bias[experts]

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.gate(gate) * self.up(up)

    def gate(self, gate: Tensor) -> Tensor:
        activation = self.geometry.activation
        if activation.name == "geglu":
            return 0.5 * gate * (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)))
        if activation.beta:
            return activation.beta * torch.tanh(gate / activation.beta) * gate.sigmoid()
        if activation.name == "swiglu-clamp-after":
            return (gate * gate.sigmoid()).clamp(max=self.limit)
        gate = gate.clamp(max=self.limit) if activation.limit else gate
        return gate * (self.alpha * gate).sigmoid()

    def up(self, up: Tensor) -> Tensor:
        activation = self.geometry.activation
        if activation.linear_beta:
            return activation.linear_beta * torch.tanh(up / activation.linear_beta)
        up = up.clamp(-self.limit, self.limit) if activation.limit else up
        return up + 1 if activation.alpha else up

    def square(self, up: Tensor) -> Tensor:
        return up.relu().square()


class AnyFormInBF16(AnyForm):
    limits = {"batch_invariant": False, "devices": ("cpu",)}
    dtype = torch.bfloat16


@sound
class OpenAIInBF16(AnyFormInBF16):
    """gpt-oss's experts with their biases, rounded to BF16 at every step, on a shard too."""

    activations = ("swiglu-oai",)
    features = ("bias", "expert-map")


class AnyFormOnRanks(AnyForm):
    """A whole layer: each row goes to its expert's rank by all-to-all."""

    kind = "layer"
    features: tuple[str, ...] = ("bias", "weight-on-input")

    def __init__(self, group: dist.ProcessGroup, geometry: Geometry, device: torch.device) -> None:
        super().__init__(geometry, device)
        self.group, self.local = group, geometry.experts // group.size()

    def experts(self, rows: Tensor, experts: Tensor, stacks: dict[str, Tensor]) -> Tensor:
        sending, each = experts.bincount(minlength=self.geometry.experts), [self.local] * self.group.size()
        arriving = exchange(sending, each, each, self.group)
        sent, received = (counts.view(-1, self.local).sum(dim=1).tolist() for counts in (sending, arriving))
        local, order = (torch.repeat_interleave(arriving) % self.local).sort(stable=True)
        outputs = super().experts(exchange(rows, sent, received, self.group)[order], local, stacks)
        return exchange(outputs[order.argsort()], received, sent, self.group)
