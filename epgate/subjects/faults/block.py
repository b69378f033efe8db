"""Seeded faults of whole blocks: one for each part, and one for each common gate."""

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from epgate.subjects.faults import fault
from epgate.subjects.faults.blocks import BlockInFP64, More, PlainBlock
from epgate.subjects.protocols import Geometry


class _LikeV3(PlainBlock):
    def follows(self, geometry: Geometry) -> bool:
        return geometry.router.group_score == "top2"


class _LikeQwen35(PlainBlock):
    def follows(self, geometry: Geometry) -> bool:
        return geometry.shared_gate


class _LikeGptOss(PlainBlock):
    def follows(self, geometry: Geometry) -> bool:
        return geometry.bias


def _without(more: More, name: str) -> More:
    return {key: tensor for key, tensor in more.items() if key != name}


@fault("choice")
class ScaleAppliedTwice(_LikeV3):
    """Multiplies the routed sum by the scale that the router has already applied."""

    def joined(self, routed: Tensor, shared: Tensor) -> Tensor:
        return routed * self.geometry.router.scale + shared


@fault("choice")
class BlockBiasInBF16(_LikeV3):
    """Casts the correction bias to the model's dtype."""

    def route(self, logits: Tensor, more: More) -> tuple[Tensor, Tensor]:
        return super().route(logits, {**more, "router_bias": more["router_bias"].bfloat16()})


@fault("choice")
class BlockIgnoresGroups(_LikeV3):
    """Chooses among all the experts, and not only in the best groups."""

    def route(self, logits: Tensor, more: More) -> tuple[Tensor, Tensor]:
        scores = logits.sigmoid()
        ids = (scores + more["router_bias"]).topk(self.geometry.top_k).indices
        return ids, self.router.weigh(scores.gather(1, ids))


@fault("choice")
class BlockScoresBySoftmax(_LikeV3):
    """Weighs its chosen experts by a softmax, where the recipe has a sigmoid."""

    def route(self, logits: Tensor, more: More) -> tuple[Tensor, Tensor]:
        ids, _ = super().route(logits, more)
        return ids, self.router.weigh(logits.softmax(dim=1).gather(1, ids))


@fault("choice")
class BlockSkipsRenormalising(_LikeQwen35):
    """Uses the chosen probabilities as they are."""

    def route(self, logits: Tensor, more: More) -> tuple[Tensor, Tensor]:
        weights, ids = logits.softmax(dim=1).topk(self.geometry.top_k)
        return ids, weights


@fault("choice")
class BlockSortsOnlyIds(_LikeQwen35):
    """Sorts each token's ids, and leaves its weights in their old order."""

    def route(self, logits: Tensor, more: More) -> tuple[Tensor, Tensor]:
        ids, weights = super().route(logits, more)
        return ids.sort(dim=1).values, weights


@fault("choice")
class LogitBiasDropped(_LikeGptOss):
    """Leaves out the bias of gpt-oss's router."""

    def logits(self, x: Tensor, w_router: Tensor, more: More) -> Tensor:
        return super().logits(x, w_router, {})


@fault("choice")
class ExpertScaleDropped(PlainBlock):
    """Leaves out Gemma 4's scale for each expert."""

    def follows(self, geometry: Geometry) -> bool:
        return geometry.router.expert_scale

    def route(self, logits: Tensor, more: More) -> tuple[Tensor, Tensor]:
        return super().route(logits, {})


@fault("forward")
class SharedExpertDropped(_LikeV3):
    """Never adds the shared expert."""

    def joined(self, routed: Tensor, shared: Tensor) -> Tensor:
        return routed


@fault("forward")
class SharedExpertScaled(_LikeV3):
    """Applies the routed scale to the shared expert too."""

    def joined(self, routed: Tensor, shared: Tensor) -> Tensor:
        return routed + shared * self.geometry.router.scale


@fault("forward")
class SharedGateDropped(_LikeQwen35):
    """Adds the shared expert without its sigmoid gate."""

    def shared(self, x: Tensor, more: More) -> Tensor:
        return super().shared(x, _without(more, "shared_gate"))


@fault("forward")
class SharedExpertUnclamped(PlainBlock):
    """Clamps the routed experts, and not the shared one."""

    def follows(self, geometry: Geometry) -> bool:
        return geometry.activation.name == "swiglu-clamp" and geometry.shared_intermediate > 0

    def shared(self, x: Tensor, more: More) -> Tensor:
        gate, up = linear(x, more["shared_gate_up"]).chunk(2, dim=1)
        return linear(silu(gate) * up, more["shared_down"])


@fault("forward")
class BlockDropsDownBias(_LikeGptOss):
    """Leaves out the bias of the experts' down projection."""

    def routed(self, x: Tensor, ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor, more: More) -> Tensor:
        return super().routed(x, ids, weights, w_gate_up, w_down, _without(more, "b_down"))


