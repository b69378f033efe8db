"""What a policy makes of each receipt and mode, so that no view says otherwise than `verify`."""

from dataclasses import dataclass, field
from pathlib import Path

from epgate.harness.admission.judging import decide, gather
from epgate.harness.admission.policy_file import PolicyFile
from epgate.harness.admission.receipt_files import ReceiptFiles
from epgate.harness.provenance.freshness import Checkout
from epgate.receipts.decision import Assessment, Decision
from epgate.receipts.options import same_options
from epgate.receipts.schema import Receipt, Result


@dataclass(frozen=True)
class Standing:
    decision: Decision
    # These two are keyed by a receipt's identity, and hold only those of subjects that the policy names.
    stale: dict[int, str | None] = field(default_factory=dict)
    assessments: dict[int, list[Assessment]] = field(default_factory=dict)

    def names(self, receipt: Receipt) -> bool:
        return id(receipt) in self.stale

    def is_current(self, receipt: Receipt) -> bool:
        return self.names(receipt) and self.stale[id(receipt)] is None

    def lacks(self, receipt: Receipt, world: int, gate: str, routing: str) -> bool:
        """Whether admission waits for this mode of that receipt's subject."""
        return any(
            gap.world in (None, world) and (gap.mode is None or (gap.mode.gate, gap.mode.routing) == (gate, routing))
            for assessment in self.assessments.get(id(receipt), ())
            for gap in assessment.gaps
        )

    def denies(self, receipt: Receipt, result: Result) -> bool:
        found = self.assessments.get(id(receipt), ())
        return any(failure.result is result for assessment in found for failure in assessment.failures)

    def waives(self, receipt: Receipt, result: Result) -> bool:
        found = self.assessments.get(id(receipt), ())
        excused = any(failure.result is result for assessment in found for failure in assessment.waived)
        return excused and not self.denies(receipt, result)


def standing_of(policy: PolicyFile, files: ReceiptFiles, root: Path | None) -> Standing:
    """Raises `UsageError` where a subject of the policy is not here."""
    found = Standing(decide(policy, files, root))
    for rule in policy.policy.require:
        checkout = Checkout(policy.subject(rule, root), policy.policy.accept_suites, root=root, options=rule.options)
        own = [assessment for assessment in found.decision.assessments if assessment.requirement.rule is rule]
        for item in gather(checkout, files):
            if same_options(item.receipt.subject.options, rule.options):
                found.assessments.setdefault(id(item.receipt), []).extend(own)
                # Two subjects may have one name in two folders, and each finds the other's receipts stale.
                if not found.is_current(item.receipt):
                    found.stale[id(item.receipt)] = item.stale
    return found
