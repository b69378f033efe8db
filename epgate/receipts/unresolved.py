"""Failures that went stale, and that no later pass says anything about.

A failure goes stale when any file that it binds changes, even by a comment. If only the failing mode used that file,
the passes beside it are still fresh, and would admit the same fault.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from epgate.receipts.coverage import describe_size
from epgate.receipts.decision import FailedResult, Gap
from epgate.receipts.failures import failures_in, in_a_gate
from epgate.receipts.options import same_options
from epgate.receipts.required import Catalogue
from epgate.receipts.requirement import Evidence, Requirement, routing_of
from epgate.receipts.schema import Code, Receipt, Result, Setting, Subject

_OF_A_SETTING = ("geometry", "recipe", "device", "world")


def unresolved(
    requirement: Requirement,
    evidence: Sequence[Evidence],
    basis: Sequence[Evidence],
    catalogue: Catalogue,
    waived: Sequence[FailedResult],
) -> tuple[tuple[Gap, ...], list[str]]:
    """Stale failures that must be measured again before the passes in `basis` count, and notes on the others."""
    stale = {id(item.receipt): item for item in evidence if item.stale is not None}
    failures, _ = failures_in(requirement, stale.values(), catalogue)
    if not failures:
        return (), []
    current = [item for item in evidence if item.stale is None]
    modes = {mode.gate: mode for mode in catalogue(basis[0].receipt.subject) if mode.barred_by is None}
    gaps, notes = [], []
    for _, group in itertools.groupby(failures, key=lambda failure: failure.source):
        members = list(group)
        source, receipt = members[0].source, members[0].receipt
        moot = {gate: mode.moot(receipt.setting.world) for gate, mode in modes.items()}
        results = [
            result
            for result in (failure.result for failure in members)
            if (result.gate in modes or not in_a_gate(result))
            and not _was_measured_again(receipt, result, current, [one.result for one in waived], moot.get(result.gate))
        ]
        if not results:
            continue
        said = f"an earlier version failed at {describe_size(receipt)} (in {source}), and that was not measured again"
        if not _is_untouched(stale[id(receipt)], basis):
            notes.append(said)
            continue
        for result in results:
            mode = replace(modes[result.gate], routing=result.routing) if result.gate in modes else None
            why = f"{said}; since then {stale[id(receipt)].stale}"
            gaps.append(Gap(receipt.setting.world, mode, why, receipt.setting))
    return tuple(dict.fromkeys(gaps)), notes


def _is_untouched(failed: Evidence, basis: Sequence[Evidence]) -> bool:
    """Whether the receipts that would admit the subject leave the failing code untried.

    They do if one would have been just as fresh for that code, or if that code has a file that none of them used.
    """
    codes = {item.receipt.subject.code for item in basis}
    then = _digests(failed.receipt.subject.code)
    used = {file.path for code in codes for file in code.files}
    alike = (all(then.get(name, digest) == digest for name, digest in _digests(code).items()) for code in codes)
    return any(alike) or bool(failed.remaining - used)


def _was_measured_again(
    failed: Receipt, result: Result, current: Sequence[Evidence], waived: Sequence[Result], moot: str | None
) -> bool:
    """Whether the current code has passed that mode, failed it under a waiver, or no longer claims its setting.

    `moot` is why the mode cannot pass there, so that running without a failure is all it can do. A crash outside any
    gate asks only for a run in its setting that came to its end.
    """
    setting = failed.setting
    for receipt in (item.receipt for item in current):
        if not same_options(failed.subject.options, receipt.subject.options):
            continue
        if receipt.setting.geometry.format == setting.geometry.format and _lies_past_limits(setting, receipt.subject):
            return True
        if all(getattr(receipt.setting, name) == getattr(setting, name) for name in _OF_A_SETTING):
            ended = filter(receipt.measured, receipt.results)
            measured = {(r.gate, routing_of(r)) for r in ended if r.verdict == "passed" or r in waived}
            if moot and receipt.complete:
                measured |= {(r.gate, routing_of(r)) for r in receipt.results if r.cases and r.reason == moot}
            if (result.gate, routing_of(result)) in measured or (
                measured and receipt.complete and not receipt.ranks_lost and not in_a_gate(result)
            ):
                return True
    return False


def _lies_past_limits(setting: Setting, subject: Subject) -> bool:
    """`subject` is as a receipt has it, with the limits of that receipt's options and format."""
    most, worlds = subject.limits.get("max_tokens"), subject.limits.get("worlds")
    too_many = isinstance(most, int) and most < setting.geometry.max_tokens
    return too_many or (isinstance(worlds, list) and setting.backend != "none" and setting.world not in worlds)


def _digests(code: Code) -> dict[object, object]:
    found: dict[object, object] = {
        (file.origin, file.path): file.sha256 for file in code.files if file.check != "guard"
    }
    found |= {("library", library.name): library.build for library in code.libraries}
    return found | {("variable", variable.name): variable.value for variable in code.variables}
