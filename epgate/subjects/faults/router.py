"""Seeded faults of routers."""

import math

import torch
from torch import Tensor

from epgate.subjects.faults import fault
from epgate.subjects.faults.routers import LowestIdWins, PlainRouter
from epgate.subjects.protocols import Geometry

Routed = tuple[Tensor, Tensor]


@fault("choice")
class RouterBiasInBF16(PlainRouter):
    """Holds the correction bias in BF16, where trained ones near 7 cannot be told apart."""

    def keys(self, scores: Tensor, bias: Tensor | None) -> Tensor:
        return scores if bias is None else scores + bias.bfloat16()


@fault("choice")
class RouterBiasInWeights(PlainRouter):
    """Takes the weights from the biased scores."""

    def route(self, logits: Tensor, bias: Tensor | None) -> Routed:
        ids, weights = super().route(logits, bias)
        return ids, weights if bias is None else self.weigh((self.score(logits) + bias).gather(1, ids))


@fault("choice")
class RouterLogitsInBF16(PlainRouter):
    """Chooses on scores that were rounded to BF16."""

    def keys(self, scores: Tensor, bias: Tensor | None) -> Tensor:
        return super().keys(scores.bfloat16().float(), bias)


@fault("choice")
class SoftmaxAlwaysRenormalised(PlainRouter):
    """Renormalises a softmax's chosen scores, whatever the recipe says."""

    def weigh(self, chosen: Tensor) -> Tensor:
        return super().weigh(self.renormalised(chosen) if self.recipe.scoring == "softmax" else chosen)


@fault("choice")
class SigmoidOfBiasedLogits(PlainRouter):
    """Adds the bias before the sigmoid, and not after it."""

    def route(self, logits: Tensor, bias: Tensor | None) -> Routed:
        if self.recipe.scoring != "sigmoid" or bias is None:
            return super().route(logits, bias)
        ids = self.choose(self.score(logits.detach() + bias))
        return ids, self.weigh(self.score(logits).gather(1, ids))


@fault("choice")
class SoftplusWithoutRoot(PlainRouter):
    """Leaves the square root out of sqrtsoftplus."""

    def score(self, logits: Tensor) -> Tensor:
        return super().score(logits) ** (2 if self.recipe.scoring == "sqrtsoftplus" else 1)


@fault("choice")
class SoftmaxOverAllExperts(PlainRouter):
    """Takes topk-softmax's weights from a softmax over all the experts."""

    def route(self, logits: Tensor, bias: Tensor | None) -> Routed:
        ids, weights = super().route(logits, bias)
        return ids, self.score(logits).gather(1, ids) if self.recipe.scoring == "topk-softmax" else weights


@fault("payload")
class ChoosesOnSaturatedSigmoid(PlainRouter):
    """Makes topk-sigmoid's choice on the scores, which are all 1 for large logits."""

    def keys(self, scores: Tensor, bias: Tensor | None) -> Tensor:
        return super().keys(scores.double().sigmoid() if self.recipe.scoring == "topk-sigmoid" else scores, bias)


@fault("choice")
class GroupsRankedByBest(PlainRouter):
    """Ranks groups by their best expert where the recipe sums the two best."""

    def group_scores(self, grouped: Tensor) -> Tensor:
        return grouped.amax(dim=2)


@fault("choice")
class DroppedGroupsScoreZero(PlainRouter):
    """Rules a group out with zero, which beats a negative key."""

    def rule_out(self, grouped: Tensor, dropped: Tensor) -> Tensor:
        return grouped.masked_fill(dropped, 0.0)


@fault("choice")
class TiesRepeatAnId(PlainRouter):
    """Looks each of the best keys up by its value, so a tie names one expert twice."""

    def top(self, keys: Tensor, count: int) -> Tensor:
        return (keys[:, None] == keys.topk(count, dim=1).values[:, :, None]).to(torch.uint8).argmax(dim=2)


@fault("choice")
class RouterDropsScale(PlainRouter):
    """Leaves the routed scale to its caller."""

    def weigh(self, chosen: Tensor) -> Tensor:
        return super().weigh(chosen) / self.recipe.scale


@fault("gradients")
class RenormalisingSumDetached(PlainRouter):
    """Sends no gradient through the sum that it renormalises by."""

    def renormalised(self, scores: Tensor) -> Tensor:
        return scores / (scores.detach().sum(dim=1, keepdim=True) + 1e-20)


@fault("payload")
class SoftmaxOverflows(PlainRouter):
    """Does not subtract a row's largest logit before the exponential."""

    def score(self, logits: Tensor) -> Tensor:
        if not self.recipe.scoring.endswith("softmax"):
            return super().score(logits)
        return logits.exp() / logits.exp().sum(dim=1, keepdim=True)


