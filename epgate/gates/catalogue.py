"""Every gate, and the modes that it asks of a subject. No torch, so that `verify` can read it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from epgate.subjects.declaration import DISTRIBUTED, Kind

DEFAULT_WORLDS = (8, 16)
ROUTINGS = {
    "balanced": "K distinct experts a token, drawn evenly",
    "skewed": "a few experts and one rank take most of the load",
    "hot-expert": "all tokens go to the same K experts",
    "empty-experts": "most experts get nothing",
    "starved-rank": "a rank receives nothing",
    "idle-rank": "a rank sends nothing",
    "all-empty": "no rank has a token",
    "uneven": "every rank has another number of tokens",
    "dropped-slots": "some slots, some tokens and one whole rank are inactive",
}


@dataclass(frozen=True)
class Gate:
    name: str
    kinds: tuple[Kind, ...]
    module: str  # under epgate.gates; it has `cases(setting)` and `run(trial)`
    question: str
    routings: tuple[str, ...] | None = None  # None: every built-in routing, and a user's file
    direction: Literal["forward", "backward"] = "forward"
    needs: str | None = None  # the limit that, declared False, puts this gate out of reach
    feature: str | None = None  # only for subjects that declare this feature
    worlds: tuple[int, ...] | None = None  # runs a single-process kind across ranks, by default at these worlds
    device: str | None = None  # only for this device


_MOVERS: tuple[Kind, ...] = ("transport", "combine")
_EVEN = ("balanced",)

# In running order: the gates whose failures are easiest to read come first.
# fmt: off
GATES = [
    Gate("delivery", ("transport",), "delivery", "Does every row arrive once, unchanged, and come back weighted?"),
    Gate("row-order", ("combine",), "delivery", "Is the sum right in any row order, among poisoned padding?"),
    Gate("arithmetic", _MOVERS, "arithmetic", "Is it the declared program, and no neighbour of it?", _EVEN),
    Gate("gradients", _MOVERS, "gradients", "Is every gradient right, element by element?", direction="backward"),
]
# fmt: on


@dataclass(frozen=True)
class Mode:
    """One gate under one routing."""

    gate: Gate
    routing: str
    on_ranks: bool  # False: one process, recorded as world 1 whatever worlds were asked for
    barred_by: str | None  # the declared limit that it lies past

    @property
    def default_worlds(self) -> tuple[int, ...]:
        return (self.gate.worlds or DEFAULT_WORLDS) if self.on_ranks else (1,)


def modes(
    kind: str, limits: Mapping[str, object], features: Collection[str], device: str, files: Collection[str] = ()
) -> list[Mode]:
    """All that a subject of this kind can be asked: the built-in routings, then the named routing files."""
    found = []
    for gate in GATES:
        if kind not in gate.kinds or gate.device not in (None, device) or gate.feature not in (None, *features):
            continue
        for routing in gate.routings or (*ROUTINGS, *files):
            needs = [
                gate.needs,
                "backward" if gate.direction == "backward" else None,
                "inactive_slots" if routing == "dropped-slots" else None,
            ]
            barred_by = next((need for need in needs if need and limits.get(need) is False), None)
            found.append(Mode(gate, routing, kind in DISTRIBUTED or gate.worlds is not None, barred_by))
    return found
