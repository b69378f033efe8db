"""The recipes that a router is measured in: the model's own, or without a model each family's."""

from dataclasses import replace

from epgate.gates.router.recipes import FAMILIES, from_logits
from epgate.harness.inputs.models import Model
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry


def recipes(declared: Declaration, sizes: Geometry, model: Model | None) -> dict[Geometry, str | None]:
    """Each geometry to give the subject, with the first family that has it if there is no model."""
    if model:
        return {replace(sizes, router=from_logits(model.form.router)): None}
    found: dict[Geometry, str | None] = {}
    for name, family in FAMILIES.items():
        top_k = min(family.top_k, declared.limits.max_top_k or family.top_k)
        found.setdefault(replace(sizes, top_k=top_k, router=from_logits(family.router)), name)
    return found
