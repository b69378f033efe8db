"""Hands the pure decision what it needs: the catalogue of gates, the state of the code, and the time."""

import functools
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from epgate.gates.core.catalogue import ROUTINGS, modes
from epgate.harness.admission.policy_file import PolicyFile
from epgate.harness.admission.remedy import repeatable
from epgate.harness.admission.shelf import Shelf
from epgate.harness.provenance.freshness import Checkout
from epgate.harness.provenance.places import PACKAGE
from epgate.receipts.decision import Decision, Finding, judge
from epgate.receipts.requirement import Evidence, Mode, Requirement
from epgate.receipts.schema import Subject
from epgate.subjects.declaration import DISTRIBUTED


def decide(policy: PolicyFile, shelf: Shelf, root: Path | None = None) -> Decision:
    """Judge every requirement of the policy. The shelf must have been read with the policy's keys."""
    # A change to epgate's own subjects is judged by its copy of them, not by the verifier's.
    package = root.resolve() / "epgate" if root and (root / "epgate" / "subjects").is_dir() else PACKAGE
    findings = []
    for rule in policy.policy.require:
        checkout = Checkout(policy.subject(rule, root), policy.policy.accept_suites, package=package)
        evidence = gather(checkout, shelf)
        findings += [find(requirement, evidence) for requirement in policy.requirements(rule)]
    return Decision(tuple(findings), tuple(shelf.rejected))


def gather(checkout: Checkout, shelf: Shelf) -> list[Evidence]:
    if not shelf.checked:
        raise ValueError("Receipts whose signatures were not checked are no evidence.")
    return [
        checkout.evidence(file, item.receipt) for file, item in shelf.opened.items() if checkout.is_about(item.receipt)
    ]


def find(requirement: Requirement, evidence: Sequence[Evidence]) -> Finding:
    can_repeat = functools.partial(repeatable, requirement)
    return judge(requirement, evidence, catalogue(requirement), datetime.now(UTC), can_repeat)


def catalogue(requirement: Requirement) -> Callable[[Subject], list[Mode]]:
    files = [digest for digest in requirement.routings if digest not in ROUTINGS]

    def listed(subject: Subject) -> list[Mode]:
        blind = subject.kind not in DISTRIBUTED
        return [
            Mode(m.gate.name, m.routing, m.gate.direction, m.on_ranks, m.default_worlds, m.barred_by, blind)
            for m in modes(subject.kind or "", subject.limits, subject.features, requirement.device, files)
        ]

    return listed
