"""How each family of models routes. Without a model, a router or a block meets all of these. No torch."""

from dataclasses import dataclass, replace

from epgate.subjects.protocols import SCORINGS, Geometry, RouterForm


@dataclass(frozen=True)
class Family:
    router: RouterForm
    top_k: int = 8
    # The rest is for blocks.
    activation: str = "swiglu"
    shared: int = 0  # the shared expert's width, in routed experts
    shared_gate: bool = False
    bias: bool = False
    weight_on_input: bool = False


_V3 = RouterForm("sigmoid", bias=True, scale=2.5, groups=8, top_groups=4, group_score="top2")

FAMILIES = {
    "qwen3": Family(RouterForm()),
    "qwen3.5": Family(RouterForm(), shared=1, shared_gate=True),
    "olmoe": Family(RouterForm(renormalise=False)),
    "gemma-4": Family(RouterForm(expert_scale=True), activation="geglu"),
    "gpt-oss": Family(RouterForm("topk-softmax", linear_bias=True), 4, "swiglu-oai", bias=True),
    "deepseek-v2": Family(RouterForm(renormalise=False, scale=16.0, groups=8, top_groups=3), 6, shared=2),
    "deepseek-v3": Family(_V3, shared=1),
    "nemotron": Family(RouterForm("sigmoid", bias=True, scale=2.5), 6, "relu2", shared=2),
    "minimax-m2": Family(RouterForm("sigmoid", bias=True)),
    "deepseek-v4": Family(RouterForm("sqrtsoftplus", bias=True, scale=1.5), 6, "swiglu-clamp", shared=1),
    "longcat": Family(RouterForm(bias=True, renormalise=False, scale=6.0), 12),
    "ernie-4.5": Family(RouterForm(bias=True), 6, shared=2),
    "llama-4": Family(RouterForm("topk-sigmoid", renormalise=False), 1, shared=1, weight_on_input=True),
}


def from_logits(router: RouterForm) -> RouterForm:
    """The part of a recipe that lies between the logits and the weights. The rest is a block's."""
    return replace(router, linear_bias=False, expert_scale=False)


def impossible(geometry: Geometry) -> str | None:
    """Why no router can follow this recipe at these sizes, if none can."""
    router, experts = geometry.router, geometry.experts
    if router.scoring not in SCORINGS:
        return f"the model's router is {router.scoring}"
    if not router.scale > 0:
        return f"the router's scale is {router.scale}, and only a positive one is known"
    if experts % router.groups:
        return f"{experts} experts do not make {router.groups} equal groups"
    if (kept := experts // router.groups * min(router.top_groups, router.groups)) < geometry.top_k:
        return f"the groups that are kept hold {kept} experts, fewer than top-k {geometry.top_k}"
    return None
