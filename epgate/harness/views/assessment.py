"""What the evidence says of one requirement, in lines of text."""

from collections.abc import Iterator, Mapping, Sequence

from epgate.harness.views.modes import by_fault, grouped
from epgate.harness.views.text import count, listed, one_line, quoted
from epgate.receipts.coverage import describe_setting, describe_size
from epgate.receipts.decision import Assessment, FailedResult, Gap
from epgate.receipts.requirement import Requirement

_PAST = "not admitted past its declared "
Commands = Mapping[Gap, str | None]  # None: the command for the whole policy, which is printed once, measures it


def findings(assessment: Assessment, commands: Commands, messages: bool = True) -> Iterator[str]:
    """What passed, and all that stands in the way. `messages` quotes each fault's, once."""
    if assessment.passed:
        setting = describe_setting(assessment.basis[0].receipt)
        yield one_line(f"  {count(len(assessment.passed), 'mode')} passed in: {setting}")
    for fault in by_fault(assessment.failures, lambda one: one.result.gate, lambda one: one.result.reason):
        for members in grouped(fault, lambda one: one.result.gate):
            source = f" (in {listed((failure.source for failure in members), 2)})" * messages
            yield one_line(f"  Failed at {_failed_modes(members)}{source}")
        if messages:
            yield quoted(fault[0].result.reason or "no reason was recorded", "    ")
        for waiver in dict.fromkeys(failure.waiver for failure in fault):
            if waiver:
                yield one_line(f"    Its waiver ended on {waiver.until}: {waiver.reason}")
    for members in grouped(assessment.waived, lambda one: one.waiver):
        if waiver := members[0].waiver:
            yield one_line(f"  Waived until {waiver.until}, the failure at {_failed_modes(members)} ({waiver.reason})")
    for objection in assessment.objections:
        yield one_line(f"  Refused: {objection}")
    yield from _gaps(assessment, commands)
    for warning in warnings(assessment):
        yield one_line(f"  Warning: {warning}")


def small_print(assessment: Assessment) -> Iterator[str]:
    """What a pass does not reach to."""
    for notes in grouped(assessment.notes, lambda note: note.startswith(_PAST) or note):
        more = (note.removeprefix(_PAST).removeprefix("limit ") for note in notes[1:])
        yield one_line(f"  Note: {', '.join([notes[0], *more])}")
    if assessment.verdict == "passed":
        if found := variables(assessment):
            shown = (name if len(value) > 6 else f"{name}={value}" for name, value in found.items())
            yield one_line(f"  Measured with these variables set, which the guard compares: {', '.join(shown)}")
        for reason, names in unbound(assessment).items():
            yield one_line(f"  Not bound: {reason}: {', '.join(names)}")


def _failed_modes(failures: Sequence[FailedResult]) -> str:
    worlds = sorted({failure.receipt.setting.world for failure in failures})
    routings = ", ".join(dict.fromkeys(failure.result.routing for failure in failures))
    return f"world{'s' * (len(worlds) > 1)} {listed(worlds)}, {failures[0].result.gate}: {routings}"


def _gaps(assessment: Assessment, commands: Commands) -> Iterator[str]:
    steps: dict[str | None, dict[tuple[int | None, str], dict[str, list[str]]]] = {}
    for gap, command in commands.items():
        gates = steps.setdefault(command, {}).setdefault((gap.world, gap.why), {})
        if gap.mode:
            gates.setdefault(gap.mode.gate, []).append(routing_name(assessment, gap.mode.routing))
    for command, groups in steps.items():
        for (at, why), gates in groups.items():
            first, _, rest = why.partition("\n")
            yield one_line(f"  Not measured{f' at world {at}' if at else ''}: {first}")
            if rest:
                yield quoted(rest, "    ")
            yield from _modes(gates) if gates else ["    every required mode"]
        where = _where(assessment.requirement)
        if command:
            yield one_line(f"  To measure it{where}:")
            yield one_line(f"    {command}")
        elif where:
            yield f"  To measure it{where}, use the command for the whole policy."


def unbound(assessment: Assessment) -> dict[str, list[str]]:
    found: dict[str, dict[str, None]] = {}
    for item in assessment.basis:
        for left_out in item.receipt.subject.code.unbound:
            found.setdefault(left_out.reason, {}).update(dict.fromkeys(left_out.names))
        if item.receipt.format == 1:
            found["what receipts of format 1 left out"] = dict.fromkeys(["data files", "variables", "linked libraries"])
    return {reason: list(names) for reason, names in found.items()}


def variables(assessment: Assessment) -> dict[str, str]:
    found = (variable for item in assessment.basis for variable in item.receipt.subject.code.variables)
    return {variable.name: variable.value for variable in found if variable.value is not None}


def warnings(assessment: Assessment) -> Iterator[str]:
    """A requirement that leaves the size open is met by a toy, so its reader is told which size met it."""
    requirement = assessment.requirement
    unnamed = [name for name, value in (("`model`", requirement.shape), ("`tokens`", requirement.tokens)) if not value]
    if unnamed and assessment.verdict == "passed":
        size = describe_size(assessment.basis[0].receipt)
        yield f"the policy names no {' or '.join(unnamed)}, so a toy size would do. It was measured at {size}"


def _where(requirement: Requirement) -> str:
    """What the command cannot say of itself: on one machine it would measure another setting."""
    if _on_several_nodes(requirement):
        return f", under torchrun on {requirement.rule.nodes or 'several'} nodes"
    return ", with a GPU for each rank" if requirement.topology == "gpu-per-rank" else ""


def _on_several_nodes(requirement: Requirement) -> bool:
    return (requirement.rule.nodes or 1) > 1 or requirement.topology == "multi-node"


def needs_own_command(assessment: Assessment, gap: Gap) -> bool:
    """`run --policy` cannot find a capture's files, nor launch itself on other nodes."""
    return bool(gap.setting and gap.setting.capture) or _on_several_nodes(assessment.requirement)


def _modes(gates: dict[str, list[str]]) -> Iterator[str]:
    alike: dict[tuple[str, ...], list[str]] = {}
    for gate, routings in gates.items():
        alike.setdefault(tuple(routings), []).append(gate)
    for shared, names in alike.items():
        yield one_line(f"    {', '.join(names)}: {', '.join(shared)}")


def routing_name(assessment: Assessment, key: str) -> str:
    return assessment.requirement.routings.get(key, key)


def title(assessment: Assessment) -> str:
    requirement, rule = assessment.requirement, assessment.requirement.rule
    parts = [
        rule.subject,
        *(f"{name}={value}" for name, value in rule.options.items()),
        requirement.device,
        requirement.gpu,
        requirement.topology,
        requirement.model,
        requirement.activation,
        requirement.format,
        f"share at world {rule.share}" if rule.share else None,
        count(requirement.tokens, "token") if requirement.tokens else None,
        f"world {' and '.join(map(str, rule.world))}" if rule.world else None,
    ]
    return ", ".join(part for part in parts if part)