@fault("payload")
class SoftplusLosesSmallScores(PlainRouter):
    """Computes log(1 + exp(x)) as written, which is zero below -17."""

    def score(self, logits: Tensor) -> Tensor:
        if self.recipe.scoring != "sqrtsoftplus":
            return super().score(logits)
        return torch.where(logits > 20, logits, (1 + logits.clamp(max=20).exp()).log()).sqrt()


@fault("payload")
class NaNRowRepeatsAnId(PlainRouter):
    """Starts each search at expert 0, which a row of NaN never moves from."""

    def choose(self, keys: Tensor) -> Tensor:
        return super().choose(keys).masked_fill(keys.isnan().all(dim=1, keepdim=True), 0)


@fault("shapes")
class RouterReshapesLogits(PlainRouter):
    """Reads any tensor of the right size as [T,E]."""

    def route(self, logits: Tensor, bias: Tensor | None) -> Routed:
        return super().route(logits.reshape(-1, self.geometry.experts), bias)


@fault("right-or-refused")
class RouterIgnoresStrides(PlainRouter):
    """Takes the logits to be contiguous."""

    def route(self, logits: Tensor, bias: Tensor | None) -> Routed:
        self.admit(logits)
        return super().route(logits.as_strided(logits.shape, (logits.shape[1], 1)), bias)


@fault("boundaries")
class RouterTokenIndexWraps(PlainRouter):
    """Numbers its tokens in 16 bits."""

    def route(self, logits: Tensor, bias: Tensor | None) -> Routed:
        return super().route(logits[torch.arange(len(logits), device=logits.device) % 2**16], bias)


@fault("boundaries")
class RouterIdsInOneByte(PlainRouter):
    """Returns its ids as bytes, whatever the number of experts."""

    def route(self, logits: Tensor, bias: Tensor | None) -> Routed:
        ids, weights = super().route(logits, bias)
        return ids.to(torch.uint8), weights


class _Counting(LowestIdWins):
    calls = 0

    def admit(self, logits: Tensor) -> None:
        super().admit(logits)
        self.calls += 1


@fault("rerun")
class TiesGoByTurns(_Counting):
    """Gives a tie to the lowest id in one call and to the highest in the next."""

    def top(self, keys: Tensor, count: int) -> Tensor:
        return super().top(keys, count) if self.calls % 2 else keys.shape[1] - 1 - super().top(keys.flip(1), count)


@fault("invariance")
class TiesGoByBatchSize(LowestIdWins):
    """Has a path for one token, which gives a tie to the highest id."""

    def top(self, keys: Tensor, count: int) -> Tensor:
        return super().top(keys, count) if len(keys) > 1 else keys.shape[1] - 1 - super().top(keys.flip(1), count)


@fault("sequence")
class RouterKeepsFirstBias(PlainRouter):
    """Keeps a copy of the bias for each address, and so misses the load balancer's updates."""

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        super().__init__(geometry, device)
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}

    def keys(self, scores: Tensor, bias: Tensor | None) -> Tensor:
        return scores if bias is None else scores + self.copies.setdefault(bias.data_ptr(), (bias, bias.clone()))[1]


@fault("reopen")
class RoutersShareTheirIds(PlainRouter):
    """Writes its ids into a buffer that the next instance to be built takes over."""

    buffers: dict[int, Tensor] = {}

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        super().__init__(geometry, device)
        self.first = True

    def route(self, logits: Tensor, bias: Tensor | None) -> Routed:
        ids, weights = super().route(logits, bias)
        if self.first:
            self.first, buffer = False, self.buffers.setdefault(math.prod(ids.shape), ids.new_empty(ids.numel()))
            ids = buffer.view(ids.shape).copy_(ids)
        return ids, weights


@fault("microbatches")
class RouterSavesIdsOnItself(PlainRouter):
    """Keeps the ids for its backward pass on the instance, where the next call replaces them."""

    def route(self, logits: Tensor, bias: Tensor | None) -> Routed:
        self.admit(logits)
        scores = logits if self.on_logits else self.score(logits)
        ids = self.latest = self.choose(self.keys(scores.detach(), bias))
        if scores.requires_grad:
            scores = scores.clone()
            scores.register_hook(lambda grad: self.misplaced(grad, ids))
        return ids, self.weigh(scores.gather(1, ids))

    def misplaced(self, grad: Tensor, ids: Tensor) -> Tensor:
        latest = self.latest if self.latest.shape == ids.shape else ids
        return torch.zeros_like(grad).scatter(1, latest, grad.gather(1, ids))


@fault("graph-replay")
class RouterChoosesOnTheHost(PlainRouter):
    """Reuses its last choice while a graph is captured, so every replay gives those ids."""

    features = ("cuda-graph",)
    limits = {**PlainRouter.limits, "devices": ["cuda"]}

    def choose(self, keys: Tensor) -> Tensor:
        if not torch.cuda.is_current_stream_capturing():
            self.last = super().choose(keys)
        return self.last
