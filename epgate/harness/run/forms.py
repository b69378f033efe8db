"""The forms that a subject's experts are measured in: each one is a setting, with a receipt of its own."""

from collections.abc import Iterator
from dataclasses import replace

from epgate.harness.errors import UsageError
from epgate.harness.inputs.expert_form import named_form, recorded
from epgate.harness.inputs.model_form import PLAIN, ModelForm
from epgate.harness.inputs.models import Model
from epgate.harness.run.request import Request
from epgate.receipts.schema import COMPUTES_EXPERTS
from epgate.subjects.declaration import BIAS, FORMED, WEIGHT_ON_INPUT, Declaration
from epgate.subjects.protocols import GROUPS, Geometry


def in_each_form(geometry: Geometry, declared: Declaration, model: Model | None, request: Request) -> list[Geometry]:
    if declared.kind not in FORMED:
        return [geometry]
    for name in request.formats:
        if misfit := _misfit(replace(geometry, format=name)):
            raise UsageError(f"{misfit}. Choose another --format or --model.")
    return [
        replace(geometry, activation=form.activation, bias=form.bias, weight_on_input=form.weight_on_input, format=name)
        for form in dict.fromkeys(_forms(declared, model, request))
        for name in chosen_formats(declared, model, request)
    ]


def chosen_formats(declared: Declaration, model: Model | None, request: Request) -> list[str]:
    if declared.kind not in FORMED:
        return [PLAIN.format]
    models = model.form.format if model else None
    return list(dict.fromkeys(request.formats or _chosen(declared.formats, models, PLAIN.format)))


def _chosen(declared: tuple[str, ...], models: str | None, plain: str) -> tuple[str, ...]:
    """The model's where it is declared, else the plain one; without either, or without a model, all."""
    return next(((name,) for name in (models, plain) if models and name in declared), declared)


def _forms(declared: Declaration, model: Model | None, request: Request) -> Iterator[ModelForm]:
    takes_bias, takes_input = BIAS in declared.features, WEIGHT_ON_INPUT in declared.features
    own = model.form.activation.name if model else None
    names = request.activations or _chosen(declared.activations, own, PLAIN.activation.name)
    for name in names:
        if model is None:
            yield replace(named_form(PLAIN, name), bias=takes_bias)
        else:
            form = named_form(model.form, None if name == own and not request.activations else name)
            yield replace(form, bias=form.bias and takes_bias, weight_on_input=form.weight_on_input and takes_input)
    if model is None and takes_input:
        yield replace(named_form(PLAIN, names[0]), weight_on_input=True)


def unmeasurable(geometry: Geometry, declared: Declaration) -> str | None:
    """Why the subject cannot be measured in this geometry's form, if it cannot."""
    if declared.kind not in FORMED:
        return None
    if geometry.activation.name not in declared.activations:
        return f"{geometry.activation.name} is not among the declared activations {list(declared.activations)}"
    if geometry.format not in declared.formats:
        return f"{geometry.format} is not among the declared formats {list(declared.formats)}"
    return _misfit(geometry)


def _misfit(geometry: Geometry) -> str | None:
    group = GROUPS.get(geometry.format, 1)
    for letter, width in (("H", geometry.hidden), ("I", geometry.intermediate)):
        if width % group:
            return f"{geometry.format} cannot hold {letter} = {width}: its widths are multiples of {group}"
    return None


def not_the_models(geometry: Geometry, declared: Declaration, model: Model | None) -> str | None:
    """A sentence for the report, where the experts that run are not the model's."""
    if model is None or declared.kind not in COMPUTES_EXPERTS:
        return None
    pairs = (recorded(geometry), recorded(model.form)), (geometry.format, model.form.format)
    return "; ".join(f"measured in {ran}, which is not the model's {own}" for ran, own in pairs if ran != own) or None
