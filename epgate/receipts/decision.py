"""The admission decision. It reads no file and no clock."""

import itertools
import json
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from epgate.receipts.coverage import describe_size
from epgate.receipts.difference import world_dependent
from epgate.receipts.format1 import ran_fewer_experts
from epgate.receipts.requirement import Evidence, ListedMode, Requirement, routing_of, shape_of
from epgate.receipts.schema import Receipt, Result, Setting, Subject, Verdict, worst
from epgate.receipts.unresolved import is_untouched, was_measured_again

Catalogue = Callable[[Subject], Sequence[ListedMode]]
Key = tuple[int, str, str]  # world, gate, routing

CLOCK_SKEW = timedelta(minutes=10)
NO_RECEIPT = "no receipt"
# Where these two bar no mode, they do not concern the subject. Any other limit may have weakened a gate.
_LOCAL_LIMITS = ("backward", "inactive_slots")


@dataclass(frozen=True)
class FailedResult:
    """A result that denies, and the file that holds it."""

    source: str
    receipt: Receipt
    result: Result


@dataclass(frozen=True)
class Gap:
    """A required mode with no pass. Until a receipt says what kind the subject is, gate and routing are None."""

    world: int | None
    mode: ListedMode | None
    why: str
    setting: Setting | None = None  # where it must be measured in another than the one that was judged


@dataclass(frozen=True)
class Assessment:
    """What the evidence says of one requirement."""

    requirement: Requirement
    passed: tuple[tuple[int, ListedMode], ...] = ()
    gaps: tuple[Gap, ...] = ()
    objections: tuple[str, ...] = ()  # what no further measurement can mend
    failures: tuple[FailedResult, ...] = ()
    notes: tuple[str, ...] = ()
    basis: tuple[Evidence, ...] = ()  # the receipts of the one setting that was judged
    share_measured: bool = False  # the whole model is required, and a receipt has a share of it

    @property
    def verdict(self) -> Verdict:
        if self.failures:
            return "failed"
        return "passed" if self.passed and not self.gaps and not self.objections else "not_measured"


@dataclass(frozen=True)
class Decision:
    """What the evidence says of a whole policy."""

    assessments: tuple[Assessment, ...]
    rejected: tuple[tuple[str, str], ...] = ()  # file, why

    @property
    def verdict(self) -> Verdict:
        """A rejected file denies even beside enough good ones: it may be a failure that someone damaged."""
        return "failed" if self.rejected else worst(assessment.verdict for assessment in self.assessments)

    @property
    def admitted(self) -> bool:
        return self.verdict == "passed"


def judge(
    requirement: Requirement,
    evidence: Sequence[Evidence],
    catalogue: Catalogue,
    now: datetime,
    repeatable: Callable[[Receipt], bool] = lambda receipt: True,
) -> Assessment:
    """Admit if one setting has a pass for every required mode, and no matching setting has a failure.

    `repeatable` only chooses whose gaps to report: those of a setting that the user can measure again.
    """
    current = [item for item in evidence if item.stale is None]
    usable = [
        item
        for item in current
        if item.receipt.subject.kind
        and not _expired(item.receipt, requirement, now)
        and not requirement.mismatch(item.receipt, links=item.receipt.setting.world > 1)
    ]
    options = [_cover(requirement, group, catalogue) for group in _settings(usable)]
    options = [o for o in options if o.verdict == "passed" or (o.passed and repeatable(o.basis[0].receipt))]
    if options:
        best = min(options, key=lambda option: (option.verdict != "passed", len(option.objections), len(option.gaps)))
    else:
        best = _uncovered(requirement, evidence, catalogue)
    if best.gaps:
        reasons = _reasons(requirement, evidence, best.basis, now)
        gaps = (
            replace(gap, why=reasons.get(_key(gap.world, gap.mode), NO_RECEIPT)) if gap.world and gap.mode else gap
            for gap in best.gaps
        )
        best = replace(best, gaps=tuple(gaps))
    failures, elsewhere = _failures(requirement, current, catalogue)
    failures += _failures_across_worlds(requirement, usable)
    failed = {(f.receipt.setting.world, f.result.gate, routing_of(f.result)) for f in failures}
    notes = list(best.notes)
    if best.verdict == "passed":
        again, lapsed = _unresolved(requirement, evidence, best.basis, catalogue)
        best = replace(best, gaps=again)
        notes += lapsed
    if elsewhere:
        notes.append(f"this code also has {elsewhere} failed result(s) in modes that this requirement leaves out")
    wholes = (item.receipt.setting.whole_geometry for item in evidence)
    return replace(
        best,
        passed=tuple(item for item in best.passed if _key(*item) not in failed),
        gaps=tuple(gap for gap in best.gaps if not (gap.world and gap.mode and _key(gap.world, gap.mode) in failed)),
        failures=tuple(failures),
        notes=tuple(notes),
        share_measured=any(shape_of(whole) == requirement.shape for whole in wholes if whole),
    )


