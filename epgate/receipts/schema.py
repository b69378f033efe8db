"""What a receipt says.

A released field is never removed. A new one is optional, and its default says what receipts without it meant, so
that they need no migration. A new part of the geometry or setting also needs a pin in `Requirement.mismatch`.
"""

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

from epgate.receipts.verdict import Verdict as Verdict
from epgate.receipts.verdict import worst as worst

FORMAT: Final = 2

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
FileCheck = Literal["always", "if-present", "guard"]
Topology = Literal["cpu-processes", "shared-gpu", "gpu-per-rank", "multi-node"]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Place(Record):
    origin: Literal["subject", "epgate", "path", "site", "home", "machine"] = Field(
        description="What `path` is relative to: the folder of the subject's own file, the epgate package, "
        "an entry of Python's import path, a folder of installed packages, the user's home, or the root of the file "
        "system. From the root, each folder's name is replaced by a digest."
    )
    path: str = Field(pattern=r"^[^/\x00][^\x00]*$")


class SourceFile(Place):
    """A file that the subject imported, read, compiled or mapped."""

    sha256: Sha256
    module: str | None = Field(default=None, description="The name that it was imported by, if any.")
    on_import_path: bool = Field(default=False, description="Whether another import path could give another file.")
    reached_by: str | None = Field(
        default=None,
        description="Another way to it: `./PATH` from the working directory, `$VARIABLE/PATH`, or from the root.",
    )
    by_option: str | None = Field(
        default=None, description="`@N/PATH`: from where the options' Nth string leads, counted from 0 by their names."
    )
    check: FileCheck = Field(
        default="always",
        description="`if-present`: it lies in a cache, which may be empty. `guard`: a shared object that is built or "
        "installed for each machine, which only the guard compares.",
    )
    image_sha256: Sha256 | None = Field(default=None, description="Of a shared object's loaded code and data.")


class Listing(Place):
    """A folder that the subject listed."""

    names: tuple[str, ...] = Field(description="Every name there with the suffix of a file that it then read.")


class Variable(Record):
    """An environment variable. A name that ends in `*` says that no other with that prefix was set."""

    name: str
    value: str | None = Field(default=None, description="A switch or small number, `a path`, a digest, or null: unset.")
    set_to: tuple[str | None, ...] = Field(default=(), description="Other values that the subject or the run gave it.")


class Values(Record):
    """The data that a module held throughout the run, and that it would hold in any process."""

    holder: str = Field(description="The path of a bound file, or the name of a module of a bound library.")
    in_library: bool = False
    digests: tuple[tuple[str, str], ...] = Field(description="Each name, or `Class.name`, with a short digest.")


class Unbound(Record):
    """Things that the subject used and that the receipt does not bind."""

    reason: str
    names: tuple[str, ...]


class Library(Record):
    """An installed distribution that the subject imported, linked or read."""

    name: str
    version: str
    sha256: Sha256 = Field(description="Of all its installed files, binaries included.")
    tag: str | None = Field(default=None, description="The Python and platform that its wheel was built for.")
    folder: str | None = Field(
        default=None, description="From the subject's own folder, where the subject put this one on the import path."
    )
    modules: tuple[str, ...] = Field(default=(), description="One that was imported, for each of its packages.")
    objects: tuple[str, ...] = Field(default=(), description="The names of its shared objects that were loaded.")

    @property
    def build(self) -> tuple[str, str, str]:
        """What tells it from other builds, however much of it was used."""
        return self.name, self.version, self.sha256


class Code(Record):
    files: tuple[SourceFile, ...] = Field(description="The subject's own file comes first.")
    libraries: tuple[Library, ...] = ()
    entry: str = Field(default="", description="The subject's class in its own file.")
    lookups: tuple[Place, ...] = Field(
        default=(), description="Where an import looked, without a suffix. A new module there would change what runs."
    )
    absent: tuple[str, ...] = Field(default=(), description="Modules that it tried to import, and that were not there.")
    absent_for_libraries: tuple[str, ...] = Field(default=(), description="The same, where a library tried.")
    failed_imports: tuple[str, ...] = Field(default=(), description="Modules that were there, and raised on import.")
    present: tuple[Place, ...] = Field(default=(), description="Files of which it asked only whether they exist.")
    missing: tuple[Place, ...] = Field(default=(), description="Files that it looked for, and that were not there.")
    listings: tuple[Listing, ...] = ()
    values: tuple[Values, ...] = ()
    variables: tuple[Variable, ...] = ()
    unbound: tuple[Unbound, ...] = ()


class Subject(Record):
    name: str = Field(description="A built-in name, `FILE.py:Class` with no absolute path, or `module:Class`.")
    kind: str | None = Field(description="Null where the subject could not be loaded.")
    reduction: str = "any_order"
    limits: dict[str, JsonValue] = Field(default={}, description="Only those that the subject declared.")
    features: tuple[str, ...] = ()
    options: dict[str, JsonValue] = {}
    code: Code
    declaration: dict[str, JsonValue] | None = Field(
        default=None,
        description="All that it declared, less the defaults, for `diff`. It is no evidence. Null: not recorded.",
    )


COMPUTES_EXPERTS = ("experts", "layer", "block", "redundant")  # the kinds whose evidence is about one form


