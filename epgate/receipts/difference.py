"""What differs between receipts: from one version to the next, and from one world to another."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from epgate.receipts.coverage import Cell, Where
from epgate.receipts.schema import Receipt, Result


@dataclass(frozen=True)
class Change:
    where: Where
    old: Cell | None
    new: Cell | None


@dataclass
class ReceiptDiff:
    lost: list[Change] = field(default_factory=list)  # measured before, and not now
    gained: list[Change] = field(default_factory=list)
    verdicts: list[Change] = field(default_factory=list)  # passed to failed, or back
    outputs: list[Change] = field(default_factory=list)  # the same seed and gates gave other bytes
    incomparable: list[Change] = field(default_factory=list)  # another seed, suite or limit, so other inputs
    unchanged: int = 0


def compare(before: Mapping[Where, Cell], after: Mapping[Where, Cell]) -> ReceiptDiff:
    found = ReceiptDiff()
    for where in sorted(before.keys() | after.keys()):
        change = Change(where, before.get(where), after.get(where))
        was = change.old if change.old and change.old.verdict != "not_measured" else None
        now = change.new if change.new and change.new.verdict != "not_measured" else None
        if was and now:
            seeds = was.outputs.keys() & now.outputs.keys()
            if was.verdict != now.verdict:
                found.verdicts.append(change)
            elif (was.outputs or now.outputs) and (not seeds or _other_inputs(was, now)):
                found.incomparable.append(change)
            elif any(was.outputs[seed] != now.outputs[seed] for seed in seeds):
                found.outputs.append(change)
            else:
                found.unchanged += 1
        elif was or now:
            (found.lost if was else found.gained).append(change)
    return found


def _other_inputs(one: Cell, other: Cell) -> bool:
    """A limit may leave cases out, or make them smaller."""
    sizes = {(cell.result.cases, cell.result.elements) for cell in (one, other)}
    limited = len(sizes) > 1 and one.receipt.subject.limits != other.receipt.subject.limits
    return limited or one.receipt.suite != other.receipt.suite


def world_dependent(receipts: Iterable[Receipt]) -> Iterator[tuple[Receipt, Result]]:
    """The failures that only several runs together show: bytes that differ between worlds. A run compares its own."""
    seen: dict[object, set[tuple[int, str]]] = {}
    for receipt in sorted(receipts, key=lambda receipt: receipt.setting.world):
        setting, code, software = receipt.setting, receipt.subject.code, receipt.environment
        options = repr(sorted(receipt.subject.options.items()))
        builds = tuple(library.build for library in code.libraries)
        form = setting.geometry.form, setting.geometry.format  # a case's name holds only its sizes
        version = (code.files[0].sha256, code.entry, builds, options, form, receipt.suite)
        alike = (version, receipt.seed, setting.device, setting.gpu, setting.backend, software.torch, software.platform)
        for result in receipt.results:
            for case, digest in result.invariants.items():
                earlier = seen.setdefault((alike, result.gate, case), set())
                worlds = [world for world, other in earlier if world != setting.world and other != digest]
                earlier.add((setting.world, digest))
                if worlds:
                    reason = f"the same tokens give other bytes at worlds {min(worlds)} and {setting.world}"
                    yield receipt, result.model_copy(update={"verdict": "failed", "reason": reason})


def under_new_names(old: Sequence[Receipt], new: Sequence[Receipt]) -> list[Receipt]:
    """The old receipts, with the new name of each subject whose file was given from another folder."""
    before, after = ({receipt.subject.name for receipt in side} for side in (old, new))
    names = {}
    for name in before - after:
        same = [other for other in after - before if other.rpartition("/")[2] == name.rpartition("/")[2]]
        if len(same) == 1:
            names[name] = same[0]
    return [
        receipt.model_copy(update={"subject": receipt.subject.model_copy(update={"name": names[receipt.subject.name]})})
        if receipt.subject.name in names
        else receipt
        for receipt in old
    ]
