"""What receipts cover: each version of each subject, and the state of each of its modes."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from epgate.gates.core.catalogue import GATES, Mode, modes
from epgate.harness.review.standing import Standing
from epgate.receipts.coverage import Cell, Where, describe_subject, merge, versions
from epgate.receipts.schema import Receipt, Verdict

# A verdict, or a failure or gap that has an excuse. Worst first.
State = Literal["failed", "not_measured", "waived", "past_limit", "not_required", "passed"]
NOT_RUN = "not run"
_ORDER = {name: at for at, name in enumerate(dict.fromkeys(gate.name for gate in GATES))}


@dataclass(frozen=True)
class ModeState:
    where: Where
    state: State
    cell: Cell | None  # None: it applies to the subject, and no receipt mentions it
    excuse: str | None = None  # why it could not have been measured

    @property
    def routing(self) -> str:
        return self.cell.result.routing if self.cell else self.where.routing

    @property
    def verdict(self) -> Verdict:
        return self.cell.verdict if self.cell else "not_measured"

    @property
    def reason(self) -> str | None:
        return self.excuse or (self.cell.reason if self.cell else NOT_RUN)


@dataclass(frozen=True)
class Version:
    """One version of one subject's code."""

    receipts: list[Receipt]  # oldest first
    modes: list[ModeState]
    stale: str | None = None  # why it no longer counts

    @property
    def subject(self) -> str:
        return describe_subject(self.receipts[-1])


def versions_of(receipts: Iterable[Receipt], standing: Standing | None = None) -> list[Version]:
    """By subject, the latest first."""
    groups = sorted(versions(receipts), key=lambda members: members[-1].created, reverse=True)
    found: list[Version] = []
    for members in sorted(groups, key=lambda members: describe_subject(members[0])):
        states = mode_states(merge(members), standing)
        if standing and standing.names(members[-1]):
            stale = None if any(map(standing.is_current, members)) else standing.stale[id(members[-1])]
        else:
            again = any(_settings(states) <= _settings(later.modes) for later in found)
            stale = "later code was measured in each of its settings" if again else None
        found.append(Version(members, states, stale))
    return found


def mode_states(cells: dict[Where, Cell], standing: Standing | None = None) -> list[ModeState]:
    """Also of the modes that a narrowed run left out, so that a part does not look whole."""
    settings: dict[str, dict[Where, Cell]] = {}
    for where, cell in cells.items():
        settings.setdefault(where.setting, {})[where] = cell
    found = []
    for measured in settings.values():
        latest = max((cell.receipt for cell in measured.values()), key=lambda receipt: receipt.created)
        applicable = _applicable(measured, latest)
        for where in measured | applicable:
            found.append(_state(where, measured.get(where), applicable.get(where), latest, standing))
    return sorted(found, key=lambda mode: (gate_order(mode.where.gate), mode.where.world))


def gate_order(gate: str) -> tuple[int, str]:
    return _ORDER.get(gate, len(_ORDER)), gate


def _applicable(measured: Collection[Where], receipt: Receipt) -> dict[Where, Mode]:
    """Each mode of this setting, at the worlds that were measured."""
    if receipt.setting.capture:  # it has only the gates that judge saved tensors
        return {}
    subject, first = receipt.subject, next(iter(measured))
    applicable = modes(subject.kind or "", subject.limits, subject.features, receipt.setting.device)
    every = worlds = {where.world for where in measured}
    if any(not mode.on_ranks for mode in applicable):
        ranked = {mode.gate.name for mode in applicable if mode.on_ranks}
        worlds = {where.world for where in measured if where.gate in ranked}
    alone = {where.gate for where in measured} - {mode.gate.name for mode in applicable if mode.on_ranks}
    return {
        Where(first.subject, first.setting, world, mode.gate.name, mode.routing): mode
        for mode in applicable
        for world in sorted(worlds - {*mode.not_at} if mode.on_ranks else every & {1} if alone else ())
    }


def _state(where: Where, cell: Cell | None, mode: Mode | None, latest: Receipt, standing: Standing | None) -> ModeState:
    if cell and cell.verdict != "not_measured":
        waived = standing and standing.waives(cell.receipt, cell.result)
        return ModeState(where, "waived" if waived else cell.verdict, cell)
    if mode and mode.barred_by:
        return ModeState(where, "past_limit", cell, f"the subject declares {mode.barred_by} = False")
    moot = mode.moot(where.world) if mode else None
    required = not moot
    if standing and standing.names(latest):
        required = standing.lacks(latest, where.world, where.gate, where.routing)
    return ModeState(where, "not_measured" if required else "not_required", cell, moot)


def _settings(states: Sequence[ModeState]) -> set[tuple[str, str, int]]:
    return {(mode.where.subject, mode.where.setting, mode.where.world) for mode in states}
