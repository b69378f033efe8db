"""The admission decision for one requirement. It reads no file and no clock."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from epgate.receipts.decision import Assessment, FailedResult, Gap
from epgate.receipts.failures import failures_across_worlds, failures_in
from epgate.receipts.format1 import ran_fewer_experts
from epgate.receipts.required import Catalogue, Key, at_worlds, key_of, moot_gates, required_modes
from epgate.receipts.requirement import Evidence, ListedMode, Requirement, routing_of, shape_of
from epgate.receipts.schema import Receipt, Result
from epgate.receipts.settings import adding_up
from epgate.receipts.unresolved import unresolved
from epgate.receipts.waivers import excuses, waiver_for

CLOCK_SKEW = timedelta(minutes=10)
NO_RECEIPT = "no receipt"
CUT_SHORT = "it failed in a run that was interrupted before the mode had ended"
NO_TEARDOWN = (
    "its run was interrupted, or lost its ranks, before they shut down, which can fail too; "
    "one more mode will show that"
)


def judge(
    requirement: Requirement,
    evidence: Sequence[Evidence],
    catalogue: Catalogue,
    now: datetime,
    repeatable: Callable[[Receipt], bool] = lambda receipt: True,
    preferred: Collection[str] = (),
) -> Assessment:
    """Admit if one setting has a pass or a waived failure in every required mode, and none has another failure.

    The last two arguments only choose whose gaps to report: those of a setting that the user can measure again, and
    before all those of a setting that one of the `preferred` runs has measured.
    """
    current = [item for item in evidence if item.stale is None]
    usable = [
        item
        for item in current
        if item.receipt.subject.kind
        and not _expired(item.receipt, requirement, now)
        and not requirement.mismatch(item.receipt, links=item.receipt.setting.world > 1)
    ]
    options = [_cover(requirement, group, catalogue, now) for group in adding_up(usable)]
    options = [o for o in options if o.verdict == "passed" or (o.met and repeatable(o.basis[0].receipt))]
    if options:
        best = min(options, key=lambda option: _distance(option, preferred))
    else:
        best = _uncovered(requirement, evidence, catalogue)
    if best.gaps:
        reasons = _reasons(requirement, evidence, best.basis, now)
        gaps = (
            replace(gap, why=reasons.get(key_of(gap.world, gap.mode), NO_RECEIPT))
            if gap.world and gap.mode and gap.why == NO_RECEIPT
            else gap
            for gap in best.gaps
        )
        best = replace(best, gaps=tuple(gaps))
    found, elsewhere = failures_in(requirement, current, catalogue)
    failures: list[FailedResult] = []
    waived: list[FailedResult] = []
    for failure in (*found, *failures_across_worlds(requirement, usable)):
        named = replace(failure, waiver=waiver_for(requirement, failure.result))
        (waived if excuses(requirement, failure.result, now) else failures).append(named)
    failed, forgiven = ({_key(one.receipt, one.result) for one in some} for some in (failures, waived))
    notes = list(best.notes)
    if best.verdict == "passed":
        again, lapsed = unresolved(requirement, evidence, best.basis, catalogue, waived)
        best = replace(best, gaps=again)
        notes += lapsed
    if elsewhere:
        notes.append(f"this code also has {elsewhere} failed result(s) in modes that this requirement leaves out")
    wholes = (item.receipt.setting.whole_geometry for item in evidence)
    return replace(
        best,
        passed=tuple(item for item in best.passed if key_of(*item) not in failed and key_of(*item) not in forgiven),
        excused=tuple(item for item in best.met if key_of(*item) in forgiven),
        waived=tuple(waived),
        gaps=tuple(gap for gap in best.gaps if not (gap.world and gap.mode and key_of(gap.world, gap.mode) in failed)),
        failures=tuple(failures),
        notes=tuple(notes),
        share_measured=any(shape_of(whole) == requirement.shape for whole in wholes if whole),
    )


def _distance(option: Assessment, preferred: Collection[str]) -> tuple[bool, bool, int, int]:
    """How far a setting is from admitting the subject."""
    other_runs = all(item.receipt.run not in preferred for item in option.basis)
    return option.verdict != "passed", other_runs, len(option.objections), len(option.gaps)


def _key(receipt: Receipt, result: Result) -> Key:
    return receipt.setting.world, result.gate, routing_of(result)


def _expired(receipt: Receipt, requirement: Requirement, now: datetime) -> str | None:
    if requirement.max_age is None:
        return None
    age = now - receipt.created
    if age < -CLOCK_SKEW:
        return f"stale: it is dated in the future ({receipt.created:%Y-%m-%d %H:%M %Z}), so its age is unknown"
    if age > requirement.max_age:
        return f"stale: it is older than the policy's max_age (measured {receipt.created:%Y-%m-%d %H:%M %Z})"
    return None


def _cover(requirement: Requirement, group: list[Evidence], catalogue: Catalogue, now: datetime) -> Assessment:
    subject = group[0].receipt.subject
    modes, objections, notes = required_modes(requirement, subject, catalogue(subject))
    met = _met(requirement, group, now)
    required = at_worlds(requirement, modes, met)
    if all(world == 1 for world, _ in required):  # then no other receipt vouches for the topology
        group = [item for item in group if not requirement.mismatch(item.receipt)]
        met = _met(requirement, group, now)
    refusals, remarks = moot_gates(requirement, modes)
    objections, notes = objections + refusals, notes + remarks
    used = [library for item in group for library in item.receipt.subject.code.libraries]
    objections += [f"the policy pins {name}, which it never imported" for name in requirement.unused_libraries(used)]
    notes += sorted({note for item in group for note in item.unchecked})
    gaps = {item: Gap(*item, NO_RECEIPT) for item in required if key_of(*item) not in met}
    # A waived mode comes last, since it may take its ranks down again.
    gaps |= _without_teardown(sorted(required, key=lambda item: not met.get(key_of(*item))), gaps, group)
    return Assessment(
        requirement,
        passed=tuple(item for item in required if item not in gaps and met[key_of(*item)]),
        excused=tuple(item for item in required if item not in gaps and not met[key_of(*item)]),
        gaps=tuple(gaps.values()),
        objections=tuple(objections),
        notes=tuple(notes),
        basis=tuple(group),
    )


def _met(requirement: Requirement, group: list[Evidence], now: datetime) -> dict[Key, bool]:
    """The modes that ran to their end and passed (True), or else failed under a waiver (False)."""
    met: dict[Key, bool] = {}
    for receipt in (item.receipt for item in group):
        for result in filter(receipt.measured, receipt.results):
            if requirement.shape and ran_fewer_experts(receipt, result):
                continue
            if result.verdict == "passed":
                met[_key(receipt, result)] = True
            elif excuses(requirement, result, now):
                met.setdefault(_key(receipt, result), False)
    return met


def _without_teardown(
    required: Sequence[tuple[int, ListedMode]], missing: Collection[tuple[int, ListedMode]], group: list[Evidence]
) -> dict[tuple[int, ListedMode], Gap]:
    """A failure at teardown denies every mode, so kept modes alone do not do: each world needs a run that ended."""
    receipts = (item.receipt for item in group if item.receipt.complete and not item.receipt.ranks_lost)
    ended = {receipt.setting.world for receipt in receipts if any(map(receipt.measured, receipt.results))}
    ended |= {world for world, _ in missing}  # or the run that measures these will be one
    firsts = {world: mode for world, mode in reversed(required) if world not in ended}
    return {item: Gap(*item, NO_TEARDOWN) for item in firsts.items()}


def _uncovered(requirement: Requirement, evidence: Sequence[Evidence], catalogue: Catalogue) -> Assessment:
    """The assessment when no receipt counts. The latest one still tells which modes to list as missing."""
    known = [item for item in evidence if item.receipt.subject.kind]
    if not known:
        why = NO_RECEIPT
        if evidence:
            last = max(evidence, key=lambda item: (item.stale is None, item.receipt.created))
            said = next(filter(None, map(last.receipt.explain, last.receipt.results)), NO_RECEIPT)
            why = f"stale: {last.stale}" if last.stale else said
        return Assessment(requirement, gaps=tuple(Gap(world, None, why) for world in requirement.rule.world or (None,)))
    last = max(known, key=lambda item: (item.stale is None, item.receipt.created))
    modes, objections, _ = required_modes(requirement, last.receipt.subject, catalogue(last.receipt.subject))
    objections += moot_gates(requirement, modes)[0]
    gaps = tuple(Gap(*item, NO_RECEIPT) for item in at_worlds(requirement, modes))
    if last.stale:  # the code may declare otherwise by now
        unknown = tuple(Gap(world, None, f"stale: {last.stale}") for world in requirement.rule.world or (None,))
        return Assessment(requirement, gaps=unknown if objections or not gaps else gaps)
    return Assessment(requirement, gaps=gaps, objections=tuple(objections))


def _reasons(
    requirement: Requirement, evidence: Sequence[Evidence], basis: Sequence[Evidence], now: datetime
) -> dict[Key, str]:
    """For each mode, why the receipt that came closest does not count."""
    judged = set(map(id, basis))
    ranked: list[tuple[int, Receipt, str | None]] = []
    for item in evidence:
        receipt = item.receipt
        if other := requirement.mismatch(receipt):
            ranked.append((0 if item.stale else 1, receipt, f"measured only in another setting: {other}"))
        elif old := (item.stale and f"stale: {item.stale}") or _expired(receipt, requirement, now):
            ranked.append((2, receipt, old))
        else:
            ranked.append((4 if id(item) in judged else 3, receipt, None))
    apart = (
        "measured only in another setting (geometry, topology, GPU, library or variable), and settings do not add up"
    )
    return {
        _key(receipt, result): why
        or (CUT_SHORT if result.verdict == "failed" and not receipt.measured(result) else receipt.explain(result))
        or ("measured only on a share of the experts" if ran_fewer_experts(receipt, result) else apart)
        for _, receipt, why in sorted(ranked, key=lambda entry: (entry[0], entry[1].created))
        for result in receipt.results
    }
