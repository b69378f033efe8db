"""Reads a subject's declaration, and says what to change where its class breaks the protocol."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from pydantic import ValidationError

from epgate.gates.core.catalogue import FEATURES
from epgate.harness.errors import UsageError
from epgate.subjects import protocols
from epgate.subjects.declaration import (
    BIAS,
    DISTRIBUTED,
    FORMED,
    LIMITED_KINDS,
    METHODS,
    Capacity,
    Declaration,
    Kind,
    Limits,
)


def declaration_of(cls: type, options: Mapping[str, Any]) -> Declaration:
    if not hasattr(cls, "kind"):
        raise UsageError(
            f'{cls.__name__} has no `kind`. Add one, as in kind = "transport": {_choices(get_args(Kind))}.'
        )
    stated = {name: getattr(cls, name) for name in Declaration.model_fields if getattr(cls, name, None) is not None}
    if stated.get("kind") not in FORMED:  # another kind may use these names for something else
        stated = {
            name: value for name, value in stated.items() if name not in ("activations", "formats", "format_limits")
        }
    try:
        declared = Declaration(**stated)
    except ValidationError as error:
        raise UsageError(" ".join(_problem(cls, problem) for problem in error.errors())) from None
    for feature in declared.features:
        if feature not in FEATURES:
            raise UsageError(f"{cls.__name__}.features has {feature!r}: {_choices(sorted(FEATURES))}.")
        if declared.kind not in FEATURES[feature]:
            kinds = " or ".join(FEATURES[feature])
            raise UsageError(f"{cls.__name__} declares {feature!r}, which is tested only for the kind {kinds}.")
    _check_limits(cls, declared)
    group = ("group",) if declared.kind in DISTRIBUTED else ()
    _require(f"{cls.__name__}.__init__", cls, (*group, "geometry", "device"), options)
    protocol = getattr(protocols, declared.kind.capitalize(), None)
    for method in METHODS[declared.kind]:
        arguments = tuple(inspect.signature(getattr(protocol, method)).parameters)[1:] if protocol else ()
        if not callable(function := getattr(cls, method, None)):
            raise UsageError(f"{cls.__name__} is a {declared.kind}, so add {method}(self, {', '.join(arguments)}).")
        if arguments and inspect.isfunction(inspect.getattr_static(cls, method, None)):
            _require(f"{cls.__name__}.{method}", function, ("self", *arguments), {}, _keywords(declared))
    return declared


def _check_limits(cls: type, declared: Declaration) -> None:
    name, capacity = cls.__name__, declared.limits.capacity
    for limit, kinds in LIMITED_KINDS.items():
        if getattr(declared.limits, limit) != Limits.model_fields[limit].default and declared.kind not in kinds:
            raise UsageError(f"{name} declares the limit {limit}, which is only for the kind {' or '.join(kinds)}.")
    if capacity is None:
        return
    if capacity.keeps == "any" and declared.kind == "layer":
        raise UsageError(f'{name} is a layer, whose experts cannot be asked what arrived, so "keeps" cannot be "any".')
    arguments = ("self", "handle") if declared.kind == "transport" else ("self",)
    if not callable(dropped := getattr(cls, "dropped", None)):
        raise UsageError(f"{name} declares a capacity, so add dropped({', '.join(arguments)}) to count what it drops.")
    if inspect.isfunction(inspect.getattr_static(cls, "dropped", None)):
        _require(f"{name}.dropped", dropped, arguments, {})


def _keywords(declared: Declaration) -> list[str]:
    """Those that its features and formats add to its one method."""
    added = {BIAS: ("b_gate_up", "b_down"), "expert-map": ("expert_map",), "overwrite": ("overwrite",)}
    scales = ["s_gate_up", "s_down"] * (declared.formats != ("bf16",))
    scales += ["g_gate_up", "g_down"] * ("nvfp4" in declared.formats)
    return [*scales, *(keyword for feature in declared.features for keyword in added.get(feature, ()))]


def _require(
    name: str, function: Any, arguments: tuple[str, ...], options: Mapping[str, Any], keywords: Sequence[str] = ()
) -> None:
    options = {**options, **dict.fromkeys(keywords)}
    try:
        inspect.signature(function).bind(*arguments, **options)
    except ValueError:
        return  # native code with no signature to read
    except TypeError as error:
        wanted = ", ".join((*arguments, *(f"{option}=..." for option in options)))
        raise UsageError(f"{name} must take ({wanted}), but: {error}.") from None


def _problem(cls: type, problem: Mapping[str, Any]) -> str:
    field = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{cls.__name__}.{field} is missing."
    if problem["type"] == "extra_forbidden" and "capacity" in problem["loc"][:-1]:
        return f"{cls.__name__}.{field} is no part of a capacity: {_choices(tuple(Capacity.model_fields))}."
    if problem["type"] == "extra_forbidden":
        return f"{cls.__name__}.{field} is no limit: {_choices(tuple(Limits.model_fields))}."
    return f"{cls.__name__}.{field} is {problem['input']!r}: {problem['msg'].removeprefix('Value error, ')}."


def _choices(names: Any) -> str:
    return f"choose from {', '.join(names)}"
