"""What `diff` shows: promises, then files and libraries, then verdicts, and last what is covered now."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from epgate.harness.review.comparison import Comparison, SubjectComparison
from epgate.harness.review.coverage import ModeState, State, Version
from epgate.harness.review.dependencies import DependencyChange
from epgate.harness.views import coverage, summary
from epgate.harness.views.document import Banner, Block, Code, Facts, Heading, Line, Paragraph, Table, Tag, joined
from epgate.harness.views.modes import STATES, Scope, grouped, tally
from epgate.harness.views.ruling import Ruling
from epgate.harness.views.text import count, listed
from epgate.receipts.coverage import Cell
from epgate.receipts.difference import Change
from epgate.subjects.declaration import Limits

MOST_NAMES = 8  # files, or libraries, with a row each
Rows = Iterator[list[Line]]
# What it means to a caller that a promise is weakened.
_MEANINGS = {
    **dict.fromkeys(Limits.model_fields, "It refuses settings that it took"),
    "kind": "It follows another protocol",
    "reduction": "Its sums may round otherwise",
    "wire": "Rows travel in another format",
    "features": "These are no longer tested",
    "activations": "Models with these are no longer served",
    "formats": "Weights in these are no longer taken",
    "backward": "It has no gradients",
    "inactive_slots": "It takes no id of -1",
    "deterministic": "A rerun may give other bytes",
    "batch_invariant": "A token's bytes may depend on its batch",
    "world_invariant": "A token's bytes may depend on the world size",
    "subgroups": "It works only on the default process group",
    "promotion_interval": "Its FP8 sums lose more",
    "fp32_routing_weights": "It narrows routing weights to BF16",
    "unequal_tokens": "Every rank must have the same number of tokens",
    "dropless": "It may drop routes",
    "capacity": "It may drop other routes, or more",
}
_JSON_NAMES = {
    "lost": "lost",
    "gained": "gained",
    "verdicts": "verdicts_changed",
    "outputs": "outputs_changed",
    "incomparable": "outputs_not_compared",
}


def document(
    found: Comparison, rejected: Sequence[tuple[str, str]], checked: bool, ruling: Ruling | str | None
) -> Iterator[Block]:
    """`ruling` is the policy's on the newer receipts, or why it could not be had."""
    yield headline(found, len(rejected))
    if isinstance(ruling, Ruling):
        yield from ruling.verdict_blocks()
    else:
        yield from summary.caveats(checked, ruling)
    ruled = ruling.decision.rejected if isinstance(ruling, Ruling) else ()
    yield from summary.rejected([file for file in rejected if file not in ruled])
    names = joined([Code(subject.name)] for subject in found.subjects) if len(found.subjects) < 4 else None
    sides = [
        ("Before", _side([one.before for one in found.subjects])),
        ("After", _side([one.after for one in found.subjects])),
    ]
    yield Facts([("Compared", names or [count(len(found.subjects), "subject")]), *sides])
    before_after = ["Before", "After"]
    yield from _table(
        found, "Promises weakened", ["Promise", *before_after, "Meaning"], lambda one: _promises(one, True)
    )
    yield from _table(found, "Promises added", ["Promise", *before_after], lambda one: _promises(one, False))
    yield from _table(found, "Files and libraries changed", ["What", *before_after], _dependencies)
    yield from _table(found, "Verdicts and coverage changed", [*before_after, "Modes", "Gates"], _verdicts)
    yield from _table(found, "Output bytes changed", ["Modes", "Gates"], _outputs)
    if isinstance(ruling, Ruling):
        yield Heading(["What the policy requires"])
        yield from ruling.requirement_blocks(messages=False)
    yield Heading(["Coverage now"])
    if number := len(found.modes("incomparable")):
        why = "another seed, limit or version of the gates gave other inputs"
        yield Paragraph([f"Outputs not compared in {count(number, 'mode')}: {why}."], quiet=True)
    for version in sorted((subject.after for subject in found.subjects if subject.after), key=coverage.urgency):
        yield from coverage.section(version)


def headline(found: Comparison, rejected: int = 0) -> Banner:
    failing = sum(mode.state == "failed" for one in found.subjects if one.after for mode in one.after.modes)
    new, waived = len(found.newly("failed")), len(found.newly("waived"))
    dependencies = {(one.what, one.name) for subject in found.subjects for one in subject.dependencies}
    counts = [
        (rejected, "file", "rejected"),
        (len(found.weakened), "promise", "weakened"),
        (new, "mode", "newly failed"),
        (waived, "mode", "newly failed but waived"),
        (len(found.modes("lost")), "mode", "no longer measured"),
        (failing - new, "mode", "failed as before"),
        (len(found.modes("outputs")), "mode", "with other output bytes"),
        (len(found.newly("passed")), "mode", "newly passed"),
        (sum(len(one.promises) for one in found.subjects) - len(found.weakened), "promise", "added"),
    ]
    parts = [f"{count(number, noun)} {words}" for number, noun, words in counts if number]
    state: State
    if rejected or new:
        word, state = "FAILED", "failed"
    elif not any(one.after for one in found.subjects):
        word, state, parts = "NOT MEASURED", "not_measured", ["there are no receipts after the change", *parts]
    elif stale := [one.name for one in found.subjects if one.after and one.after.stale]:
        word, state = "NOT MEASURED", "not_measured"
        parts.insert(0, f"{count(len(stale), 'subject')} with only stale receipts after the change")
    elif found.lost_coverage:
        word, state = "WEAKENED" if found.weakened else "COVERAGE LOST", "not_measured"
    elif waived:
        word, state = "WAIVED", "waived"
    elif not any(one.before for one in found.subjects):
        word, state, parts = "NOTHING TO COMPARE", "not_required", ["there are no receipts before the change", *parts]
    else:
        changed = dependencies or found.modes("incomparable") or len(parts) > bool(failing)
        # Green is for a change that a reviewer need not think about.
        plain = found.unchanged and not (failing or found.modes("outputs"))
        word, state = "NOTHING LOST" if changed else "No differences", "passed" if plain else "not_required"
        if number := len(found.modes("incomparable")):
            parts.append(f"{count(number, 'mode')} with the same verdict on other inputs")
        if found.unchanged or not parts:
            parts.append(f"{count(found.unchanged, 'mode')} with the same verdict and bytes")
    return Banner(f"{word}: {'; '.join(parts)}.", state)