def _key(world: int, mode: ListedMode) -> Key:
    return world, mode.gate, mode.routing


def _expired(receipt: Receipt, requirement: Requirement, now: datetime) -> str | None:
    if requirement.max_age is None:
        return None
    age = now - receipt.created
    if age < -CLOCK_SKEW:
        return f"stale: it is dated in the future ({receipt.created:%Y-%m-%d %H:%M %Z}), so its age is unknown"
    if age > requirement.max_age:
        return f"stale: it is older than the policy's max_age (measured {receipt.created:%Y-%m-%d %H:%M %Z})"
    return None


def _settings(evidence: Sequence[Evidence]) -> list[list[Evidence]]:
    """Sets of receipts that may add up: they differ in world, seed and machine, but in nothing that is a mode."""
    alike: dict[object, dict[object, list[Evidence]]] = {}
    for item in evidence:
        subject, setting = item.receipt.subject, item.receipt.setting
        declared = (subject.kind, subject.reduction, repr(sorted(subject.limits.items())), frozenset(subject.features))
        # One process has no links, so its receipt may join those of any topology.
        links = (setting.topology, setting.backend) if setting.world > 1 else None
        # In format 1 only some receipts of a run tell that it took a share.
        geometry = (item.receipt.format == 1 and setting.whole_geometry) or setting.geometry
        sizes = geometry.model_copy(update={"experts": item.nominal_experts}) if item.nominal_experts else geometry
        variants = alike.setdefault((declared, sizes, setting.gpu, setting.recipe, setting.wire), {})
        variants.setdefault((links, id(subject.code)), []).append(item)
    groups = {}
    for variants in alike.values():
        for first in variants.values():
            group: list[Evidence] = []
            parts: dict[str, object] = {}
            for items in (first, *(other for other in variants.values() if other is not first)):
                own = _parts(items[0].receipt)
                if _agree(parts, own):
                    parts |= own
                    group += items
            groups[frozenset(map(id, group))] = sorted(group, key=lambda item: -item.receipt.setting.world)
    return list(groups.values())


def _agree(one: dict[str, object], other: dict[str, object]) -> bool:
    """A variable that one of them does not list was unset there, if it lists that variable's prefix."""
    for first, second in ((one, other), (other, one)):
        prefixes = tuple(name[:-1] for name in second if name.startswith("$") and name.endswith("*"))
        if any(
            second.get(name, None if name.startswith(prefixes) else value) != value for name, value in first.items()
        ):
            return False
    return True


def _parts(receipt: Receipt) -> dict[str, object]:
    setting = receipt.setting
    links: dict[str, object] = {"": (setting.topology, setting.backend)} if setting.world > 1 else {}
    code, parts = receipt.subject.code, links
    for library in code.libraries:
        parts[library.name] = {other.build for other in code.libraries if other.name == library.name}
    # Files from outside the checkout may not have been compared with anything here.
    parts |= {
        f"/{file.path}": file.sha256 for file in code.files if file.check == "always" and file.origin != "subject"
    }
    return parts | {f"${variable.name}": variable.value for variable in code.variables}


def _cover(requirement: Requirement, group: list[Evidence], catalogue: Catalogue) -> Assessment:
    subject = group[0].receipt.subject
    modes, objections, notes = _required(requirement, subject, catalogue(subject))
    passes = _passes(requirement, group)
    required = _at_worlds(requirement, modes, passes)
    if all(world == 1 for world, _ in required):  # then no other receipt vouches for the topology
        group = [item for item in group if not requirement.mismatch(item.receipt)]
        passes = _passes(requirement, group)
    refusals, remarks = _moot(requirement, modes)
    objections, notes = objections + refusals, notes + remarks
    used = [library for item in group for library in item.receipt.subject.code.libraries]
    objections += [f"the policy pins {name}, which it never imported" for name in requirement.unused_libraries(used)]
    notes += sorted({note for item in group for note in item.unchecked})
    return Assessment(
        requirement,
        passed=tuple(item for item in required if _key(*item) in passes),
        gaps=tuple(Gap(*item, NO_RECEIPT) for item in required if _key(*item) not in passes),
        objections=tuple(objections),
        notes=tuple(notes),
        basis=tuple(group),
    )


