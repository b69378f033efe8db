"""What a receipt says.

A released field is never removed. A new one is optional, and its default says what receipts without it meant, so
that they need no migration. A new part of the geometry or setting also needs a pin in `Requirement.mismatch`.
"""

from collections.abc import Iterable
from typing import Annotated, Final, Literal

from pydantic import (
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
)

FORMAT: Final = 2

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Verdict = Literal["passed", "failed", "not_measured"]
Topology = Literal["cpu-processes", "shared-gpu", "gpu-per-rank", "multi-node"]


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Merge worst first. Nothing at all is not a pass."""
    seen = set(verdicts)
    if "failed" in seen:
        return "failed"
    return "passed" if seen == {"passed"} else "not_measured"


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Place(Record):
    origin: Literal["subject", "epgate", "path"] = Field(
        description="What `path` is relative to: the folder of the subject's own file, the epgate package, "
        "or an entry of Python's import path."
    )
    path: str = Field(pattern=r"^[^/\x00][^\x00]*$")


class SourceFile(Place):
    """A file of the subject's code."""

    sha256: Sha256
    module: str | None = Field(default=None, description="The name that it was imported by, if any.")


class Library(Record):
    """An installed distribution that the subject imported."""

    name: str
    version: str
    sha256: Sha256 = Field(description="Of all its installed files, binaries included.")


class Code(Record):
    files: tuple[SourceFile, ...] = Field(description="The subject's own file comes first.")
    libraries: tuple[Library, ...] = ()
    entry: str = Field(default="", description="The subject's class in its own file.")
    lookups: tuple[Place, ...] = Field(
        default=(), description="Where an import looked, without a suffix. A new module there would change what runs."
    )
    absent: tuple[str, ...] = Field(default=(), description="Modules that it tried to import, and that were not there.")


class Subject(Record):
    name: str = Field(description="A built-in name, `FILE.py:Class` with no absolute path, or `module:Class`.")
    kind: str | None = Field(description="Null where the subject could not be loaded.")
    reduction: str = "any_order"
    limits: dict[str, JsonValue] = Field(default={}, description="Only those that the subject declared.")
    features: tuple[str, ...] = ()
    options: dict[str, JsonValue] = {}
    code: Code


class Geometry(Record):
    hidden: PositiveInt
    experts: PositiveInt
    top_k: PositiveInt
    intermediate: PositiveInt
    max_tokens: PositiveInt


class Setting(Record):
    """The part of a mode that all of one receipt's results share."""

    device: Literal["cpu", "cuda"]
    gpu: str | None = None
    backend: str | None = Field(description="Null where no rank started.")
    topology: Topology | None = Field(description="As the ranks observed it; null where none started.")
    nodes: NonNegativeInt = 1
    world: PositiveInt
    model: str | None = Field(default=None, description="A label only; evidence is matched on the geometry.")
    geometry: Geometry = Field(description="The sizes that ran.")
    whole_geometry: Geometry | None = Field(default=None, description="The model's, where only a share of it ran.")
    wire: str = "bf16"


class Environment(Record):
    epgate: str
    python: str
    torch: str
    platform: str
    cuda: str | None = None
    driver: str | None = None


class Git(Record):
    commit: str
    dirty: bool


class Result(Record):
    """One gate under one routing."""

    gate: str
    routing: str = Field(description="A built-in name, or a routing file's base name.")
    routing_sha256: Sha256 | None = Field(default=None, description="Of the routing file's bytes.")
    direction: Literal["forward", "backward"]
    verdict: Verdict
    cases: NonNegativeInt
    elements: NonNegativeInt = Field(description="Compared, over all ranks. A shape or a refusal counts as one.")
    comparisons: tuple[str, ...] = ()
    output_sha256: Sha256 | None = None
    invariants: dict[str, Sha256] = Field(
        default={}, description="By case: a digest that must be the same at every world."
    )
    reason: str | None = Field(default=None, description="Why it failed or was not measured.")
    rerun: str | None = Field(default=None, description="The command that reruns it.")
    notes: tuple[str, ...] = Field(
        default=(), description="Which path ran, patches applied, sizes that a gate scaled down."
    )
    seconds: NonNegativeFloat | None = Field(default=None, description="Wall time of its cases.")
    peak_bytes: NonNegativeInt | None = Field(default=None, description="The most device memory on one rank.")

    @property
    def outcome(self) -> Verdict:
        """The verdict as it counts: a pass that compared nothing is not one."""
        return "not_measured" if self.verdict == "passed" and not (self.cases and self.elements) else self.verdict


class Receipt(Record):
    """One subject in one setting."""

    format: Literal[1, 2] = Field(default=FORMAT, description="The format that it was written in.")
    run: str = Field(description="Shared by the receipts of one run.")
    created: AwareDatetime
    complete: bool = Field(description="False where the run was interrupted.")
    seed: int
    suite: Sha256 = Field(description="The version of the gates and oracles: a digest of their sources.")
    git: Git | None
    environment: Environment
    subject: Subject
    setting: Setting
    results: tuple[Result, ...]

    def outcome(self, result: Result) -> Verdict:
        """How one of its results counts. An interrupted run keeps its failures and loses its passes."""
        return result.outcome if self.complete or result.verdict == "failed" else "not_measured"

    def explain(self, result: Result) -> str | None:
        """Why that result is not a pass, or None."""
        if result.verdict != "passed":
            return result.reason or "no reason was recorded"
        if result.outcome != "passed":
            return "it compared nothing"
        return None if self.complete else "the run was interrupted"
