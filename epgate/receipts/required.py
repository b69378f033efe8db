"""The modes that a requirement asks of a subject, given what the subject declares."""

import json
from collections.abc import Callable, Collection, Sequence

from epgate.receipts.requirement import ListedMode, Requirement
from epgate.receipts.schema import Subject

Catalogue = Callable[[Subject], Sequence[ListedMode]]
Key = tuple[int, str, str]  # world, gate, routing

# Where these two bar no mode, they do not concern the subject. Any other limit may have weakened a gate.
_LOCAL_LIMITS = ("backward", "inactive_slots")


def key_of(world: int, mode: ListedMode) -> Key:
    return world, mode.gate, mode.routing


def required_modes(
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
    if rule.capacity is not None and (capacity := subject.limits.get("capacity")) not in (None, rule.capacity):
        objections.append(f"it declares the capacity {capacity}, and the policy accepts only {rule.capacity}")
    selected = [mode for mode in modes if requirement.selects(mode.gate, mode.routing, mode.direction)]
    open_modes = [mode for mode in selected if mode.barred_by is None]
    limits = {mode.barred_by for mode in selected if mode.barred_by}
    barring = {mode.barred_by for mode in modes}
    for name, value in subject.limits.items():
        if value is False and name not in _LOCAL_LIMITS and name not in barring:
            limits.add(name)
    # Quantised weights have no gradients, and whoever requires such a format knows it.
    accepted = {*rule.accept_limits, *(() if requirement.format in (None, "bf16") else ("backward",))}
    if refused := sorted(limits - accepted):
        objections.append(
            f"it declares {' and '.join(refused)} = False, and what lies past a limit is never admitted; "
            f"to admit the rest, set accept_limits = {json.dumps([*rule.accept_limits, *refused])} in the policy"
        )
    notes = [f"not admitted past its declared limit {name} = False" for name in sorted(limits & accepted)]
    if sizes := [f"{name} = {value}" for name, value in subject.limits.items() if not isinstance(value, bool | dict)]:
        notes.append(f"not admitted past its declared {', '.join(sizes)}")
    if capacity := subject.limits.get("capacity"):
        notes.append(f"it drops the routes past its declared capacity {capacity}")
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


def at_worlds(
    requirement: Requirement, modes: Sequence[ListedMode], passes: Collection[Key] = ()
) -> list[tuple[int, ListedMode]]:
    """Each mode with every world at which it must have passed."""
    required = []
    for mode in modes:
        worlds = (mode.on_ranks and requirement.rule.world) or mode.default_worlds
        # One world is enough for a subject that cannot tell them apart, unless the policy names the gate.
        if mode.world_blind and mode.gate not in (requirement.rule.gates or ()):
            choices = (*worlds, *mode.default_worlds)
            worlds = (min(choices, key=lambda world: key_of(world, mode) not in passes),)
        required += [(world, mode) for world in worlds if world not in mode.not_at and not mode.moot(world)]
    return required


def moot_gates(requirement: Requirement, modes: Sequence[ListedMode]) -> tuple[list[str], list[str]]:
    """Of the gates that can show nothing at a required world: objections where the policy names them, else notes."""
    objections, notes = [], []
    for mode in modes:
        for world in (mode.on_ranks and requirement.rule.world) or mode.default_worlds:
            if (why := mode.moot(world)) and mode.gate in (requirement.rule.gates or ()):
                objections.append(f"the required gate {mode.gate} cannot pass at world {world}: {why}")
            elif why:
                notes.append(f"{mode.gate} does not apply at world {world}: {why}")
    return objections, notes
