"""Words for a set of modes: how many, which, and where."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from epgate.harness.review.coverage import ModeState, State, gate_order
from epgate.harness.views.document import Line, Span, Tag, joined
from epgate.harness.views.text import count, listed

T = TypeVar("T")

STATES: dict[State, str] = {
    "failed": "FAILED",
    "not_measured": "not measured",
    "waived": "failed but waived",
    "past_limit": "past a declared limit",
    "not_required": "unmeasured but not required",
    "passed": "passed",
}
_PARTS = re.compile(r", (?![^()]*\))")
# What differs between two reports of one fault: the case's name, and its numbers and bits.
_PARTICULARS = re.compile(r'^case "[^"]*"[^:]*: |[-+]?\b(?:0x[0-9a-fA-F]+|\d[\d,.]*(?:e[-+]?\d+)?)')


def tags(states: Iterable[State]) -> list[Tag]:
    found = Counter(states)
    order = sorted(STATES, key=lambda state: state in ("past_limit", "not_required"))
    return [Tag(f"{count(found[state], 'mode')} {STATES[state]}", state) for state in order if found[state]]


def tally(states: Iterable[State]) -> list[Span]:
    return joined(([tag] for tag in tags(states)), " ")


def totals(verdict: State, states: Iterable[State]) -> str:
    return f"{STATES[verdict].upper()}: {listed(tag.text for tag in tags(states)) or 'no mode ran'}"


def worst_state(states: Iterable[State]) -> State:
    """What lies past a limit or is not required takes nothing from a pass, and alone is none."""
    found = set(states)
    order: Sequence[State] = ("failed", "not_measured", "waived", "passed")
    return next((state for state in order if state in found), "not_measured")


def grouped(items: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    groups: dict[object, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def gist(reason: str | None) -> str:
    return _PARTICULARS.sub("", reason or "")


def by_fault(items: Iterable[T], gate: Callable[[T], str], reason: Callable[[T], str | None]) -> list[list[T]]:
    """Failures that tell one story: those of one gate, and of other gates whose first message has the same gist."""
    stories = grouped(grouped(items, gate), lambda members: gist(reason(members[0])))
    return [[item for members in story for item in members] for story in stories]


class Scope:
    """All the modes of a subject. It names some of them by only what tells them from the rest."""

    def __init__(self, modes: Iterable[ModeState]) -> None:
        self._routings: dict[str, set[str]] = {}
        self._worlds: set[int] = set()
        self._parts: dict[str, list[str]] = {}
        for mode in modes:
            self._routings.setdefault(mode.where.gate, set()).add(mode.routing)
            self._worlds.add(mode.where.world)
            if mode.where.setting not in self._parts:
                self._parts[mode.where.setting] = _PARTS.split(mode.where.setting)
        first = next(iter(self._parts.values()), [])
        self._common = [part for part in first if all(part in parts for parts in self._parts.values())]

    @property
    def common(self) -> str:
        """What its settings share."""
        return ", ".join(self._common)

    def label(self, setting: str) -> str:
        """What tells one of its settings from the others."""
        own = ", ".join(part for part in self._parts[setting] if part not in self._common)
        return own or "plain" * (len(self._parts) > 1)

    def gates(self, modes: Sequence[ModeState]) -> str:
        """Such as `rerun; delivery and gradients under skewed`."""
        if len(self._routings) > 3 and self._routings.keys() == {mode.where.gate for mode in modes}:
            found = {(mode.where.gate, mode.routing) for mode in modes}
            if len(found) == sum(map(len, self._routings.values())):
                return f"all {len(self._routings)} gates"
        under: dict[str, list[str]] = {}
        for members in grouped(sorted(modes, key=lambda mode: gate_order(mode.where.gate)), lambda m: m.where.gate):
            gate, routings = members[0].where.gate, [mode.routing for mode in members]
            others = sorted(self._routings[gate] - {*routings})
            words = f"every routing but {listed(others)}" if len(others) < len({*routings}) - 1 else listed(routings)
            under.setdefault(f" under {words}" if others else "", []).append(gate)
        return "; ".join(listed(gates, 24) + words for words, gates in sorted(under.items()))

    def place(self, modes: Sequence[ModeState]) -> list[str]:
        worlds, settings = sorted({mode.where.world for mode in modes}), {mode.where.setting for mode in modes}
        found = [f"at world{'s' * (len(worlds) > 1)} {listed(worlds)}"] if len(self._worlds) > 1 else []
        if len(settings) > 2 or len(settings) == len(self._parts) > 1:
            found.append(f"in {len(settings)} of {len(self._parts)} settings")
        elif len(self._parts) > 1:
            found += [f"in {self.label(setting)}" for setting in self._parts if setting in settings]
        return found

    def name(self, modes: Sequence[ModeState]) -> Line:
        return joined([words] for words in (self.gates(modes), *self.place(modes)))
