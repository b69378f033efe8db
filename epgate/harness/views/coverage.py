"""The section on one version of a subject: what is covered, and what is not."""

from collections.abc import Iterator, Sequence

from epgate.harness.review.coverage import NOT_RUN, ModeState, Version
from epgate.harness.review.promises import stated
from epgate.harness.views.document import Block, Code, Facts, Fold, Heading, Item, Line, Paragraph, Table, Tag, joined
from epgate.harness.views.modes import STATES, Scope, by_fault, gist, grouped, tally, worst_state
from epgate.harness.views.text import count, duration, listed
from epgate.receipts.schema import Receipt

MOST_FAULTS = 6  # with their messages; a fold has the rest


def section(version: Version, label: str = "") -> Iterator[Block]:
    scope, states = Scope(version.modes), [mode.state for mode in version.modes]
    state = "not_required" if version.stale else worst_state(states)
    partly = state == "not_measured" and "passed" in states
    tag = Tag("stale" if version.stale else "partly measured" if partly else STATES[state], state)
    yield Heading([Code(version.subject), *([", ", label] if label else []), " ", tag], 2)
    details = [_details(version.receipts), *_matrices(version, scope), _every_mode(version, scope)]
    if version.stale:
        yield Item(["It no longer counts, because ", version.stale, "."])
        yield Fold(f"Its {count(len(states), 'mode')}", [*_covered(version, scope), *details], bulky=True)
    else:
        yield from (*_covered(version, scope), *details)


def urgency(version: Version) -> int:
    """Sorts what a reader must see before what has passed."""
    return len(STATES) if version.stale else list(STATES).index(worst_state(mode.state for mode in version.modes))


def value(stated_value: object) -> Code:
    """A declared value as its author would write it."""
    if isinstance(stated_value, list):
        return Code(", ".join([*map(str, stated_value[:12]), *["..."] * (len(stated_value) > 12)]) or "none")
    return Code("any" if stated_value is None else str(stated_value))


def commit(receipts: Sequence[Receipt]) -> str:
    commits = [f"{r.git.commit[:8]}{' with edits' * r.git.dirty}" for r in receipts if r.git]
    return f"commit {listed(commits, 2)}" if commits else ""


def measured(receipts: Sequence[Receipt]) -> str:
    first, last = (f"{end(receipt.created for receipt in receipts):%Y-%m-%d %H:%M %Z}" for end in (min, max))
    return first if first == last else f"{first} to {last}"


def _covered(version: Version, scope: Scope) -> Iterator[Block]:
    places = sorted(grouped(version.modes, _place), key=lambda modes: _place(modes[0]))
    facts = [("Declares", _declares(version.receipts)), ("Setting", [scope.common or "several"])]
    if len(places) == 1:
        world, time = version.modes[0].where.world, _time(version.modes)
        yield Facts([*facts, ("Ran", [f"at world {world}" + (time and f", for {time}")])])
    else:
        yield Facts(facts)
        rows: list[list[Line]] = [
            [
                [scope.label(modes[0].where.setting)],
                [str(modes[0].where.world)],
                [_time(modes)],
                tally(m.state for m in modes),
            ]
            for modes in places
        ]
        kept = [at for at in range(4) if any(any(row[at]) for row in rows)]
        heads = ["Setting", "World", "Time", "Verdicts"]
        yield Table([heads[at] for at in kept], [[row[at] for at in kept] for row in rows])
    for state in STATES:
        if modes := [mode for mode in version.modes if mode.state == state]:
            yield from _items(modes, scope)


def _items(modes: list[ModeState], scope: Scope) -> Iterator[Block]:
    """Of modes in one state: which they are, and why."""
    state = modes[0].state
    if state in ("failed", "waived"):
        faults = by_fault(modes, _gate, lambda mode: mode.reason)
        for members in faults[:MOST_FAULTS]:
            yield from _fault(members, scope)
        if rest := faults[MOST_FAULTS:]:
            yield Item(_named([mode for members in rest for mode in members], scope))
            yield Fold("Their messages", [block for members in rest for block in _fault(members, scope)])
    elif state in ("passed", "past_limit"):
        yield Item(_named(modes, scope))
    else:
        for members in grouped(modes, lambda mode: gist(mode.reason)):
            yield Item(_named(members, scope), None if members[0].reason == NOT_RUN else members[0].reason)


def _named(modes: list[ModeState], scope: Scope) -> Line:
    return [*tally(mode.state for mode in modes), " ", *scope.name(modes)]