def _table(
    found: Comparison, title: str, heads: list[str], rows_of: Callable[[SubjectComparison], Rows]
) -> Iterator[Block]:
    """A row that several subjects share, such as a library's, stands once."""
    rows = [(subject.name, row) for subject in found.subjects for row in rows_of(subject)]
    if not rows:
        return
    yield Heading([title])
    if len(found.subjects) == 1:
        yield Table(heads, [row for _, row in rows])
        return
    table = []
    for members in grouped(rows, lambda row: repr(row[1])):
        names = [name for name, _ in members]
        who = joined([Code(name)] for name in names) if len(names) < 3 else [count(len(names), "subject")]
        table.append([who, *members[0][1]])
    yield Table(["Subject", *heads], table)


def _promises(subject: SubjectComparison, weakened: bool) -> Rows:
    for change in subject.promises:
        if change.weakened == weakened:
            row = [[Code(change.name)], [coverage.value(change.old)], _after(change.old, change.new)]
            yield [*row, [_MEANINGS.get(change.name, "The old promise no longer holds")]] if weakened else row


def _after(old: object, new: object) -> Line:
    """Of a list, only what left it and what joined it."""
    if not (isinstance(old, list) and isinstance(new, list)):
        return [coverage.value(new)]
    parts = {"without ": [item for item in old if item not in new], "with ": [item for item in new if item not in old]}
    return joined([word, coverage.value(items)] for word, items in parts.items() if items)


def _dependencies(subject: SubjectComparison) -> Rows:
    def side(change: DependencyChange, value: str | None) -> Line:
        return [Code(value)] if value is not None else ["unset" if change.what == "variable" else "not used"]

    for changes in grouped(subject.dependencies, lambda change: change.what):
        for change in changes[:MOST_NAMES]:
            name = change.name if change.what in ("suite", "software") else Code(change.name)
            yield [[name], side(change, change.old), side(change, change.new)]
        if rest := changes[MOST_NAMES:]:
            yield [[f"and {len(rest):,} more: ", Code(listed((change.name for change in rest), 3))], [], []]


def _verdicts(subject: SubjectComparison) -> Rows:
    before, after = subject.states()
    scope, modes = Scope([*before.values(), *after.values()]), subject.modes

    def states(change: Change) -> tuple[State, ...]:
        return tuple(side[change.where].state if change.where in side else "not_measured" for side in (before, after))

    groups = grouped([*modes.verdicts, *modes.lost, *modes.gained], states)
    for changes in sorted(groups, key=lambda changes: list(STATES).index(states(changes[0])[1])):
        tagged: list[Line] = [[Tag(STATES[state], state)] for state in states(changes[0])]
        yield [*tagged, [f"{len(changes):,}"], scope.name(_modes(subject, changes))]


def _outputs(subject: SubjectComparison) -> Rows:
    if subject.after and (changes := subject.modes.outputs):
        yield [[f"{len(changes):,}"], Scope(subject.after.modes).name(_modes(subject, changes))]


def _modes(subject: SubjectComparison, changes: list[Change]) -> list[ModeState]:
    before, after = subject.states()
    return [after.get(change.where) or before[change.where] for change in changes]


def _side(versions: Sequence[Version | None]) -> Line:
    receipts = [receipt for version in versions if version for receipt in version.receipts]
    if not receipts:
        return ["no receipts"]
    states = [mode.state for version in versions if version for mode in version.modes if mode.verdict != "not_measured"]
    when = ", ".join(filter(None, [coverage.commit(receipts), coverage.measured(receipts)]))
    return [*(tally(states) or ["nothing measured"]), f" ({when})"]


def as_json(found: Comparison) -> dict[str, Any]:
    def promises(weakened: bool) -> list[dict[str, Any]]:
        changes = ((subject.name, change) for subject in found.subjects for change in subject.promises)
        return [
            {"subject": name, "name": change.name, "old": change.old, "new": change.new}
            for name, change in changes
            if change.weakened == weakened
        ]

    return {
        "promises_weakened": promises(True),
        "promises_added": promises(False),
        "dependencies_changed": [
            {"subject": subject.name, **asdict(change)} for subject in found.subjects for change in subject.dependencies
        ],
        **{name: [_change(change) for change in found.modes(part)] for part, name in _JSON_NAMES.items()},
        "unchanged": found.unchanged,
    }


def _change(change: Change) -> dict[str, Any]:
    routing = next(cell.result.routing for cell in (change.new, change.old) if cell)
    return {**vars(change.where), "routing": routing, "old": _cell(change.old), "new": _cell(change.new)}


def _cell(cell: Cell | None) -> dict[str, Any] | None:
    if cell is None:
        return None
    return {"verdict": cell.verdict, "reason": cell.reason, "output_sha256": cell.result.output_sha256}
