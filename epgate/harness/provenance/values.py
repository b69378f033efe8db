"""The data that a module and its classes hold, as short digests that are the same in any process and checkout."""

import dataclasses
import functools
import hashlib
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from enum import Enum
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

from epgate.harness.provenance.privacy import is_secret

_OPAQUE = "?"
_DEEPEST = 6
_MOST_PARTS = 20_000
# Of Triton's objects, the part that is data. An autotuner's other attributes fill as it runs.
_DATA_OF = {"Autotuner": "configs", "constexpr": "value"}


def members(namespace: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """A module's names, and as `Class.name` those of the classes that it defines."""
    for name, value in list(namespace.items()):
        yield str(name), value
        if issubclass(type(value), type) and vars(value).get("__module__") == namespace.get("__name__"):
            yield from ((f"{name}.{inner}", member) for inner, member in list(vars(value).items()))


def digests(namespace: Mapping[str, Any]) -> dict[str, str]:
    """Of each member that is data, or a function or class under another name than its own."""
    found = {}
    for name, value in members(namespace):
        last = name.rpartition(".")[2]
        if not last.startswith("__") and (text := _text(value)) != _OPAQUE and not text.endswith(f"<{last}>"):
            found[name] = _short(text)
    return found


def digest(value: object) -> str:
    return _short(_text(value))


def is_autotuned(value: object) -> bool:
    """Whether Triton has timed this kernel to choose among several configurations."""
    own = own_attributes(value) if type(value).__name__ in ("Autotuner", "Heuristics") else {}
    return bool(own) and ((len(own.get("configs", ())) > 1 and bool(own.get("cache"))) or is_autotuned(own.get("fn")))


def _short(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


def _text(value: object) -> str:
    try:
        return _Writer().text(value, _DEEPEST)
    except Exception:  # it is too large, or an object of someone else's does not bear looking at
        return _OPAQUE


class _Writer:
    """Goes by type alone: asking a lazy object for an attribute could import something."""

    def __init__(self) -> None:
        self._parts = 0

    def text(self, value: Any, depth: int) -> str:
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise OverflowError
        kind = type(value)
        if kind is int:
            return hex(value)
        if kind is str:
            return _OPAQUE if "/" in value or (len(value) > 16 and is_secret("", value)) else repr(value)
        if kind in (bool, float, complex, bytes, range, type(None)) or _is_dtype(kind):
            return repr(value)
        if kind in (FunctionType, BuiltinFunctionType) or issubclass(kind, type):
            return f"<{value.__name__}>"
        if issubclass(kind, Enum):
            return f"{kind.__name__}.{value._name_}"
        return self._whole(value, kind, functools.partial(self.text, depth=depth - 1)) if depth else _OPAQUE

    def _whole(self, value: Any, kind: type, part: Any) -> str:
        if kind is list or issubclass(kind, tuple):
            return f"[{','.join(map(part, list(value) if kind is list else tuple.__iter__(value)))}]"
        if kind in (set, frozenset):
            return f"{{{','.join(sorted(map(part, list(value))))}}}"
        if kind in (dict, OrderedDict):
            return f"{{{','.join(sorted(f'{part(key)}:{part(item)}' for key, item in list(value.items())))}}}"
        if kind is functools.partial:
            return f"partial{part([value.func, value.args, value.keywords])}"
        if kind.__name__ in _DATA_OF:
            return f"{kind.__name__}({part(own_attributes(value).get(_DATA_OF[kind.__name__]))})"
        if dataclasses.is_dataclass(kind) and not own_attributes(value):  # it has slots
            return f"{kind.__name__}({part([getattr(value, field.name, None) for field in dataclasses.fields(kind)])})"
        package = str(kind.__module__).partition(".")[0]
        plain = kind is SimpleNamespace or not (package in sys.stdlib_module_names or package == "torch")
        if plain and not callable(value) and not issubclass(kind, type(sys)) and (own := own_attributes(value)):
            return f"{kind.__name__}({part(own)})"
        return _OPAQUE


def _is_dtype(kind: type) -> bool:
    return kind.__name__ == "dtype" and kind.__module__ == "torch"


def own_attributes(value: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}