class Form(Record):
    """What the experts computed. The defaults are plain SwiGLU."""

    activation: str = "swiglu"
    limit: float | None = None
    alpha: float | None = None
    beta: float | None = None
    linear_beta: float | None = None
    bias: bool = False
    weight_on_input: bool = False

    def __str__(self) -> str:
        constants = {name: getattr(self, name) for name in ("limit", "alpha", "beta", "linear_beta")}
        parts = [f"{name} {value:g}" for name, value in constants.items() if value is not None]
        parts += ["biases"] * self.bias + ["weight on the input"] * self.weight_on_input
        return self.activation + (f" ({', '.join(parts)})" if parts else "")


class RecordedGeometry(Record):
    hidden: PositiveInt
    experts: PositiveInt
    top_k: PositiveInt
    intermediate: PositiveInt
    max_tokens: PositiveInt
    form: Form = Form()
    format: str = Field(default="bf16", description="Of the expert weights.")


class Recipe(Record):
    """How a router chose and weighed experts, and what a block added to that."""

    scoring: str
    bias: bool
    renormalise: bool
    scale: float
    groups: PositiveInt
    top_groups: PositiveInt
    group_score: str
    linear_bias: bool = False
    expert_scale: bool = False
    shared_intermediate: NonNegativeInt = 0
    shared_gate: bool = False

    def part_for(self, kind: str | None) -> "Recipe":
        """A router starts from logits and ends with weights, so the rest is no concern of its."""
        fields = type(self).model_fields
        rest = {name: field.default for name, field in fields.items() if not field.is_required()}
        return self.model_copy(update=rest) if kind == "router" else self

    def __str__(self) -> str:
        parts = {
            self.scoring: True,
            "bias": self.bias,
            f"{self.top_groups} of {self.groups} groups by {self.group_score}": self.groups > 1,
            "renormalised": self.renormalise,
            f"scale {self.scale:g}": self.scale != 1,
            "logit bias": self.linear_bias,
            "expert scale": self.expert_scale,
            f"{'gated ' * self.shared_gate}shared expert of {self.shared_intermediate}": self.shared_intermediate,
        }
        return " + ".join(part for part, present in parts.items() if present)


class Capture(Record):
    """The tensors of a real run that a subject was judged on. A pass on them admits nothing."""

    name: str = Field(description="The file's base name.")
    sha256: Sha256 = Field(description="Of the file's bytes.")
    tokens: NonNegativeInt = Field(description="Over all ranks and calls.")
    weights: Literal["capture", "checkpoint", "seeded"] | None = Field(
        default=None, description="Where the layer's weights came from; null where none were used."
    )
    weights_sha256: Sha256 | None = Field(default=None, description="Of those weights as the subject was given them.")
    checkpoint: str | None = Field(default=None, description="Its base name.")
    layer: NonNegativeInt | None = None


class Setting(Record):
    """The part of a mode that all of one receipt's results share."""

    device: Literal["cpu", "cuda"]
    gpu: str | None = None
    backend: str | None = Field(description="Null where no rank started.")
    topology: Topology | None = Field(description="As the ranks observed it; null where none started.")
    nodes: NonNegativeInt = 1
    world: PositiveInt
    model: str | None = Field(default=None, description="A label only; evidence is matched on the geometry.")
    geometry: RecordedGeometry = Field(description="The sizes and the form that ran.")
    whole_geometry: RecordedGeometry | None = Field(
        default=None, description="The model's, where only a share of it ran."
    )
    wire: str = "bf16"
    recipe: Recipe | None = Field(default=None, description="For the kinds that choose experts: the one that ran.")
    capture: Capture | None = None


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
    routing_sha256: Sha256 | None = Field(
        default=None, description="Of the routing file's bytes. For a capture, of its digest and its weights'."
    )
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
    kept: bool = Field(default=False, description="It had ended when its run was interrupted, so it still counts.")

    @property
    def outcome(self) -> Verdict:
        """The verdict as it counts: a pass that compared nothing is not one."""
        return "not_measured" if self.verdict == "passed" and not (self.cases and self.elements) else self.verdict


class Receipt(Record):
    """One subject in one setting."""

    format: Literal[1, 2] = Field(default=FORMAT, description="The format that it was written in.")
    run: str = Field(description="Shared by the receipts of one run.")
    created: AwareDatetime
    complete: bool = Field(description="False where the run was interrupted before this setting's ranks shut down.")
    ranks_lost: bool = Field(default=False, description="Its last case took the ranks down, so no teardown was seen.")
    seed: int
    suite: Sha256 = Field(description="A digest of the code that decides verdicts.")
    git: Git | None
    environment: Environment
    subject: Subject
    setting: Setting
    results: tuple[Result, ...]

    def outcome(self, result: Result) -> Verdict:
        """How one of its results counts. An interrupted run keeps all its failures, and the passes marked as kept."""
        return result.outcome if self.complete or result.kept or result.verdict == "failed" else "not_measured"

    def measured(self, result: Result) -> bool:
        """Whether that mode ran to a verdict, and was not cut short by an interrupt."""
        return (self.complete or result.kept) and result.outcome != "not_measured"

    def explain(self, result: Result) -> str | None:
        """Why that result is not a pass, or None."""
        if result.verdict != "passed":
            return result.reason or "no reason was recorded"
        if result.outcome != "passed":
            return "it compared nothing"
        return None if self.complete or result.kept else "the run was interrupted"