def _passes(requirement: Requirement, group: list[Evidence]) -> set[Key]:
    return {
        (item.receipt.setting.world, result.gate, routing_of(result))
        for item in group
        if item.receipt.complete
        for result in item.receipt.results
        if result.outcome == "passed" and not (requirement.shape and ran_fewer_experts(item.receipt, result))
    }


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
    modes, objections, _ = _required(requirement, last.receipt.subject, catalogue(last.receipt.subject))
    objections += _moot(requirement, modes)[0]
    gaps = tuple(Gap(*item, NO_RECEIPT) for item in _at_worlds(requirement, modes))
    if last.stale:  # the code may declare otherwise by now
        unknown = tuple(Gap(world, None, f"stale: {last.stale}") for world in requirement.rule.world or (None,))
        return Assessment(requirement, gaps=unknown if objections or not gaps else gaps)
    return Assessment(requirement, gaps=gaps, objections=tuple(objections))


def _required(
    requirement: Requirement, subject: Subject, modes: Sequence[ListedMode]
) -> tuple[list[ListedMode], list[str], list[str]]:
    """The modes to show a pass for, the objections to what the subject declares, and notes."""
    rule = requirement.rule
    objections = [
        f"it declares {name} {found!r}, and the policy requires {wanted!r}"
        for name, wanted, found in (("kind", rule.kind, subject.kind), ("reduction", rule.reduction, subject.reduction))
        if wanted not in (None, found)
    ]
    objections += [
        f"it does not declare the feature {name!r}" for name in rule.features if name not in subject.features
    ]
    selected = [mode for mode in modes if requirement.selects(mode.gate, mode.routing, mode.direction)]
    open_modes = [mode for mode in selected if mode.barred_by is None]
    limits = {mode.barred_by for mode in selected if mode.barred_by}
    barring = {mode.barred_by for mode in modes}
    for name, value in subject.limits.items():
        if value is False and name not in _LOCAL_LIMITS and name not in barring:
            limits.add(name)
    if refused := sorted(limits - set(rule.accept_limits)):
        objections.append(
            f"it declares {' and '.join(refused)} = False, and what lies past a limit is never admitted; "
            f"to admit the rest, set accept_limits = {json.dumps([*rule.accept_limits, *refused])} in the policy"
        )
    notes = [f"not admitted past its declared limit {name} = False" for name in sorted(limits & {*rule.accept_limits})]
    if sizes := [f"{name} = {value}" for name, value in subject.limits.items() if not isinstance(value, bool)]:
        notes.append(f"not admitted past its declared {', '.join(sizes)}")
    # What the policy names outright must be measured, whatever limits it accepts.
    for part, names in (("gate", rule.gates), ("routing", requirement.routings), ("direction", rule.direction)):
        for name in names or ():
            if not any(getattr(mode, part) == name for mode in open_modes):
                shown = requirement.routings.get(name, name)
                barred = next((mode.barred_by for mode in selected if getattr(mode, part) == name), None)
                cause = f"lies past its declared limit {barred}" if barred else f"has no mode for this {subject.kind}"
                narrowed = "" if barred else " among the gates, routings and directions that the policy selects"
                objections.append(f"the required {part} {shown} {cause}{narrowed}")
    if not open_modes and not objections:
        objections.append(f"no gate applies to this {subject.kind}")
    return open_modes, objections, notes


def _at_worlds(
    requirement: Requirement, modes: Sequence[ListedMode], passes: Collection[Key] = ()
) -> list[tuple[int, ListedMode]]:
    """Each mode with every world at which it must have passed."""
    required = []
    for mode in modes:
        worlds = (mode.on_ranks and requirement.rule.world) or mode.default_worlds
        # One world is enough for a subject that cannot tell them apart, unless the policy names the gate.
        if mode.world_blind and mode.gate not in (requirement.rule.gates or ()):
            choices = (*worlds, *mode.default_worlds)
            worlds = (min(choices, key=lambda world: _key(world, mode) not in passes),)
        required += [(world, mode) for world in worlds if world not in mode.not_at and not mode.moot(world)]
    return required


