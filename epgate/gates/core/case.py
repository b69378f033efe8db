"""What a gate is told when it lists its cases, and what it lists."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry, round_up


def resized(geometry: Geometry, sizes: Mapping[str, Any]) -> Geometry:
    return replace(geometry, **sizes)


@dataclass(frozen=True)
class RoutingSample:
    """One instance of a routing. A built-in one needs only its name and number; a file's carries its data."""

    routing: str
    number: int = 0
    ids: list[list[int]] | None = None  # a slice of a trace, [tokens, K]
    load: list[float] | None = None  # one layer of a load table, [E]


@dataclass(frozen=True)
class Case:
    """One step that every rank takes together, under one deadline. It travels as JSON."""

    label: str
    geometry: Geometry
    draw: RoutingSample
    params: dict[str, Any] = field(default_factory=dict)
    # Its `facts` must also be the same at every other world of the run.
    across_worlds: bool = False


@dataclass(frozen=True)
class InputSpec:
    """All that a case's inputs depend on. The supervisor can rebuild them from it, to shrink and save them."""

    case: Case
    world: int
    seed: int
    declared: Declaration

    @property
    def geometry(self) -> Geometry:
        return self.case.geometry

    def routed(self, routing: str, number: int = 0) -> "InputSpec":
        """Under a built-in routing in place of the case's own."""
        return replace(self, case=replace(self.case, draw=RoutingSample(routing, number)))

    def resized(self, **sizes: int) -> "InputSpec":
        return replace(self, case=replace(self.case, geometry=resized(self.geometry, sizes)))

    def reseeded(self, step: int) -> "InputSpec":
        return replace(self, seed=(self.seed * 1000003 + step + 1) % 2**31)


@dataclass(frozen=True)
class CaseBuilder:
    """The setting and routing that a gate lists its cases for."""

    geometry: Geometry
    world: int
    device: str
    declared: Declaration
    routing: str
    file_draws: tuple[RoutingSample, ...] = ()
    soak: int = 0  # further rounds asked of the gates that run sequences

    def __post_init__(self) -> None:
        object.__setattr__(self, "declared", self.declared.in_format(self.geometry.format))

    def draws(self, count: int) -> tuple[RoutingSample, ...]:
        """`count` draws of a built-in routing, or all that were taken from a file."""
        return self.file_draws or tuple(RoutingSample(self.routing, number) for number in range(count))

    def width(self, wanted: int) -> int:
        """The nearest hidden size at or above `wanted` that the subject's declared limits allow, if any."""
        limits = self.declared.limits
        if limits.widths:
            return min((width for width in limits.widths if width >= wanted), default=max(limits.widths))
        return round_up(wanted, limits.width_multiple)

    def tokens(self, wanted: int) -> int:
        """`wanted` tokens a rank, or the declared most."""
        return min(wanted, self.declared.limits.max_tokens or wanted)

    def experts(self, wanted: int) -> int:
        """The nearest expert count at or above `wanted` that the world divides."""
        return round_up(wanted, self.world)

    def case(
        self, label: str, draw: RoutingSample | None = None, sizes: dict[str, int] | None = None, **params: Any
    ) -> Case:
        """A case, with `sizes` changed in the geometry. The planner drops those past a declared limit."""
        return Case(label, resized(self.geometry, sizes or {}), draw or self.draws(1)[0], params)
