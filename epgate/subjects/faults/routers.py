"""Sound routers for every recipe, in steps that a fault can replace one at a time."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from epgate.subjects.faults import sound
from epgate.subjects.protocols import Geometry


class PlainRouter:
    """Ties go as torch.topk has them."""

    kind = "router"
    # On the CPU, torch computes the last few elements of a tensor with another sigmoid than the rest.
    limits: dict[str, object] = {"batch_invariant": False}

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.geometry, self.recipe = geometry, geometry.router
        self.on_logits = self.recipe.scoring.startswith("topk-")

    def route(self, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        self.admit(logits)
        scores = logits if self.on_logits else self.score(logits)
        ids = self.choose(self.keys(scores.detach(), bias))
        return ids, self.weigh(scores.gather(1, ids))

    def admit(self, logits: Tensor) -> None:
        if logits.dtype != torch.float32 or logits.shape[1:] != (self.geometry.experts,):
            raise ValueError(f"logits are {logits.dtype} {list(logits.shape)}, not FP32 [T,{self.geometry.experts}]")

    def score(self, logits: Tensor) -> Tensor:
        if self.recipe.scoring.endswith("softmax"):
            return logits.softmax(dim=1)
        return logits.sigmoid() if self.recipe.scoring.endswith("sigmoid") else softplus(logits).sqrt()

    def keys(self, scores: Tensor, bias: Tensor | None) -> Tensor:
        return scores if bias is None else scores + bias

    def choose(self, keys: Tensor) -> Tensor:
        if self.recipe.groups > 1:
            grouped = keys.unflatten(1, (self.recipe.groups, -1))
            best = self.top(self.group_scores(grouped), self.recipe.top_groups)
            kept = torch.zeros_like(grouped[:, :, 0], dtype=torch.bool).scatter_(1, best, True)
            keys = self.rule_out(grouped, ~kept[:, :, None]).flatten(1)
        return self.top(keys, self.geometry.top_k)

    def group_scores(self, grouped: Tensor) -> Tensor:
        return grouped.topk(2 if self.recipe.group_score == "top2" else 1, dim=2).values.sum(dim=2)

    def rule_out(self, grouped: Tensor, dropped: Tensor) -> Tensor:
        return grouped.masked_fill(dropped, -math.inf)

    def top(self, keys: Tensor, count: int) -> Tensor:
        return keys.topk(count, dim=1).indices

    def weigh(self, chosen: Tensor) -> Tensor:
        scores = self.score(chosen) if self.on_logits else chosen
        return (self.renormalised(scores) if self.recipe.renormalise else scores) * self.recipe.scale

    def renormalised(self, scores: Tensor) -> Tensor:
        return scores / (scores.sum(dim=1, keepdim=True) + 1e-20)


@sound
class LowestIdWins(PlainRouter):
    """Works in FP64, gives a tie to the lowest id, and guards no sum against zero."""

    limits: dict[str, object] = {"max_tokens": 1030}

    def score(self, logits: Tensor) -> Tensor:
        return super().score(logits.double()).float()

    def top(self, keys: Tensor, count: int) -> Tensor:
        return keys.sort(dim=1, descending=True, stable=True).indices[:, :count]

    def renormalised(self, scores: Tensor) -> Tensor:
        return scores / scores.sum(dim=1, keepdim=True)


@sound
class HighestIdWins(PlainRouter):
    """Gives a tie to the highest id, returns int32 ids worst first, and builds its softmax on exp2."""

    limits = {**PlainRouter.limits, "max_tokens": 300}

    def route(self, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        ids, weights = super().route(logits, bias)
        return ids.int(), weights

    def score(self, logits: Tensor) -> Tensor:
        if not self.recipe.scoring.endswith("softmax"):
            return super().score(logits)
        scaled = logits * math.log2(math.e)
        powers = (scaled - scaled.detach().amax(dim=1, keepdim=True)).exp2()
        return powers * powers.sum(dim=1, keepdim=True).reciprocal()

    def top(self, keys: Tensor, count: int) -> Tensor:
        return keys.sort(dim=1, stable=True).indices[:, -count:]
