"""The results of `identify`, in words."""

from collections.abc import Iterator

from rich.console import Console

from epgate.harness.identify.results import Arithmetic, Identification, Number, PairResult, SmallestInput, SubjectResult
from epgate.harness.views.text import COLOURS, count, one_line, quoted, say

_MOST_PROGRAMS = 4
_VARIES = {"rank": "the rank that sends a token", "batch": "a token's batch, its rows' order, or the call"}
_STAGES = {"dispatch": "the rows sent", "experts": "the experts' GEMMs", "combine": "the sum over slots"}


def show(results: Identification, console: Console) -> None:
    sizes = results.geometry
    shape = f"H={sizes.hidden}, E={sizes.experts}, K={sizes.top_k}, I={sizes.intermediate}"
    say(console, f"{shape}, world {results.world}, on {results.device}")
    for note in results.notes:
        say(console, note)
    for subject in results.subjects:
        _show_subject(subject, console)
    for pair in results.pairs:
        _show_pair(pair, console)


def _show_subject(subject: SubjectResult, console: Console) -> None:
    claim = f" ({subject.kind}, declares {subject.declared})" if subject.kind else ""
    say(console, "\n" + one_line(subject.subject) + claim, "bold")
    if subject.arithmetic:
        for line in _arithmetic(subject.arithmetic, subject.kind):
            say(console, f"  {line}")
        if subject.arithmetic.as_declared is False:
            say(console, f"  It does NOT run the {subject.declared} that it declares.", COLOURS["failed"])
    if subject.status == "failed":
        say(console, "  FAILED", COLOURS["failed"])
    elif subject.status != "probed":
        say(console, "  Not measured", COLOURS["not_measured"])
    if subject.reason:
        say(console, quoted(subject.reason, "  "))


def _arithmetic(found: Arithmetic, kind: str | None) -> Iterator[str]:
    if found.varies_with:
        yield f"Its bits vary with {', and with '.join(_VARIES[cause] for cause in found.varies_with)}."
    if found.nearest:
        where = " of rank 0's full batches" if found.varies_with else ""
        missed = f"{found.nearest.differing:,} of {found.elements:,} sums{where}"
        yield f"No known program fits. The nearest misses {missed}:"
        yield f"  {found.nearest.program}"
        if kind == "combine" and not found.nearest.differing and "ascending expert" in found.nearest.program:
            yield "If it adds a token's rows in the order in which they lie, put this in its class:"
            yield from (f"    {line}" for line in found.nearest.declaration)
        return
    if len(found.programs) == 1:
        yield f"It runs: {found.programs[0]}"
    else:
        yield f"{len(found.programs)} programs fit, and these probes cannot tell them apart at this geometry:"
        yield from (f"  {program}" for program in found.programs[:_MOST_PROGRAMS])
        if len(found.programs) > _MOST_PROGRAMS:
            yield f"  and {len(found.programs) - _MOST_PROGRAMS} more, which --json lists"
    if found.as_declared:
        yield "That is what it declares."
        return
    yield "To declare " + ("that" if len(found.programs) == 1 else "the first") + ", put this in its class:"
    yield from (f"    {line}" for line in found.declarations[0])
    if len(found.programs) > 1:
        yield "Identify it again at the --model and --world that you will use, where fewer may fit."
    if len(found.declarations[0]) > 1:
        yield "Any other `limits` go in the same dict."


def _show_pair(pair: PairResult, console: Console) -> None:
    names = one_line(" and ".join(pair.subjects))
    if pair.agree is None:
        say(console, f"\n{names}: not compared", COLOURS["not_measured"])
    elif pair.agree:
        say(console, f"\n{names} agree bit for bit on every probe", COLOURS["passed"])
        say(console, f"  Compared: {', '.join(_STAGES[stage] for stage in pair.compared)}.")
    else:
        say(console, f"\n{names} DIFFER", COLOURS["failed"])
    for difference in pair.differences:
        say(console, one_line(f"  In {_STAGES[difference.stage]}: {difference.detail}."))
    for line in _witness(pair.smallest, pair.subjects) if pair.smallest else ():
        say(console, one_line(f"  {line}"))


def _witness(witness: SmallestInput, names: list[str]) -> Iterator[str]:
    size = f"one token, {count(len(witness.slots), 'active slot')}, column {witness.column}"
    if witness.confirmed:
        yield f"Smallest input, run on both: {size}"
    else:
        yield f"Smallest difference, seen within a batch and NOT confirmed alone: {size}"
    for slot in witness.slots:
        yield f"  slot {slot.slot}, expert {slot.expert}: weight {_number(slot.weight)} x output {_number(slot.term)}"
    for name, output in zip(names, witness.outputs, strict=True):
        yield f"  {name} gives {_number(output.number)}" + (f" on rank {output.rank}" if output.rank else "")


def _number(number: Number) -> str:
    return f"{number.bits} ({number.value})"