@fault("forward")
class BlockWeighsOutputs(PlainBlock):
    """Weighs an expert's output where Llama 4 weighs its input."""

    def follows(self, geometry: Geometry) -> bool:
        return geometry.weight_on_input

    def routed(self, x: Tensor, ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor, more: More) -> Tensor:
        return (super().routed(x, ids, torch.ones_like(weights), w_gate_up, w_down, more) * weights).bfloat16()


@fault("gradients")
class RouterGetsDetachedTokens(_LikeQwen35):
    """Sends no gradient to x through the router."""

    def logits(self, x: Tensor, w_router: Tensor, more: More) -> Tensor:
        return super().logits(x.detach(), w_router, more)


@fault("gradients")
class RouterGradientHalved(_LikeV3):
    """Gives the router's weight half of its gradient."""

    def logits(self, x: Tensor, w_router: Tensor, more: More) -> Tensor:
        return super().logits(x, w_router / 2 + w_router.detach() / 2, more)


@fault("payload")
class BlockSumsInFP16(_LikeV3):
    """Adds the shared expert in FP16."""

    def joined(self, routed: Tensor, shared: Tensor) -> Tensor:
        return (routed.half() + shared.half()).bfloat16()


@fault("shapes")
class BlockReshapesRouter(_LikeV3):
    """Reads any router weight of the right size as [E,H]."""

    def logits(self, x: Tensor, w_router: Tensor, more: More) -> Tensor:
        return super().logits(x, w_router.reshape(-1, self.geometry.hidden), more)


@fault("right-or-refused")
class BlockIgnoresRouterStrides(_LikeV3):
    """Takes the router's weight to be contiguous."""

    def logits(self, x: Tensor, w_router: Tensor, more: More) -> Tensor:
        return super().logits(x, w_router.as_strided(w_router.shape, (w_router.shape[1], 1)), more)


@fault("boundaries")
class SharedExpertSkipsLastTile(_LikeQwen35):
    """Past 128 tokens, gives the shared expert only whole tiles of them."""

    def shared(self, x: Tensor, more: More) -> Tensor:
        done = torch.arange(len(x), device=x.device) < max(128, len(x) // 128 * 128)
        return super().shared(x, more) * done[:, None]


@fault("rerun")
class BlockOrderVaries(_LikeV3):
    """Adds its experts up in another order in every other call."""

    calls = 0

    def routed(self, x: Tensor, ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor, more: More) -> Tensor:
        self.calls += 1
        if self.calls % 2:
            ids, w_gate_up, w_down = len(w_down) - 1 - ids, w_gate_up.flip(0), w_down.flip(0)
        return super().routed(x, ids, weights, w_gate_up, w_down, more)


@fault("invariance")
class BlockHasDecodePath(BlockInFP64):
    """Rounds the routed sum once more when it has a single token."""

    def joined(self, routed: Tensor, shared: Tensor) -> Tensor:
        return (routed.bfloat16() if len(routed) == 1 else routed) + shared


@fault("sequence")
class BlockCachesRouterWeight(_LikeV3):
    """Keeps a copy of the router's weight for each address, and so misses an update in place."""

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        super().__init__(geometry, device)
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}

    def logits(self, x: Tensor, w_router: Tensor, more: More) -> Tensor:
        if not w_router.requires_grad:
            w_router = self.copies.setdefault(w_router.data_ptr(), (w_router, w_router.clone()))[1]
        return super().logits(x, w_router, more)


@fault("reopen")
class BlocksShareTheirBias(_LikeV3):
    """Keeps the first correction bias that any instance of its size was given."""

    biases: dict[Geometry, Tensor] = {}

    def route(self, logits: Tensor, more: More) -> tuple[Tensor, Tensor]:
        return super().route(logits, {"router_bias": self.biases.setdefault(self.geometry, more["router_bias"])})


@fault("microbatches")
class FrozenTokensFreezeTheRouter(_LikeQwen35):
    """Gives the router no gradient when x needs none, as in a model's first trained layer."""

    def logits(self, x: Tensor, w_router: Tensor, more: More) -> Tensor:
        return super().logits(x, w_router if x.requires_grad else w_router.detach() + 0 * w_router, more)


@fault("graph-replay")
class BlockRoutesOnTheHost(_LikeQwen35):
    """Reuses its last routing while a graph is captured, so every replay follows that one."""

    features = (*PlainBlock.features, "cuda-graph")
    limits = {**PlainBlock.limits, "devices": ["cuda"]}

    def route(self, logits: Tensor, more: More) -> tuple[Tensor, Tensor]:
        if not torch.cuda.is_current_stream_capturing():
            self.last = super().route(logits, more)
        return self.last

    def routed(self, x: Tensor, ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor, more: More) -> Tensor:
        every = self.activate(x @ w_gate_up.mT) @ w_down.mT
        shares = weights.new_zeros(len(x), len(w_down)).scatter(1, ids, weights)
        return (every * shares.T[:, :, None]).sum(dim=0).bfloat16()
