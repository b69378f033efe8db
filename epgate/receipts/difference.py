"""What differs between receipts: from one version to the next, and from one world to another."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from epgate.receipts.coverage import Cell, Where, merge, versions
from epgate.receipts.requirement import routing_of
from epgate.receipts.schema import Receipt


@dataclass(frozen=True)
class Change:
    where: Where
    old: Cell | None
    new: Cell | None


@dataclass
class Difference:
    lost: list[Change] = field(default_factory=list)  # measured before, and not now
    gained: list[Change] = field(default_factory=list)
    verdicts: list[Change] = field(default_factory=list)  # passed to failed, or back
    outputs: list[Change] = field(default_factory=list)  # the same seed and gates gave other bytes
    incomparable: list[Change] = field(default_factory=list)  # another seed or suite, so other inputs
    unchanged: int = 0

    @property
    def newly_failed(self) -> bool:
        return any(change.new and change.new.verdict == "failed" for change in (*self.verdicts, *self.gained))


def compare(old: Sequence[Receipt], new: Sequence[Receipt]) -> Difference:
    names = _names(old, new)
    before, after = _latest(old, names), _latest(new, {})
    found = Difference()
    for where in sorted(before.keys() | after.keys()):
        change = Change(where, before.get(where), after.get(where))
        was = change.old if change.old and change.old.verdict != "not_measured" else None
        now = change.new if change.new and change.new.verdict != "not_measured" else None
        if was and now:
            seeds = was.outputs.keys() & now.outputs.keys()
            if was.verdict != now.verdict:
                found.verdicts.append(change)
            elif (was.outputs or now.outputs) and (not seeds or was.receipt.suite != now.receipt.suite):
                found.incomparable.append(change)
            elif any(was.outputs[seed] != now.outputs[seed] for seed in seeds):
                found.outputs.append(change)
            else:
                found.unchanged += 1
        elif was or now:
            (found.lost if was else found.gained).append(change)
    return found


def world_dependent(receipts: Iterable[Receipt], only: Collection[tuple[int, str, str]] | None = None) -> list[str]:
    """Where one version's bytes differ between worlds. A run compares its own worlds; this compares across runs.

    `only`: the worlds, gates and routings to look at.
    """
    seen: dict[object, set[tuple[int, str]]] = {}
    found = set()
    for receipt in receipts:
        setting, code, software = receipt.setting, receipt.subject.code, receipt.environment
        version = (code.files[0].sha256, code.entry, repr(sorted(receipt.subject.options.items())), receipt.suite)
        alike = (version, receipt.seed, setting.device, setting.gpu, software.torch, software.platform)
        for result in receipt.results:
            if not result.invariants or (only and (setting.world, result.gate, routing_of(result)) not in only):
                continue
            for case, digest in result.invariants.items():
                others = seen.setdefault((alike, result.gate, case), set())
                found |= {
                    (result.gate, *sorted((world, setting.world)))
                    for world, other in others
                    if world != setting.world and other != digest
                }
                others.add((setting.world, digest))
    return [f"in {gate}, the same tokens give other bytes at worlds {a} and {b}" for gate, a, b in sorted(found)]


def _names(old: Sequence[Receipt], new: Sequence[Receipt]) -> dict[str, str]:
    """Old name -> new name, for a file that was given from another folder."""
    before, after = ({receipt.subject.name for receipt in side} for side in (old, new))
    names = {}
    for name in before - after:
        same = [other for other in after - before if other.rpartition("/")[2] == name.rpartition("/")[2]]
        if len(same) == 1:
            names[name] = same[0]
    return names


def _latest(receipts: Iterable[Receipt], names: dict[str, str]) -> dict[Where, Cell]:
    """Of each subject, only the version of the code that was measured last."""
    renamed = (
        r.model_copy(update={"subject": r.subject.model_copy(update={"name": names[r.subject.name]})})
        if r.subject.name in names
        else r
        for r in receipts
    )
    last: dict[str, dict[Where, Cell]] = {}
    for members in sorted(versions(renamed), key=lambda members: members[-1].created):
        if cells := merge(members):
            last[next(iter(cells)).subject] = cells
    return {where: cell for cells in last.values() for where, cell in cells.items()}
