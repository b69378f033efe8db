"""Whether two subjects give the same bits, judged by their real outputs alone."""

from dataclasses import dataclass

from epgate.gates.core.check import show
from epgate.gates.identify.tokens import Tokens
from epgate.harness.identify import smallest
from epgate.harness.identify.black_box import BlackBox
from epgate.harness.identify.outputs import disagreement, unlike_values
from epgate.harness.identify.results import PairResult, SmallestInput, StageDifference


@dataclass(frozen=True)
class SumDifference:
    """Two subjects whose sums differ, and the elements to try again alone."""

    pair: PairResult
    first: BlackBox
    second: BlackBox
    candidates: list[tuple[int, int]]


def compare(pair: PairResult, first: BlackBox, second: BlackBox, tokens: Tokens) -> SumDifference | None:
    """Records in `pair` where the two differ, and returns the sums from which to find a smallest input."""
    wires = first.declared.wire, second.declared.wire
    if {first.declared.kind, second.declared.kind} <= {"transport", "redundant"} or wires[0] != wires[1]:
        pair.compared.append("dispatch")
        if wires[0] != wires[1]:
            pair.differences.append(
                StageDifference("dispatch", f"the experts get their rows as {' and as '.join(wires)}")
            )
    if first.dense and second.dense:
        pair.compared.append("experts")
        if detail := _experts_difference(first, second):
            pair.differences.append(StageDifference("experts", detail))
    pair.compared.append("combine")
    differs = disagreement(first.sums, second.sums)
    if differs.any():
        pair.differences.append(
            StageDifference("combine", f"{int(differs.sum()):,} of {differs.numel():,} sums differ")
        )
    pair.agree = not pair.differences
    return SumDifference(pair, first, second, smallest.candidates(tokens, differs)) if differs.any() else None


def _experts_difference(first: BlackBox, second: BlackBox) -> str | None:
    for name, ours in first.dense.items():
        theirs = second.dense[name]
        differs = disagreement(ours, theirs)
        if not differs.any():
            continue
        token, column = differs.nonzero()[0].tolist()
        values = " and ".join(show(value) for _, value in unlike_values(ours, theirs, token, column) or ())
        share = f"{int(differs.sum()):,} of {differs.numel():,}"
        unsteady = [side.entry.subject for side in (first, second) if side.dense[name].varies_with]
        own = f"; the bits of {' and of '.join(unsteady)} also vary with the batch or the rank" if unsteady else ""
        return f"with one slot a token and {name}, {share} outputs differ, the first as {values}{own}"
    return None


def smallest_input(difference: SumDifference, tokens: Tokens, tried: list[tuple[int, int]]) -> SmallestInput | None:
    """The first candidate on which the two still differed when given it alone. `tried` is in the order given."""
    first, second = difference.first, difference.second
    for token, column in difference.candidates if first.answered and second.answered else ():
        if outputs := unlike_values(first.alone, second.alone, tried.index((token, column)), column):
            return smallest.witness(tokens, token, column, outputs, confirmed=True)
    token, column = difference.candidates[0]
    outputs = unlike_values(first.sums, second.sums, token, column)
    return smallest.witness(tokens, token, column, outputs, confirmed=False) if outputs else None
