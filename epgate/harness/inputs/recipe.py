"""A layer's recipe as receipts record it."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from epgate.harness.errors import UsageError
from epgate.receipts.schema import Recipe
from epgate.subjects.protocols import Geometry, RouterForm


def recipe_of(form: Any) -> Recipe:
    """From an object or a dict with a geometry's fields. Those that it lacks have a `Geometry`'s defaults."""
    stated = _fields(form, Geometry, ("router", "shared_intermediate", "shared_gate"))
    if not (isinstance(given := stated["router"], Mapping) or hasattr(given, "scoring")):
        raise UsageError(f"the geometry's router is {given!r}; give an object or a dict with `scoring` and the rest")
    router = _fields(stated.pop("router"), RouterForm, tuple(vars(RouterForm())))
    try:
        return Recipe(**router, **stated)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(f"the geometry's {problem['loc'][0]} is {problem['input']!r}: {problem['msg']}") from None


def _fields(source: Any, defaults: type, names: tuple[str, ...]) -> dict[str, Any]:
    if isinstance(source, Mapping):
        return {name: source.get(name, getattr(defaults, name)) for name in names}
    return {name: getattr(source, name, getattr(defaults, name)) for name in names}
