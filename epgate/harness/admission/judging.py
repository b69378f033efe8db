"""Hands the pure decision what it needs: the catalogue of gates, the state of the code, and the time."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from epgate.gates.core.catalogue import ROUTINGS, modes
from epgate.gates.core.footprint import HOLDS_WEIGHTS
from epgate.harness.admission.policy_file import PolicyFile
from epgate.harness.admission.receipt_files import ReceiptFiles
from epgate.harness.admission.remedy import repeatable
from epgate.harness.provenance.freshness import Checkout
from epgate.receipts.decision import Assessment, Decision
from epgate.receipts.judge import judge
from epgate.receipts.policy import Rule, Waiver
from epgate.receipts.requirement import Evidence, ListedMode, Requirement
from epgate.receipts.schema import Subject
from epgate.receipts.waivers import WaiverState, holds
from epgate.subjects.declaration import DISTRIBUTED


def decide(policy: PolicyFile, receipt_files: ReceiptFiles, root: Path | None = None) -> Decision:
    """Judge every requirement of the policy. The files must have been read with the policy's keys."""
    assessments = []
    for rule in policy.policy.require:
        evidence = evidence_for(policy, rule, receipt_files, root)
        assessments += [find(requirement, evidence) for requirement in policy.requirements(rule)]
    used = {failure.waiver for assessment in assessments for failure in assessment.waived}
    waivers = tuple((waiver, _state(waiver, used)) for waiver in dict.fromkeys(policy.policy.waive))
    return Decision(tuple(assessments), tuple(receipt_files.rejected), waivers)


def _state(waiver: Waiver, used: Collection[Waiver | None]) -> WaiverState:
    if waiver in used:
        return "used"
    return "unused" if holds(waiver, datetime.now(UTC)) else "expired"


def evidence_for(policy: PolicyFile, rule: Rule, receipt_files: ReceiptFiles, root: Path | None) -> list[Evidence]:
    checkout = Checkout(policy.subject(rule, root), policy.policy.accept_suites, root=root, options=rule.options)
    return gather(checkout, receipt_files)


def gather(checkout: Checkout, receipt_files: ReceiptFiles) -> list[Evidence]:
    if not receipt_files.checked:
        raise ValueError("Receipts whose signatures were not checked are no evidence.")
    return [
        checkout.evidence(file, item.receipt)
        for file, item in receipt_files.opened.items()
        if checkout.is_about(item.receipt)
    ]


def find(requirement: Requirement, evidence: Sequence[Evidence], preferred: Collection[str] = ()) -> Assessment:
    can_repeat = functools.partial(repeatable, requirement)
    found = judge(requirement, evidence, catalogue(requirement), datetime.now(UTC), can_repeat, preferred)
    kinds = {item.receipt.subject.kind for item in evidence if item.stale is None} - {None}
    if (requirement.rule.share or 1) > 1 and kinds and kinds.isdisjoint(HOLDS_WEIGHTS):
        objection = f"only the kinds that hold expert weights have a `share`: {', '.join(HOLDS_WEIGHTS)}"
        return replace(found, gaps=(), objections=(*found.objections, objection))
    return found


def catalogue(requirement: Requirement) -> Callable[[Subject], list[ListedMode]]:
    files = [digest for digest in requirement.routings if digest not in ROUTINGS]

    def listed(subject: Subject) -> list[ListedMode]:
        blind = subject.kind not in DISTRIBUTED
        return [
            ListedMode(
                m.gate.name,
                m.routing,
                m.gate.direction,
                m.on_ranks,
                m.default_worlds,
                m.barred_by,
                blind,
                m.not_at,
                m.moot,
            )
            for m in modes(
                subject.kind or "", subject.limits, subject.features, requirement.device, files, requirement.rule.gates
            )
        ]

    return listed
