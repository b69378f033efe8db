"""From a request to the cases that would run. Whatever is impossible is refused here, before any rank starts."""

from __future__ import annotations

import difflib
import hashlib
import importlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.catalogue import GATES, ROUTINGS, Mode, modes
from epgate.harness.errors import UsageError
from epgate.harness.inputs.models import Model, read_model
from epgate.harness.provenance.spec import parse
from epgate.harness.ranks import launched
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.run import memory
from epgate.harness.run.probe import Probe, Probed
from epgate.harness.run.request import Request
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry
from epgate.subjects.registry import DEFAULT

if TYPE_CHECKING:
    from epgate.harness.inputs.routing_file import RoutingFile

DEFAULT_MODEL = Model("default", hidden=128, experts=64, top_k=8, intermediate=32)
FILE_DRAWS = 8  # batches taken from a routing file, for each gate


@dataclass(frozen=True, eq=False)
class Step:
    """One mode of a job."""

    mode: Mode
    cases: tuple[Case, ...]
    routing: str  # as it is given to --routing
    routing_sha256: str | None = None
    notes: tuple[str, ...] = ()
    skip: str | None = None  # why it will not be measured
    asked: bool = True  # False: past a declared limit, and not named in the request

    @property
    def module(self) -> str:
        return f"epgate.gates.{self.mode.gate.module}"


@dataclass(frozen=True, eq=False)
class Job:
    """One subject at one world: one set of ranks, and one receipt."""

    subject: Probed
    world: int
    on_ranks: bool
    geometry: Geometry
    model: str | None
    steps: tuple[Step, ...]

    @property
    def modules(self) -> list[str]:
        return sorted({step.module for step in self.steps if step.cases})

    @property
    def title(self) -> str:
        return self.subject.spec.name + (f", world {self.world}" if self.on_ranks else "")


def case_seed(seed: int, step: Step, case: Case) -> int:
    """The same whatever else runs, and at every world."""
    name = f"{seed}/{step.mode.gate.name}/{step.mode.routing}/{case.label}"
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:4]) >> 1


