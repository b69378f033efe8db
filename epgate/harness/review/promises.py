"""How a subject's declaration changed. A change counts as a weakening unless a rule here shows that it is none."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from epgate.receipts.schema import Receipt
from epgate.subjects.declaration import Declaration, Limits

_LIMIT_DEFAULTS = Limits().model_dump(mode="json")
_PLAIN = Declaration.model_validate({"kind": "transport"})
_DEFAULTS = _PLAIN.model_dump(mode="json", exclude={"kind", "limits"}) | _LIMIT_DEFAULTS
# These defaults rule nothing out. A default that is a number may be bettered.
_STRONGEST = {name: default for name, default in _LIMIT_DEFAULTS.items() if default is True or default is None}
_WEAKEST = {"reduction": "any_order", "promotion_interval": False}


def _roomier(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether a capacity differs only in a larger size."""
    sizes = ("factor", "rows")
    return all(old.get(key) == new.get(key) or (key in sizes and new[key] > old[key]) for key in old | new)


# Whether the second value promises all that the first did.
_KEEPS: dict[str, Callable[[Any, Any], bool]] = {
    **dict.fromkeys(
        ("features", "activations", "formats", "devices", "worlds", "widths"),
        lambda old, new: all(item in new for item in old),
    ),
    **{name: lambda old, new: new >= old for name in _LIMIT_DEFAULTS if name.startswith("max_")},
    **{name: lambda old, new: old % new == 0 for name in _LIMIT_DEFAULTS if name.endswith("_multiple")},
    "promotion_interval": lambda old, new: 0 < new <= old,
    "capacity": _roomier,
}


@dataclass(frozen=True)
class PromiseChange:
    name: str  # of a class attribute or of a limit
    old: Any
    new: Any
    weakened: bool


def promises(receipt: Receipt) -> dict[str, Any]:
    """Each class attribute and limit that the receipt can speak for, with the defaults filled in."""
    subject = receipt.subject
    if subject.declaration is not None:
        found = _DEFAULTS | subject.declaration
    else:  # an older receipt, which does not say what else was declared, such as activations
        found = _LIMIT_DEFAULTS | subject.model_dump(mode="json", include={"kind", "reduction", "features"})
        found["wire"] = receipt.setting.wire
    found.pop("limits", None)
    return found | subject.limits


def stated(receipt: Receipt) -> dict[str, Any]:
    """The promises that are not the defaults."""
    return {name: value for name, value in promises(receipt).items() if value != _DEFAULTS.get(name)}


def promise_changes(before: Receipt, after: Receipt) -> Iterator[PromiseChange]:
    old, new = promises(before), promises(after)
    whole = before.subject.declaration is not None and after.subject.declaration is not None
    for name in old | new:
        # A name that only one side has comes from a later epgate, or was not recorded by an earlier one.
        if not (whole or (name in old and name in new) or name in before.subject.limits | after.subject.limits):
            continue
        was, now = old.get(name), new.get(name)
        weakened = not _keeps(name, was, now)
        if weakened or not _keeps(name, now, was):
            yield PromiseChange(name, was, now, weakened)


def _keeps(name: str, old: Any, new: Any) -> bool:
    if old == new or (name, new) in _STRONGEST.items() or (name, old) in _WEAKEST.items():
        return True
    if name not in _KEEPS or (name, old) in _STRONGEST.items():
        return False
    try:
        return _KEEPS[name](old, new)
    except (AttributeError, KeyError, TypeError, ZeroDivisionError):  # a receipt may hold any JSON here
        return False
