"""What `identify` found. `--json` prints these as they are."""

from dataclasses import dataclass, field
from typing import Literal

from epgate.harness.errors import Exit
from epgate.subjects.protocols import Geometry

Stage = Literal["dispatch", "experts", "combine"]


@dataclass(frozen=True)
class Number:
    bits: str
    value: str  # as text, which JSON can hold even if it is NaN


@dataclass(frozen=True)
class Nearest:
    program: str
    differing: int  # of the `elements`
    declaration: list[str]


@dataclass(frozen=True)
class Arithmetic:
    elements: int  # outputs that were compared
    programs: list[str]  # all that give every one of them
    reductions: list[str]  # of those of them that keep FP32 weights
    declarations: list[list[str]]  # for each of the programs, the class attributes that declare it
    as_declared: bool | None  # None for "any_order", which names no program
    varies_with: list[str]  # "rank", "batch"
    nearest: Nearest | None  # where no program fits


@dataclass
class SubjectResult:
    subject: str
    kind: str | None = None
    declared: str | None = None
    status: Literal["probed", "failed", "not_measured", "internal"] = "probed"
    reason: str | None = None
    notes: list[str] = field(default_factory=list)
    arithmetic: Arithmetic | None = None


@dataclass(frozen=True)
class Slot:
    slot: int
    expert: int
    weight: Number
    term: Number


@dataclass(frozen=True)
class Output:
    rank: int  # that sent the token
    number: Number


@dataclass(frozen=True)
class SmallestInput:
    """One token, with only these slots active, and zeros in all other columns."""

    column: int
    slots: list[Slot]
    outputs: list[Output]  # of the pair's subjects, in order
    confirmed: bool  # False: they differed here within a batch, but not when given this input alone


@dataclass(frozen=True)
class StageDifference:
    stage: Stage
    detail: str


@dataclass
class PairResult:
    subjects: list[str]
    agree: bool | None = None  # None: one of them could not be probed
    compared: list[Stage] = field(default_factory=list)
    differences: list[StageDifference] = field(default_factory=list)
    smallest: SmallestInput | None = None


@dataclass(frozen=True)
class Identification:
    geometry: Geometry
    world: int
    device: str
    notes: list[str]
    subjects: list[SubjectResult]
    pairs: list[PairResult]

    @property
    def exit_code(self) -> Exit:
        statuses = {subject.status.upper() for subject in self.subjects}
        return next(
            (code for code in (Exit.FAILED, Exit.INTERNAL, Exit.NOT_MEASURED) if code.name in statuses), Exit.PASSED
        )
