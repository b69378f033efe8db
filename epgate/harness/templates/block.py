"""A whole MoE block: router, SwiGLU experts and shared expert. Replace the body of `forward` with a call to yours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu, softplus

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


def expert(rows: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
    gate, up = linear(rows.float(), w_gate_up.float()).chunk(2, dim=1)
    return linear(silu(gate) * up, w_down.float())


class MyBlock:
    kind = "block"
    limits = {"batch_invariant": False}  # torch picks a GEMM kernel by the number of rows

    def __init__(self, geometry: Any, device: torch.device) -> None:
        self.geometry = geometry  # raise NotImplementedError here for a `geometry.router` that yours cannot follow

    def forward(self, x: Tensor, w_router: Tensor, w_gate_up: Tensor, w_down: Tensor, **more: Tensor) -> Tensor:
        """[T,H], [E,H], [E,2I,H] with the gate first, [E,H,I] -> [T,H]. `more` holds what else the model has."""
        size = self.geometry
        ids, weights = route(linear(x.float(), w_router.float()), more.get("router_bias"), size.router, size.top_k)
        ids, routes = ids.flatten().sort(stable=True)
        groups = x[routes // size.top_k].split(ids.bincount(minlength=size.experts).tolist())
        outputs = torch.cat(list(map(expert, groups, w_gate_up.unbind(), w_down.unbind())))
        by_slot = outputs[routes.argsort()].view(len(x), size.top_k, size.hidden)
        total = (by_slot * weights[:, :, None]).sum(dim=1)
        if "shared_down" in more:
            shared = expert(x, more["shared_gate_up"], more["shared_down"])
            total = total + (shared * linear(x, more["shared_gate"]).sigmoid() if "shared_gate" in more else shared)
        return total.bfloat16()