class Planner:
    """Making one checks all that can be checked without loading a subject."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.specs = [parse(text) for text in dict.fromkeys(request.subjects or DEFAULT)]
        if request.options and not request.subjects:
            raise UsageError("--option is passed to a subject's constructor, so name the --subject.")
        self.model = read_model(request.model) if request.model is not None else None
        self.worlds = tuple(dict.fromkeys(request.worlds))
        if size := launched.world():
            if set(self.worlds) - {size}:
                raise UsageError(f"torchrun started a world of {size}, so leave --world out or give {size}.")
            self.worlds = (size,)
        for world in self.worlds:
            if reason := self._indivisible(world):
                raise UsageError(reason)
        for gate in request.gates:
            _require_known("gate", gate, dict.fromkeys(known.name for known in GATES))
        self.files = dict(self._routing_files())

    def geometry(self, world: int) -> Geometry:
        model = self.model or DEFAULT_MODEL
        # Only the default model bends to a world that does not divide it.
        experts = model.experts if self.model or self.files else -(-model.experts // world) * world
        return Geometry(model.hidden, experts, model.top_k, model.intermediate, self.request.tokens)

    def jobs(self, cluster: Cluster) -> list[Job]:
        request, jobs = self.request, []
        importlib.import_module("torch")  # listing cases needs it, and the host is busy importing it too
        for spec in self.specs:
            probe = Probe(cluster, spec, request.options, request.device, request.timeout)
            found = list(self._jobs_of(probe))
            if not found and request.subjects:
                raise UsageError(f"None of the chosen gates and routings apply to {spec.given}; `list` shows which do.")
            jobs += found
        if all(job.subject.declared for job in jobs):
            steps = [step for job in jobs for step in job.steps]
            for name in request.gates:
                if all(step.mode.gate.name != name for step in steps):
                    raise UsageError(f"The gate {name!r} does not apply to the chosen subjects, device and routings.")
            for name in request.routings:
                if all(step.routing != name for step in steps):
                    raise UsageError(f"None of the chosen gates runs under the routing {name!r}.")
        return jobs

    def _indivisible(self, world: int, experts: int | None = None) -> str | None:
        experts = experts or (self.model.experts if self.model else world)
        if experts % world == 0:
            return None
        fits = ", ".join(str(size) for size in range(1, 65) if experts % size == 0)
        return f"{experts} experts cannot be shared evenly among {world} ranks. Worlds that fit: {fits}."

    def _routing_files(self) -> Iterator[tuple[str, tuple[str, RoutingFile]]]:
        names = set(ROUTINGS)
        for given in dict.fromkeys(self.request.routings):
            if given in ROUTINGS:
                continue
            if not (os.path.lexists(given) or Path(given).suffix or os.sep in given):
                _require_known("routing", given, ROUTINGS, " Or give a file.")
            from epgate.harness.inputs.routing_file import read_routing

            model = self.model or DEFAULT_MODEL
            file = read_routing(Path(given), model.experts, model.top_k)
            if file.name in names:
                raise UsageError(f"Two routings are named {file.name!r}. Rename {given}, or run them apart.")
            names.add(file.name)
            yield file.name, (given, file)

    def _jobs_of(self, probe: Probe) -> Iterator[Job]:
        subject, request = probe.subject, self.request
        name = self.model.name if self.model else None
        if subject.declared is None:
            for world in self.worlds or (1,):
                yield Job(subject, world, world > 1, self.geometry(world), name, ())
            return
        declared = subject.declared
        chosen = [
            mode
            for mode in modes(
                declared.kind, declared.limits.model_dump(), declared.features, request.device, self.files
            )
            if (not request.gates or mode.gate.name in request.gates)
            and (not request.routings or mode.routing in request.routings or mode.routing in self.files)
        ]
        settings: dict[tuple[bool, int], list[Mode]] = {}
        for mode in chosen:
            for world in (self.worlds if mode.on_ranks else ()) or mode.default_worlds:
                settings.setdefault((mode.on_ranks, world), []).append(mode)
        uneven = [self._indivisible(world, self.geometry(world).experts) for _, world in settings]
        if uneven and all(uneven):
            raise UsageError(f"{uneven[0]} Give one with --world.")
        for (on_ranks, world), its_modes in sorted(settings.items()):
            geometry = self.geometry(world)
            excluded = declared.limits.excludes(geometry, world if on_ranks else None, request.device)
            skip = (
                self._indivisible(world, geometry.experts)
                or probe.obstacle(world, geometry, request.device)
                or excluded
            )
            if not skip:
                here = min(world, int(os.environ["LOCAL_WORLD_SIZE"])) if launched.world() else world
                memory.require(geometry, world, here, request.device)
            steps = tuple(self._step(mode, declared, geometry, world, skip) for mode in its_modes)
            yield Job(subject, world, on_ranks, geometry, name, steps)

    def _step(self, mode: Mode, declared: Declaration, geometry: Geometry, world: int, skip: str | None) -> Step:
        request = self.request
        given, file = self.files.get(mode.routing, (mode.routing, None))
        sha256 = file.sha256 if file else None
        if mode.barred_by:
            named = mode.gate.name in request.gates if mode.barred_by != "inactive_slots" else given in request.routings
            return Step(mode, (), given, sha256, skip=f"the subject declares {mode.barred_by} = False", asked=named)
        if skip:
            return Step(mode, (), given, sha256, skip=skip)
        draws, note = file.draws(world * geometry.max_tokens, FILE_DRAWS) if file else ((), "")
        setting = CaseBuilder(geometry, world, request.device, declared, mode.routing, draws, request.soak)
        listed = list(importlib.import_module(f"epgate.gates.{mode.gate.module}").cases(setting))
        ranks = world if mode.on_ranks else None
        cases = tuple(case for case in listed if not declared.limits.excludes(case.geometry, ranks, request.device))
        notes = [note] if note else []
        if len(cases) < len(listed):
            notes.append(f"{len(listed) - len(cases)} of {len(listed)} cases lie past declared limits")
        skip = None if cases else "no case lies within the declared limits"
        return Step(mode, cases, given, sha256, tuple(notes), skip)


def _require_known(what: str, name: str, known: Iterable[str], more: str = "") -> None:
    if name not in (known := list(known)):
        close = difflib.get_close_matches(name, known, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise UsageError(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(known)}.{more}")
