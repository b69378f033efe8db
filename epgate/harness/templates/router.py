"""A router: from logits to experts and their weights. Replace the function `route` with a call to yours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(dim=1),
    "sigmoid": lambda logits: logits.sigmoid(),
    "sqrtsoftplus": lambda logits: softplus(logits).sqrt(),
}


def route(logits: Tensor, bias: Tensor | None, recipe: Any, top_k: int) -> tuple[Tensor, Tensor]:
    """`recipe` is the model's way of routing. With a `topk-` scoring, the choice is made on the logits."""
    score, on_logits = SCORES[recipe.scoring.removeprefix("topk-")], recipe.scoring.startswith("topk-")
    scores = logits if on_logits else score(logits)
    keys = scores.detach() if bias is None else scores.detach() + bias
    if recipe.groups > 1:
        grouped = keys.unflatten(1, (recipe.groups, -1))
        best = grouped.topk(2 if recipe.group_score == "top2" else 1).values.sum(dim=2).topk(recipe.top_groups).indices
        dropped = torch.ones_like(grouped[:, :, 0], dtype=torch.bool).scatter(1, best, False)
        keys = grouped.masked_fill(dropped[:, :, None], -torch.inf).flatten(1)
    ids = keys.topk(top_k).indices
    weights = score(scores.gather(1, ids)) if on_logits else scores.gather(1, ids)
    if recipe.renormalise:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    return ids, weights * recipe.scale


class MyRouter:
    kind = "router"
    limits = {"batch_invariant": False}  # torch computes the last elements of a tensor with another kernel

    def __init__(self, geometry: Any, device: torch.device) -> None:
        self.geometry = geometry  # raise NotImplementedError here for a `geometry.router` that yours cannot follow

    def route(self, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """FP32 [T,E], and FP32 [E] or None -> ids [T,K] in any order, and FP32 weights [T,K]."""
        if logits.dtype != torch.float32 or logits.shape[1:] != (self.geometry.experts,):
            raise ValueError(f"logits are {logits.dtype} {list(logits.shape)}, required FP32 [T,E]")
        return route(logits, bias, self.geometry.router, self.geometry.top_k)
