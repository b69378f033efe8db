"""The form of experts that a model, a name or a geometry stands for, and how a receipt records it."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from pydantic import ValidationError

from epgate.harness.errors import UsageError
from epgate.harness.inputs import families
from epgate.harness.inputs.model_form import PLAIN, ModelForm
from epgate.receipts.schema import Form
from epgate.subjects.protocols import Activation

# The constants that an activation is measured with where no model gives them.
_USUAL = {
    activation.name: activation
    for activation in (
        families.CLAMP,
        families.OPENAI,
        Activation("swiglu-clamp-after", limit=7.0),
        Activation("situ", beta=4.0, linear_beta=25.0),
    )
}


def named_form(model: ModelForm, activation: str | None) -> ModelForm:
    """The model's form, unless another activation is named. `swiglu` always names plain SwiGLU."""
    if activation is None or activation == model.activation.name != PLAIN.activation.name:
        return model
    return replace(model, activation=_USUAL.get(activation, Activation(activation)), bias=False, weight_on_input=False)


def stated_form(geometry: Any) -> ModelForm:
    """From a caller's object or mapping. What it leaves out is as in plain SwiGLU."""
    form = {name: _field(geometry, name, getattr(PLAIN, name)) for name in ("bias", "format", "weight_on_input")}
    stated = _field(geometry, "activation", PLAIN.activation)
    if isinstance(stated, str):
        return ModelForm(Activation(stated), **form)
    return ModelForm(Activation(**{one.name: _field(stated, one.name, None) for one in fields(Activation)}), **form)


def recorded(form: Any) -> Form:
    """Of a `ModelForm` or a `Geometry`."""
    constants = dict(vars(form.activation))
    try:
        return Form(activation=constants.pop("name"), bias=form.bias, weight_on_input=form.weight_on_input, **constants)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(f"the geometry's {problem['loc'][0]} is {problem['input']!r}: {problem['msg']}") from None


def _field(source: Any, name: str, default: Any) -> Any:
    return source.get(name, default) if isinstance(source, Mapping) else getattr(source, name, default)