def _moot(requirement: Requirement, modes: Sequence[ListedMode]) -> tuple[list[str], list[str]]:
    """Of the gates that can show nothing at a required world: objections where the policy names them, else notes."""
    objections, notes = [], []
    for mode in modes:
        for world in (mode.on_ranks and requirement.rule.world) or mode.default_worlds:
            if (why := mode.moot(world)) and mode.gate in (requirement.rule.gates or ()):
                objections.append(f"the required gate {mode.gate} cannot pass at world {world}: {why}")
            elif why:
                notes.append(f"{mode.gate} does not apply at world {world}: {why}")
    return objections, notes


def _failures(
    requirement: Requirement, current: Iterable[Evidence], catalogue: Catalogue
) -> tuple[list[FailedResult], int]:
    """The failures that deny, and the number of others. A failure does not expire, and needs no complete run."""
    found, elsewhere = [], 0
    for item in current:
        receipt, setting = item.receipt, item.receipt.setting
        failed = [result for result in receipt.results if result.verdict == "failed"]
        if not failed:
            continue
        started = setting.topology is not None
        matches = not requirement.mismatch(receipt, links=started and setting.world > 1, failing=True)
        modes = catalogue(receipt.subject)
        worlds = requirement.rule.world
        # A subject that is told of no world, or that never loaded, fails at all of them.
        world = all(mode.world_blind for mode in modes) or worlds is None or setting.world in worlds
        for result in failed:
            # A crash outside any gate, on loading or at teardown, cannot be narrowed away.
            chosen = not _in_a_gate(result) or requirement.selects(result.gate, routing_of(result), result.direction)
            if matches and world and chosen:
                found.append(FailedResult(item.source, receipt, result))
            else:
                elsewhere += 1
    return found, elsewhere


def _in_a_gate(result: Result) -> bool:
    return result.routing != "none" or result.routing_sha256 is not None


def _unresolved(
    requirement: Requirement, evidence: Sequence[Evidence], basis: Sequence[Evidence], catalogue: Catalogue
) -> tuple[tuple[Gap, ...], list[str]]:
    """Stale failures that must be measured again before the passes in `basis` count, and notes on the others."""
    stale = {id(item.receipt): item for item in evidence if item.stale is not None}
    failures, _ = _failures(requirement, stale.values(), catalogue)
    if not failures:
        return (), []
    current = [item for item in evidence if item.stale is None]
    modes = {mode.gate: mode for mode in catalogue(basis[0].receipt.subject) if mode.barred_by is None}
    gaps, notes = [], []
    for _, group in itertools.groupby(failures, key=lambda failure: failure.source):
        members = list(group)
        source, receipt = members[0].source, members[0].receipt
        results = [
            result
            for result in (failure.result for failure in members)
            if (result.gate in modes or not _in_a_gate(result))
            and not was_measured_again(receipt, result, current, in_a_gate=_in_a_gate(result))
        ]
        if not results:
            continue
        said = f"an earlier version failed at {describe_size(receipt)} (in {source}), and that was not measured again"
        if not is_untouched(stale[id(receipt)], basis):
            notes.append(said)
            continue
        for result in results:
            mode = replace(modes[result.gate], routing=result.routing) if result.gate in modes else None
            why = f"{said}; since then {stale[id(receipt)].stale}"
            gaps.append(Gap(receipt.setting.world, mode, why, receipt.setting))
    return tuple(dict.fromkeys(gaps)), notes


def _failures_across_worlds(requirement: Requirement, usable: Iterable[Evidence]) -> list[FailedResult]:
    worlds = requirement.rule.world
    required = {id(item.receipt): item for item in usable if worlds is None or item.receipt.setting.world in worlds}
    return [
        FailedResult(required[id(receipt)].source, receipt, result)
        for receipt, result in world_dependent(item.receipt for item in required.values())
        if requirement.selects(result.gate, routing_of(result), result.direction)
    ]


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
        (receipt.setting.world, result.gate, routing_of(result)): why
        or receipt.explain(result)
        or ("measured only on a share of the experts" if ran_fewer_experts(receipt, result) else apart)
        for _, receipt, why in sorted(ranked, key=lambda entry: (entry[0], entry[1].created))
        for result in receipt.results
    }
