"""Turns the ranks' replies to one case into a verdict, worst first, and a reason that a person can act on."""

import hashlib
import signal
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from epgate.harness.provenance.privacy import encodable
from epgate.harness.ranks.messages import CaseReport, RankDump
from epgate.harness.ranks.pool import Replies
from epgate.harness.ranks.stacks import parse_dump, waits_for_peers
from epgate.receipts.schema import Verdict

# Earlier stages explain later ones, so a report leads with the earliest mismatch of any rank.
STAGES = ("setup", "dispatch", "experts", "combine", "backward", "close")
STILL_COMPILING = (
    "a compiler was still at work when its allowance ran out. Build the subject beforehand, or raise --compile-timeout"
)
_IF_ONLY_SLOW = "If it is only slow, or building, delete this run's receipt and measure again with a longer --timeout."
# It still fails, since a leak or a wild count ends in the same error.
_IF_CROWDED = "If another program had taken the memory, delete this run's receipt and measure again when it is free."
_MOST_STACKS = 3
_SIGNALS = {number.value: number.name for number in signal.Signals}


@dataclass(frozen=True)
class CaseResult:
    verdict: Verdict
    reason: str | None = None
    stage: str | None = None
    broke_down: bool = False  # a rank hung, died, or left its peers waiting
    hung: bool = False
    out_of_memory: bool = False  # the subject ran out of it, and gave no wrong value
    internal: bool = False  # the fault is epgate's
    elements: int = 0
    comparisons: frozenset[str] = frozenset()
    digest: str = ""
    notes: frozenset[str] = frozenset()
    facts: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    peak_bytes: int | None = None  # the most device memory on one rank


def name_ranks(ranks: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    text = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"rank {text}" if text.isdigit() else f"ranks {text}"


def breakdown(replies: Replies[Any]) -> str | None:
    """Which rank died, raised or hung. Death comes first, because it makes the peers raise."""
    if replies.exited:
        rank, code = next(iter(replies.exited.items()))
        how = (
            f"was killed by {_SIGNALS.get(-code, f'signal {-code}')}" if code < 0 else f"exited early with code {code}"
        )
        dump = replies.silent.get(rank, RankDump())
        output = [f"its last output: {dump.log}"] if dump.log else []
        return _with_stack(f"rank {rank} {how}", [*parse_dump(dump.stack), *output])
    if raised := {rank: error for rank, error in replies.interruptions.items() if error.stage}:
        first = next(iter(raised.values()))
        alike = [rank for rank, error in raised.items() if error.stack == first.stack]
        stranded = f", and left {name_ranks(replies.silent)} waiting" if replies.silent else ""
        text = _with_stack(f"{name_ranks(alike)} raised in {first.stage}{stranded}: {first.error}", first.stack)
        return f"{text}\n{_IF_CROWDED}" if first.out_of_memory else text
    if not replies.overdue or replies.compiling:
        return None
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for rank, dump in replies.silent.items():
        groups[tuple(parse_dump(dump.stack))].append(rank)
    # A rank inside a collective is most likely waiting for the one that is not.
    order = sorted(groups, key=lambda stack: (waits_for_peers(stack), len(groups[stack])))
    lines = [_with_stack(f"{name_ranks(groups[stack])} at", stack) for stack in order[:_MOST_STACKS]]
    if replies.by_rank:
        lines.append(f"{name_ranks(replies.by_rank)} had finished")
    return "\n".join([f"{name_ranks(groups[order[0]])} hung {replies.overdue}", *lines, _IF_ONLY_SLOW])


def _with_stack(heading: str, stack: Iterable[str]) -> str:
    return encodable("\n".join([heading, *(f"    {frame}" for frame in stack)]))


def _disagreement(reports: dict[int, CaseReport]) -> str | None:
    first: dict[str, tuple[int, str]] = {}
    for rank, report in reports.items():
        for key, value in report.facts.items():
            other, expected = first.setdefault(key, (rank, value))
            if value != expected:
                return f"{key} is {value} on rank {rank}, but {expected} on rank {other}"
    return None


def judge(replies: Replies[CaseReport]) -> CaseResult:
    reports = dict(sorted(replies.by_rank.items()))
    interruptions = [report.interruption for report in reports.values() if report.interruption]
    errors = {interruption.cause: interruption.error for interruption in interruptions}
    mismatches = [(rank, *found) for rank, report in reports.items() for found in report.mismatches]
    problems, stage = [], None
    if mismatches:
        rank, step, stage, message = min(mismatches, key=lambda found: (found[1], (*STAGES, found[2]).index(found[2])))
        problems.append(f"{stage}, rank {rank}{f', round {step}' if step else ''}: {message}")
    if broken := breakdown(replies):
        stage = stage or next((interruption.stage for interruption in interruptions if interruption.stage), None)
        problems.append(broken)
    if not problems and (disagreement := _disagreement(reports)):
        problems.append(disagreement)
    elements = sum(report.elements for report in reports.values())

    verdict: Verdict = "not_measured"
    if problems:
        verdict, reason = "failed", "\n".join(problems)
    elif "gate_crashed" in errors:
        reason = f"the gate itself crashed, which is a fault in epgate:\n{errors['gate_crashed']}"
    elif replies.compiling:
        reason = STILL_COMPILING
    elif not replies.clean:
        reason = errors.get("not_measured") or "not every rank finished"
    elif not elements:
        reason = "nothing was compared"
    else:
        verdict, reason = "passed", ""
    return CaseResult(
        verdict,
        encodable(reason) or None,
        stage,
        broke_down=not replies.complete,
        hung=replies.overdue is not None,
        out_of_memory=not mismatches and any(interruption.out_of_memory for interruption in interruptions),
        internal="gate_crashed" in errors and not problems,
        elements=elements,
        comparisons=frozenset(name for report in reports.values() for name in report.comparisons),
        digest=hashlib.sha256("".join(report.digest for report in reports.values()).encode()).hexdigest(),
        notes=frozenset(encodable(note) for report in reports.values() for note in report.notes),
        facts={key: value for report in reports.values() for key, value in report.facts.items()},
        seconds=replies.seconds,
        peak_bytes=max((report.peak_bytes for report in reports.values() if report.peak_bytes), default=None),
    )
