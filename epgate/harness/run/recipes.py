"""The recipes that a router or block is measured in: the model's own, or without a model each family's."""

from collections.abc import Iterator
from dataclasses import replace

from epgate.gates.router.recipes import FAMILIES, Family, from_logits, impossible
from epgate.harness.inputs.model_config import is_latent
from epgate.harness.inputs.models import Model
from epgate.harness.run.forms import in_each_form, unmeasurable
from epgate.harness.run.request import Request
from epgate.subjects.declaration import BIAS, EXPERT_SCALE, LOGIT_BIAS, WEIGHT_ON_INPUT, Declaration
from epgate.subjects.protocols import Geometry, RouterForm


def recipes(
    declared: Declaration, sizes: Geometry, model: Model | None, request: Request
) -> dict[Geometry, str | None]:
    """Each geometry to give the subject, with the first family that has it if there is no model."""
    forms = in_each_form(sizes, declared, model, request)
    if model:
        own = model.form
        return {_routed(form, declared, own.router, own.shared_intermediate, own.shared_gate): None for form in forms}
    found: dict[Geometry, str | None] = {}
    for name, family in FAMILIES.items():
        for geometry in _like(family, forms, declared):
            found.setdefault(geometry, name)
    # An activation that no family has meets the first one's recipe.
    name, family = next(iter(FAMILIES.items()))
    for form in forms:
        if all(geometry.activation != form.activation for geometry in found):
            found |= dict.fromkeys(_like(family, [form], declared), name)
    return found


def unfollowable(geometry: Geometry, declared: Declaration, model: Model | None) -> str | None:
    """Why the subject cannot be measured in this recipe, if it cannot."""
    if declared.kind == "block" and model and is_latent(model.config):
        return "the model's experts work in a latent width, and a block has no projections into it and out of it"
    return impossible(geometry) or unmeasurable(geometry, declared)


def missing_parts(declared: Declaration, model: Model | None) -> str | None:
    """A sentence for the report, where a block runs without a part of the model's router."""
    if model is None or declared.kind != "block":
        return None
    parts = {LOGIT_BIAS: model.form.router.linear_bias, EXPERT_SCALE: model.form.router.expert_scale}
    lacked = [feature for feature, needed in parts.items() if needed and feature not in declared.features]
    return f"measured without the model's {lacked[0]}, which is not among the declared features" if lacked else None


def _like(family: Family, forms: list[Geometry], declared: Declaration) -> Iterator[Geometry]:
    """In the family's activation if the subject has it, and otherwise in its first."""
    chosen = next((form for form in forms if form.activation.name == family.activation), forms[0]).activation
    for form in (form for form in forms if form.activation == chosen):
        form = replace(
            form,
            top_k=min(family.top_k, declared.limits.max_top_k or family.top_k),
            bias=family.bias and BIAS in declared.features,
            weight_on_input=family.weight_on_input and WEIGHT_ON_INPUT in declared.features,
        )
        yield _routed(form, declared, family.router, family.shared * form.intermediate, family.shared_gate)


def _routed(form: Geometry, declared: Declaration, router: RouterForm, shared: int, gated: bool) -> Geometry:
    if declared.kind == "router":
        return replace(form, router=from_logits(router))
    router = replace(
        router,
        linear_bias=router.linear_bias and LOGIT_BIAS in declared.features,
        expert_scale=router.expert_scale and EXPERT_SCALE in declared.features,
    )
    return replace(form, router=router, shared_intermediate=shared, shared_gate=gated)
