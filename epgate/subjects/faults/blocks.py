"""Sound blocks for every form, in steps that a fault can replace one at a time."""

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu

from epgate.subjects.faults import sound
from epgate.subjects.faults.routers import LowestIdWins, PlainRouter
from epgate.subjects.protocols import Geometry

More = dict[str, Tensor]


class PlainBlock:
    """An FP32 router, then one expert at a time in BF16."""

    kind = "block"
    activations: tuple[str, ...] = ("swiglu", "swiglu-clamp", "swiglu-oai", "geglu", "relu2")
    features: tuple[str, ...] = ("bias", "weight-on-input", "logit-bias", "expert-scale")
    limits: dict[str, object] = {"batch_invariant": False}
    router_class: type[PlainRouter] = PlainRouter

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        if not self.follows(geometry):
            raise NotImplementedError("this recipe would show nothing more")
        self.geometry, self.router = geometry, self.router_class(geometry, device)

    def follows(self, geometry: Geometry) -> bool:
        return True

    def forward(self, x: Tensor, w_router: Tensor, w_gate_up: Tensor, w_down: Tensor, **more: Tensor) -> Tensor:
        ids, weights = self.route(self.logits(x, w_router, more), more)
        out = self.routed(x, ids, weights, w_gate_up, w_down, more)
        return self.joined(out, self.shared(x, more)) if "shared_down" in more else out

    def logits(self, x: Tensor, w_router: Tensor, more: More) -> Tensor:
        return linear(x, w_router, more.get("logit_bias")).float()

    def route(self, logits: Tensor, more: More) -> tuple[Tensor, Tensor]:
        ids, weights = self.router.route(logits, more.get("router_bias"))
        return ids, weights * more["expert_scale"][ids] if "expert_scale" in more else weights

    def routed(self, x: Tensor, ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor, more: More) -> Tensor:
        out, on_input = torch.zeros_like(x), self.geometry.weight_on_input
        biases = [more[name].unbind() if name in more else [None] * len(w_down) for name in ("b_gate_up", "b_down")]
        for expert, (first, down, b_first, b_down) in enumerate(zip(w_gate_up, w_down, *biases, strict=True)):
            token, slot = (ids == expert).nonzero(as_tuple=True)
            if len(token):
                share, rows = weights[token, slot, None].to(x.dtype), x[token]
                hidden = self.activate(linear(rows * share if on_input else rows, first, b_first))
                rows = linear(hidden, down, b_down)
                out = out.index_add(0, token, rows if on_input else rows * share)
        return out

    def shared(self, x: Tensor, more: More) -> Tensor:
        out = linear(self.activate(linear(x, more["shared_gate_up"])), more["shared_down"])
        return out * linear(x, more["shared_gate"]).sigmoid() if "shared_gate" in more else out

    def joined(self, routed: Tensor, shared: Tensor) -> Tensor:
        return routed + shared

    def activate(self, first: Tensor) -> Tensor:
        activation = self.geometry.activation
        if not activation.gated:
            return first.relu().square()
        gate, up = first.chunk(2, dim=-1)
        if activation.limit is not None:
            gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        if activation.alpha is not None:
            return gate * (gate * activation.alpha).sigmoid() * (up + 1)
        return (gelu(gate, approximate="tanh") if activation.name == "geglu" else silu(gate)) * up


@sound
class BlockInFP64(PlainBlock):
    """Rounds only its result, and so gives a token the same bytes in any batch."""

    limits: dict[str, object] = {"max_tokens": 300}
    router_class: type[PlainRouter] = LowestIdWins

    def follows(self, geometry: Geometry) -> bool:
        return geometry.shared_gate

    def forward(self, x: Tensor, w_router: Tensor, w_gate_up: Tensor, w_down: Tensor, **more: Tensor) -> Tensor:
        wide = {name: tensor if name == "router_bias" else tensor.double() for name, tensor in more.items()}
        return super().forward(x.double(), w_router.double(), w_gate_up.double(), w_down.double(), **wide).bfloat16()


@sound
class BlockScalesItsSum(PlainBlock):
    """Applies the routed scale to the experts' sum, in BF16, and not to the weights."""

    limits = {**PlainBlock.limits, "max_tokens": 300}

    def follows(self, geometry: Geometry) -> bool:
        return geometry.router.group_score == "top2"

    def routed(self, x: Tensor, ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor, more: More) -> Tensor:
        scale = self.geometry.router.scale
        return super().routed(x, ids, weights / scale, w_gate_up, w_down, more) * scale