def _fault(members: list[ModeState], scope: Scope) -> Iterator[Block]:
    def item(modes: list[ModeState]) -> Item:
        rerun = modes[0].cell.result.rerun if modes[0].cell else None
        return Item(_named(modes, scope), modes[0].reason, ("Rerun", rerun) if rerun else None)

    yield item(members)
    if others := grouped(members, lambda mode: gist(mode.reason))[1:]:
        yield Fold(count(len(others), "other message"), [item(modes) for modes in others], bulky=True)


def _time(modes: Sequence[ModeState]) -> str:
    seconds = sum(mode.cell.result.seconds or 0 for mode in modes if mode.cell)
    return duration(seconds) if seconds else ""


def _declares(receipts: list[Receipt]) -> Line:
    """A limit may hold in one format only, and so differ between receipts."""
    every = [
        [str(one) if name == "kind" else f"{name} = {value(one).text}" for name, one in stated(receipt).items()]
        for receipt in receipts
        if receipt.subject.kind
    ]
    if not every:
        return ["nothing, as it could not be loaded"]
    found = sorted(dict.fromkeys(words for own in every for words in own), key=lambda words: "=" in words)
    always: list[Line] = [[Code(words)] for words in found if all(words in own for own in every)]
    sometimes: list[Line] = [[Code(words), " in some settings"] for words in found if [Code(words)] not in always]
    return joined([*always, *sometimes], "; ")


def _details(receipts: list[Receipt]) -> Fold:
    own = receipts[-1].subject.code.files[0]
    others = len({file.path for receipt in receipts for file in receipt.subject.code.files}) - 1
    facts = {
        "Code": [f"{own.path} ({own.sha256[:12]})" + (f" and {count(others, 'more file')}" if others else "")],
        "Libraries": [f"{lib.name} {lib.version}" for receipt in receipts for lib in receipt.subject.code.libraries],
        "Commit": [f"{r.git.commit[:12]}{' (dirty)' * r.git.dirty}" for r in receipts if r.git],
        "Software": [_software(receipt) for receipt in receipts],
        "Suite": [receipt.suite[:12] for receipt in receipts],
        "Measured": [measured(receipts)],
        "Notes": [note for receipt in receipts for result in receipt.results for note in result.notes],
    }
    rows = [(name, joined(([one] for one in dict.fromkeys(values)), "; ")) for name, values in facts.items() if values]
    return Fold("Code, libraries and notes", [Facts(rows)])


def _software(receipt: Receipt) -> str:
    found = receipt.environment
    parts = {"torch": found.torch, "CUDA": found.cuda, "driver": found.driver, "epgate": found.epgate}
    return ", ".join(f"{name} {version}" for name, version in parts.items() if version)


def _matrices(version: Version, scope: Scope) -> Iterator[Fold]:
    blocks: list[Block] = []
    for modes in grouped(version.modes, lambda mode: mode.where.setting):
        worlds = sorted({mode.where.world for mode in modes})
        rows: list[list[Line]] = [
            [[gate[0].where.gate], *(tally(mode.state for mode in gate if mode.where.world == at) for at in worlds)]
            for gate in grouped(modes, _gate)
        ]
        if label := scope.label(modes[0].where.setting):
            blocks.append(Paragraph([label]))
        blocks.append(Table(["Gate", *(f"World {world}" for world in worlds)], rows))
    yield Fold("Each gate", blocks)


def _every_mode(version: Version, scope: Scope) -> Fold:
    rows: list[list[Line]] = []
    for mode in version.modes:
        where, result = mode.where, mode.cell.result if mode.cell else None
        place = ", ".join(filter(None, [str(where.world), scope.label(where.setting)]))
        row: list[Line] = [[where.gate], [mode.routing], [place], [Tag(STATES[mode.state], mode.state)]]
        if result and result.cases:
            compared = f"{count(result.elements, 'element')} in {count(result.cases, 'case')}"
            row += [[compared, *(f", {name}" for name in result.comparisons)]]
            row += [[duration(result.seconds)] if result.seconds is not None else []]
            row += [[Code(result.output_sha256[:8])] if result.output_sha256 else []]
        rows.append(row + [[]] * (7 - len(row)))
    heads = ["Gate", "Routing", "World", "Verdict", "Compared", "Time", "Output"]
    return Fold("Each mode", [Table(heads, rows)], bulky=True)


def _gate(mode: ModeState) -> str:
    return mode.where.gate


def _place(mode: ModeState) -> tuple[str, int]:
    return mode.where.setting, mode.where.world
