"""What the admission decision comes to: for a mode, for a requirement, and for a whole policy."""

from dataclasses import dataclass

from epgate.receipts.policy import Waiver
from epgate.receipts.requirement import Evidence, ListedMode, Requirement
from epgate.receipts.schema import Receipt, Result, Setting, Verdict, worst
from epgate.receipts.waivers import WaiverState


@dataclass(frozen=True)
class FailedResult:
    """A failed result, and the file that holds it."""

    source: str
    receipt: Receipt
    result: Result
    waiver: Waiver | None = None  # that names it; where the failure denies, the waiver has expired


@dataclass(frozen=True)
class Gap:
    """A required mode with no pass. Until a receipt says what kind the subject is, gate and routing are None."""

    world: int | None
    mode: ListedMode | None
    why: str
    setting: Setting | None = None  # where it must be measured in another than the one that was judged


@dataclass(frozen=True)
class Assessment:
    """What the evidence says of one requirement."""

    requirement: Requirement
    passed: tuple[tuple[int, ListedMode], ...] = ()
    gaps: tuple[Gap, ...] = ()
    objections: tuple[str, ...] = ()  # what no further measurement can mend
    failures: tuple[FailedResult, ...] = ()
    notes: tuple[str, ...] = ()
    basis: tuple[Evidence, ...] = ()  # the receipts of the one setting that was judged
    share_measured: bool = False  # the whole model is required, and a receipt has a share of it
    waived: tuple[FailedResult, ...] = ()  # failures that would deny but for their waiver
    excused: tuple[tuple[int, ListedMode], ...] = ()  # the required modes that were measured, failed and are waived

    @property
    def met(self) -> tuple[tuple[int, ListedMode], ...]:
        return self.passed + self.excused

    @property
    def verdict(self) -> Verdict:
        if self.failures:
            return "failed"
        return "passed" if self.met and not self.gaps and not self.objections else "not_measured"


@dataclass(frozen=True)
class Decision:
    """What the evidence says of a whole policy."""

    assessments: tuple[Assessment, ...]
    rejected: tuple[tuple[str, str], ...] = ()  # file, why
    waivers: tuple[tuple[Waiver, WaiverState], ...] = ()

    @property
    def verdict(self) -> Verdict:
        """A rejected file denies even beside enough good ones: it may be a failure that someone damaged."""
        return "failed" if self.rejected else worst(assessment.verdict for assessment in self.assessments)

    @property
    def admitted(self) -> bool:
        return self.verdict == "passed"
