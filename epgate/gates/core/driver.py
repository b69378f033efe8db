"""What a kind of subject supplies, so that the common gates can ask their questions of it."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.catalogue import DRIVERS
from epgate.gates.core.chunks import Ints
from epgate.gates.core.context import Abandoned, RankContext
from epgate.subjects.declaration import DISTRIBUTED, Declaration
from epgate.subjects.protocols import Geometry

if TYPE_CHECKING:
    from epgate.gates.core.call import Call
    from epgate.gates.inputs.batch import Batch
    from epgate.gates.inputs.routing import Routes

# What an argument is, which decides the odd forms that it is tried in.
Role = Literal["rows", "ids", "weights", "stack", "offsets", "accumulator", "logits", "bias", "scales"]
Sizes = dict[str, int]  # changes to a geometry


class Driver(Protocol):
    """How a kind makes inputs, calls its subject and asks the oracle. A driver inherits from this for the defaults."""

    arguments: Mapping[str, Role]  # the tensors that the subject is given, in order
    differentiable: tuple[str, ...] = ()
    # For each argument, the wrong forms in `shapes` that only a refusal answers.
    must_refuse: Mapping[str, tuple[str, ...]] = {}
    # Cases that take more than one call, by the name in their `script` parameter.
    scripts: Mapping[str, Callable[[Instance], None]] = {}
    has_experts: bool = False  # it is told I, and each new shape may cost a compilation or a load
    chooses_experts: bool = False  # it routes by itself, so K and E are part of its recipe
    skips_stray_ids: bool = False  # an id past the last may be left out like -1; otherwise it must be refused
    takes_any_gradient: bool = False  # a strided gradient may not be refused
    backward_in_own_gate: bool = False  # `payload` and `boundaries` leave their backward passes to `gradients`

    def arguments_of(self, geometry: Geometry) -> Mapping[str, Role]:
        """`arguments`, and those that only this form of layer has."""
        return self.arguments

    def differentiable_of(self, geometry: Geometry) -> tuple[str, ...]:
        return self.differentiable

    def sizes(self, gate: str, builder: CaseBuilder) -> Sizes:
        """The sizes at which this kind goes through a common gate."""

    def own_cases(self, gate: str, builder: CaseBuilder) -> Iterator[Case]:
        """The cases of a common gate that only this kind has."""

    def batch(self, spec: InputSpec, values: str, routes: Routes) -> Batch:
        """The whole world's input. Every kind has these `values`, and its own cases may name others.

        "exact": a sound subject has as little freedom as can be arranged.
        "sensitive": any change in the order of a sum changes the result.
        "ordinary": normal values, as in a usual test.
        """

    def call(self, instance: Instance, batch: Any, wants: Collection[str], after: Any) -> Call[Any]:
        """A call that takes the gradients `wants`. It shares the expert weights or accumulator of the call `after`."""

    def other_options(self, declared: Declaration) -> dict[str, Any]:
        """Keywords for another instance that must give the same bytes."""
        return {}


def driver_of(kind: str) -> Driver:
    driver: Driver = importlib.import_module(f"epgate.gates.{DRIVERS[kind]}.driver").DRIVER
    return driver


def batch_of(spec: InputSpec, values: str | None = None, routes: Routes | None = None) -> Batch:
    """By default with the case's own values and routing."""
    from epgate.gates.inputs.routing import routes_of

    values = values or spec.case.params.get("values", "exact")
    return driver_of(spec.declared.kind).batch(spec, values, routes or routes_of(spec))


class Instance:
    """One instance of the subject on one rank."""

    def __init__(
        self, context: RankContext, geometry: Geometry | None = None, subject: Any = None, **options: Any
    ) -> None:
        self.context, self.check, self.geometry = context, context.check, geometry or context.geometry
        self.driver = driver_of(context.declared.kind)
        self.subject = context.open(self.geometry, **options) if subject is None else subject
        self.on_ranks = context.declared.kind in DISTRIBUTED
        self.rank, self.world = (context.rank, context.world) if self.on_ranks else (0, 1)
        self.homes = self._expert_ranks()
        self.local = np.flatnonzero(self.homes == self.rank)
        self.cache: dict[Any, Any] = {}  # the driver's own, between calls

    @property
    def spec(self) -> InputSpec:
        return self.context.spec.resized(**vars(self.geometry))

    def gradients(self, asked: bool | Collection[str] = True) -> tuple[str, ...]:
        """Those of the asked gradients, by default all, that the subject has."""
        names = self.driver.differentiable_of(self.geometry) if self.context.declared.limits.backward and asked else ()
        return tuple(name for name in names if isinstance(asked, bool) or name in asked)

    def call(self, batch: Batch, wants: bool | Collection[str] = False, after: Call[Any] | None = None) -> Call[Any]:
        return self.driver.call(self, batch.placed(self.homes), self.gradients(wants), after)

    def close(self) -> None:
        self.context.close(self.subject)

    def _expert_ranks(self) -> Ints:
        """[E]: expert e is on rank e // (E // R), unless the subject's `expert_ranks` says otherwise."""
        blocks = np.arange(self.geometry.experts) // (self.geometry.experts // self.world)
        declared = getattr(self.subject, "expert_ranks", None) if self.on_ranks else None
        if declared is None:
            return blocks
        ranks = self.context.call("setup", lambda: np.array([int(rank) for rank in declared]))
        if not np.array_equal(np.sort(ranks), blocks):
            self.check.fail("setup", "expert_ranks must give the rank of each of the E experts, E/R to every rank")
            raise Abandoned
        return ranks


def run_case(context: RankContext, batch: Batch | None = None) -> None:
    """The whole of a simple case. Its parameters are a `script`, or `values`, `wants` and `may_refuse`.

    With `may_refuse_sizes` the constructor may refuse the case's geometry.
    """
    if context.params.get("may_refuse_sizes"):
        with context.right_or_refused(context.case.label) as refusals:
            instance = Instance(context)
        if refusals:
            return
    else:
        instance = Instance(context)
    params = context.params
    if script := params.get("script"):
        instance.driver.scripts[script](instance)
        return
    call = instance.call(batch or batch_of(context.spec), params.get("wants", False))
    if params.get("may_refuse"):
        with context.right_or_refused(context.case.label):
            call.run()
    else:
        call.run()
