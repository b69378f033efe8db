"""What a run will do: for each subject and setting, its modes and their cases."""

import hashlib
from dataclasses import dataclass, replace

from epgate.gates.core.case import Case
from epgate.gates.core.catalogue import Gate
from epgate.harness.inputs.expert_form import recorded
from epgate.harness.inputs.recipe import recipe_of
from epgate.harness.run.memory import Memory
from epgate.harness.run.probe import SubjectInfo
from epgate.harness.views.text import count
from epgate.receipts.coverage import describe_form
from epgate.receipts.schema import Capture, Recipe, RecordedGeometry
from epgate.subjects.declaration import ROUTERS
from epgate.subjects.protocols import Geometry


@dataclass(frozen=True, eq=False)
class ModePlan:
    """One gate under one routing."""

    gate: Gate
    routing: str  # a built-in name, or a file's base name
    routing_argument: str  # as it is given to --routing
    routing_sha256: str | None = None
    routing_note: str = ""  # how a file was read, and how much of it is used
    cases: tuple[Case, ...] = ()
    notes: tuple[str, ...] = ()
    skip: str | None = None  # why it will not be measured
    barred: bool = False  # by a limit that the subject declares
    moot: str | None = None  # why it cannot pass here. Its cases, if any, can still fail
    asked: bool = True  # False: barred or moot, and not named in the request

    @property
    def key(self) -> tuple[str, str]:
        """The gate and the routing, as evidence knows them."""
        return self.gate.name, self.routing_sha256 or self.routing

    @property
    def module(self) -> str:
        return f"epgate.gates.{self.gate.module}"

    def case_seed(self, seed: int, case: Case) -> int:
        """A seed that is the same whatever else runs, and at every world."""
        name = f"{seed}/{self.gate.name}/{self.routing}/{case.label}"
        return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:4]) >> 1


@dataclass(frozen=True, eq=False)
class SettingPlan:
    """One subject in one setting. It runs on one set of ranks, and gives one receipt."""

    subject: SubjectInfo
    world: int
    on_ranks: bool
    whole_geometry: Geometry
    model: str | None
    share: int = 1  # only one rank's experts at this world will run
    modes: tuple[ModePlan, ...] = ()
    memory: Memory | None = None
    form_note: str | None = None  # where the experts that run are not the model's
    family: str | None = None  # whose recipe a router or block follows, where the run has no model
    capture: Capture | None = None

    @property
    def geometry(self) -> Geometry:
        """The geometry that the subject is given."""
        experts = self.whole_geometry.experts // self.share
        return replace(self.whole_geometry, experts=experts, top_k=min(self.whole_geometry.top_k, experts))

    @property
    def recorded_geometry(self) -> RecordedGeometry:
        return as_recorded(self.geometry)

    @property
    def recipe(self) -> Recipe | None:
        declared = self.subject.declared
        return recipe_of(self.geometry) if declared and declared.kind in ROUTERS else None

    @property
    def share_note(self) -> str | None:
        part, whole = self.geometry, self.whole_geometry
        note = f"tested {part.experts} of {whole.experts} experts: one rank's share at world {self.share}"
        return note + (f", with top-k {part.top_k}" if part.top_k < whole.top_k else "") if self.share > 1 else None

    @property
    def modules(self) -> list[str]:
        return sorted({mode.module for mode in self.modes if mode.cases})

    @property
    def case_count(self) -> int:
        return sum(len(mode.cases) for mode in self.modes)

    @property
    def form(self) -> str:
        return describe_form(recorded(self.geometry), self.geometry.format)

    @property
    def size(self) -> str:
        """The recipe, the form and the number of tokens, where the run has several to tell apart."""
        tokens = f", {count(self.geometry.max_tokens, 'token')}" if len(set(self.subject.request.tokens)) > 1 else ""
        return (f", {self.family}'s recipe" if self.family else "") + (self.form and f", {self.form}") + tokens

    @property
    def title(self) -> str:
        return self.subject.spec.name + (f", world {self.world}" if self.on_ranks else "") + self.size


def as_recorded(geometry: Geometry) -> RecordedGeometry:
    return RecordedGeometry(**geometry.sizes, form=recorded(geometry), format=geometry.format)
