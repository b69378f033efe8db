"""Names the usual ways in which a router is wrong. It runs only after a comparison has failed, and decides nothing."""

from dataclasses import replace

import torch
from torch import Tensor

from epgate.oracles.bounds import BF16
from epgate.oracles.router import Router
from epgate.subjects.protocols import RouterForm


def explain_choice(recipe: RouterForm, oracle: Router, bias: Tensor | None, ids: Tensor, token: int) -> str:
    """What this token got in place of what, and a neighbouring recipe that explains every token's choice."""
    got, due = set(ids[token].tolist()), set(oracle.choice(ids.shape[1])[token].tolist())
    keys, logits = oracle.keys.exact[token], oracle.logits
    taken, passed = min(got - due or got, key=lambda e: keys[e]), max(due - got or due, key=lambda e: keys[e])
    found = f"got expert {taken}, whose key is {keys[taken]:.9g}, and not expert {passed}, with {keys[passed]:.9g}"
    other_score = "max" if recipe.group_score == "top2" else "top2"
    neighbours = {
        "the bias rounded to BF16": (recipe, logits, None if bias is None else bias.bfloat16()),
        "the logits rounded to BF16": (recipe, logits.bfloat16(), bias),
        "no bias": (recipe, logits, None),
        "no groups": (replace(recipe, groups=1, top_groups=1), logits, bias),
        f"groups ranked by {other_score}": (replace(recipe, group_score=other_score), logits, bias),
    }
    for name, arguments in neighbours.items():
        if Router(*arguments, oracle.precision).allows(ids).all():
            return f"{found}, as it would with {name}"
    return found


def explain_weights(recipe: RouterForm, got: Tensor, due: Tensor, wrong: Tensor) -> str:
    if got[wrong].isnan().any():
        return "NaN where a number is due: an exponential overflowed, or another token's row was read"
    ratios = (got / due)[wrong]
    for power, what in ((1, "applied twice"), (-1, "left out")):
        if recipe.scale != 1 and _all_near(ratios, recipe.scale**power):
            return f"The scale {recipe.scale:g} was {what}"
    if torch.equal(got.bfloat16().float(), got) and _all_near(ratios, 1.0):
        return "The weights were rounded to BF16"
    if recipe.renormalise != _all_near(got.sum(dim=1), recipe.scale):
        return (
            "They were not renormalised" if recipe.renormalise else "They were renormalised, and this recipe does not"
        )
    return ""


def _all_near(values: Tensor, target: float) -> bool:
    return bool(((values / target - 1).abs() < 2 * BF16).all())
