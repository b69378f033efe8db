"""Two sets of receipts, from before and after a change, compared subject by subject."""

from collections.abc import Sequence
from dataclasses import dataclass

from epgate.harness.review.coverage import ModeState, State, Version, mode_states
from epgate.harness.review.dependencies import DependencyChange, dependency_changes
from epgate.harness.review.promises import PromiseChange, promise_changes
from epgate.harness.review.standing import Standing
from epgate.receipts.coverage import Where, describe_subject, merge, versions
from epgate.receipts.difference import Change, ReceiptDiff, compare, under_new_names
from epgate.receipts.schema import Receipt


@dataclass(frozen=True)
class SubjectComparison:
    name: str
    before: Version | None
    after: Version | None
    promises: list[PromiseChange]
    dependencies: list[DependencyChange]
    modes: ReceiptDiff

    def states(self) -> tuple[dict[Where, ModeState], ...]:
        """Before, and after."""
        return tuple({mode.where: mode for mode in side.modes} if side else {} for side in (self.before, self.after))

    def newly(self, state: State) -> list[Change]:
        _, after = self.states()
        return [change for change in (*self.modes.verdicts, *self.modes.gained) if after[change.where].state == state]


@dataclass(frozen=True)
class Comparison:
    subjects: list[SubjectComparison]

    @property
    def weakened(self) -> list[PromiseChange]:
        return [change for subject in self.subjects for change in subject.promises if change.weakened]

    def newly(self, state: State) -> list[Change]:
        return [change for subject in self.subjects for change in subject.newly(state)]

    def modes(self, part: str) -> list[Change]:
        """One of the lists of `ReceiptDiff`, for all the subjects."""
        return [change for subject in self.subjects for change in getattr(subject.modes, part)]

    @property
    def unchanged(self) -> int:
        return sum(subject.modes.unchanged for subject in self.subjects)

    @property
    def lost_coverage(self) -> bool:
        return bool(self.weakened or self.modes("lost"))


def comparison_of(old: Sequence[Receipt] | None, new: Sequence[Receipt], standing: Standing | None) -> Comparison:
    """Without `old`, each subject in `new` is compared with the other version of it that was measured last."""
    after = _chosen(new, standing)
    if old is None:
        taken = {id(receipt) for receipts in after.values() for receipt in receipts}
        before = after | _chosen([receipt for receipt in new if id(receipt) not in taken], None)
    else:
        before = _chosen(under_new_names(old, new), None)
    names = sorted(before | after)
    return Comparison([_subject(name, before.get(name, []), after.get(name, []), standing) for name in names])


def _chosen(receipts: Sequence[Receipt], standing: Standing | None) -> dict[str, list[Receipt]]:
    """Of each subject, the receipts of the code as it is now, or else of the version that was measured last."""
    last: dict[str, list[Receipt]] = {}
    for members in sorted(versions(receipts), key=lambda members: members[-1].created, reverse=True):
        chosen = last.setdefault(describe_subject(members[0]), [])
        if _only_elsewhere(members, chosen):
            chosen[:0] = members
    current: dict[str, list[Receipt]] = {}
    for receipt in sorted(receipts, key=lambda receipt: receipt.created):
        if standing and standing.is_current(receipt):
            current.setdefault(describe_subject(receipt), []).append(receipt)
    return last | current


def _only_elsewhere(earlier: list[Receipt], later: list[Receipt]) -> bool:
    """The same files on other hardware, whose builds of the libraries make it another version in name only."""

    def files(receipts: list[Receipt]) -> dict[object, str]:
        used = (file for receipt in receipts for file in receipt.subject.code.files if file.check != "guard")
        return {(file.origin, file.path): file.sha256 for file in used}

    one, other = ({(receipt.setting.device, receipt.setting.gpu) for receipt in side} for side in (earlier, later))
    known = files(later)
    return one.isdisjoint(other) and all(known.get(name, digest) == digest for name, digest in files(earlier).items())


def _subject(name: str, old: list[Receipt], new: list[Receipt], standing: Standing | None) -> SubjectComparison:
    was, now = merge(old), merge(new)
    # A class may declare one thing on a CPU and another on a GPU, so receipts of one mode are compared.
    pairs = {(id(was[at].receipt), id(now[at].receipt)): (was[at].receipt, now[at].receipt) for at in was if at in now}
    loaded = [pair for pair in pairs.values() if all(receipt.subject.kind for receipt in pair)]
    if not loaded and all(sides := [[receipt for receipt in side if receipt.subject.kind] for side in (old, new)]):
        loaded = [(sides[0][-1], sides[1][-1])]
    promises = {repr(change): change for pair in loaded for change in promise_changes(*pair)}
    stale = standing.stale.get(id(new[-1])) if standing and new else None
    return SubjectComparison(
        name,
        Version(old, mode_states(was)) if old else None,
        Version(new, mode_states(now, None if stale else standing), stale) if new else None,
        list(promises.values()),
        list(dependency_changes(old, new)) if old and new else [],
        compare(was, now),
    )
