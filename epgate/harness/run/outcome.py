"""Turns the ranks' answers to one case into a verdict, worst first, and a reason that a person can act on."""

import hashlib
import signal
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from epgate.harness.ranks.channel import Message
from epgate.harness.ranks.pool import Answer
from epgate.harness.ranks.stacks import parse_dump, waits_for_peers
from epgate.receipts.schema import Verdict

# Earlier stages explain later ones, so a report leads with the earliest finding of any rank.
STAGES = ("setup", "dispatch", "experts", "combine", "backward", "close")
_MOST_STACKS = 3
_SIGNALS = {number.value: number.name for number in signal.Signals}


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    reason: str | None = None
    stage: str | None = None
    broke_down: bool = False  # a rank hung, died, or left its peers waiting
    hung: bool = False
    internal: bool = False  # the fault is epgate's
    elements: int = 0
    comparisons: frozenset[str] = frozenset()
    digest: str = ""
    notes: frozenset[str] = frozenset()
    facts: dict[str, str] = field(default_factory=dict)


def name_ranks(ranks: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    text = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"rank {text}" if text.isdigit() else f"ranks {text}"


def breakdown(answer: Answer) -> str | None:
    """Who died, raised or hung. Death comes first, because it makes the peers raise."""
    if answer.ended:
        rank, code = next(iter(answer.ended.items()))
        how = (
            f"was killed by {_SIGNALS.get(-code, f'signal {-code}')}" if code < 0 else f"exited early with code {code}"
        )
        detail = answer.silent.get(rank, {"stack": "", "log": ""})
        output = [f"its last output: {detail['log']}"] if detail["log"] else []
        return _with_stack(f"rank {rank} {how}", [*parse_dump(detail["stack"]), *output])
    raised = {rank: reply for rank, reply in answer.replies.items() if "stack" in reply}
    if raised:
        first = next(iter(raised.values()))
        alike = [rank for rank, reply in raised.items() if reply["stack"] == first["stack"]]
        stranded = f", and left {name_ranks(answer.silent)} waiting" if answer.silent else ""
        return _with_stack(
            f"{name_ranks(alike)} raised in {first['stage']}{stranded}: {first['error']}", first["stack"]
        )
    if not answer.overdue:
        return None
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for rank, detail in answer.silent.items():
        groups[tuple(parse_dump(detail["stack"]))].append(rank)
    # A rank inside a collective is most likely waiting for the one that is not.
    order = sorted(groups, key=lambda stack: (waits_for_peers(stack), len(groups[stack])))
    lines = [_with_stack(f"{name_ranks(groups[stack])} at", stack) for stack in order[:_MOST_STACKS]]
    if answer.replies:
        lines.append(f"{name_ranks(answer.replies)} had finished")
    return "\n".join([f"{name_ranks(groups[order[0]])} hung {answer.overdue}", *lines])


def _with_stack(heading: str, stack: Iterable[str]) -> str:
    return "\n".join([heading, *(f"    {frame}" for frame in stack)])


def _position(found: Message) -> tuple[int, int]:
    return found["step"], STAGES.index(found["stage"]) if found["stage"] in STAGES else len(STAGES)


def _disagreement(replies: dict[int, Message]) -> str | None:
    first: dict[str, tuple[int, str]] = {}
    for rank, reply in replies.items():
        for key, value in reply["facts"].items():
            other, expected = first.setdefault(key, (rank, value))
            if value != expected:
                return f"{key} is {value} on rank {rank}, but {expected} on rank {other}"
    return None


def judge(answer: Answer) -> Outcome:
    replies = dict(sorted(answer.replies.items()))
    left = {reply["left"]: reply.get("error") for reply in replies.values() if "left" in reply}
    findings = [(rank, found) for rank, reply in replies.items() for found in reply["findings"]]
    problems, stage = [], None
    if findings:
        rank, found = min(findings, key=lambda pair: _position(pair[1]))
        stage, when = found["stage"], f", round {found['step']}" if found["step"] else ""
        problems.append(f"{stage}, rank {rank}{when}: {found['message']}")
    if broken := breakdown(answer):
        stage = stage or next((reply["stage"] for reply in replies.values() if "stage" in reply), None)
        problems.append(broken)
    if not problems and (disagreement := _disagreement(replies)):
        problems.append(disagreement)
    elements = sum(reply["elements"] for reply in replies.values())

    verdict: Verdict = "not_measured"
    if problems:
        verdict, reason = "failed", "\n".join(problems)
    elif "gate_fault" in left:
        reason = f"the gate itself crashed, which is a fault in epgate:\n{left['gate_fault']}"
    elif left or not answer.whole:
        reason = left.get("not_measured") or "not every rank finished"
    elif not elements:
        reason = "nothing was compared"
    else:
        verdict, reason = "passed", ""
    return Outcome(
        verdict,
        reason or None,
        stage,
        broke_down=not answer.whole,
        hung=answer.overdue is not None,
        internal="gate_fault" in left and not problems,
        elements=elements,
        comparisons=frozenset(name for reply in replies.values() for name in reply["comparisons"]),
        digest=hashlib.sha256("".join(reply["digest"] for reply in replies.values()).encode()).hexdigest(),
        notes=frozenset(note for reply in replies.values() for note in reply["notes"]),
        facts={key: value for reply in replies.values() for key, value in reply["facts"].items()},
    )
