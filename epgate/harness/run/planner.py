"""From a request to its plans. Whatever is impossible is refused here, before any rank starts."""

from __future__ import annotations

import difflib
import importlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from epgate.gates.core.case import Case, CaseBuilder, RoutingSample
from epgate.gates.core.catalogue import GATES, ROUTING_NEEDS, ROUTINGS, Mode, modes
from epgate.gates.core.host_memory import free_host_memory
from epgate.harness.errors import UsageError
from epgate.harness.inputs.models import DEFAULT_MODEL, read_model
from epgate.harness.provenance.spec import SubjectSpec, parse
from epgate.harness.ranks import launched
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.run import shares
from epgate.harness.run.forms import chosen_formats, in_each_form, not_the_models, unmeasurable
from epgate.harness.run.memory import Memory, Node
from epgate.harness.run.plan import ModePlan, SettingPlan
from epgate.harness.run.probe import Probe
from epgate.harness.run.recipes import missing_parts, recipes, unfollowable
from epgate.harness.run.request import Request
from epgate.subjects.declaration import DISTRIBUTED, ROUTERS, Declaration
from epgate.subjects.protocols import ACTIVATIONS, FORMATS, Geometry, round_up
from epgate.subjects.registry import DEFAULT

if TYPE_CHECKING:
    from epgate.harness.inputs.routing_file import RoutingFile

FILE_DRAWS = 8  # batches taken from a routing file, for each gate
_CHECKS_OWN_MEMORY = "large-offsets"


class Planner:
    """Making one checks all that can be checked without loading a subject."""

    def __init__(self, request: Request, specs: Sequence[SubjectSpec] = ()) -> None:
        """`specs` are the request's subjects, where they are not to be found from the working directory."""
        self.request = request
        self.specs = list(specs) or [parse(text) for text in dict.fromkeys(request.subjects or DEFAULT)]
        if request.options and not request.subjects:
            raise UsageError("--option is passed to a subject's constructor, so name the --subject.")
        self.model = read_model(request.model) if request.model is not None else None
        self.capture = None
        if request.capture is not None:
            from epgate.harness.inputs.capture import Capture

            self.capture = Capture(request.capture, request.checkpoint, request.layer, request.model)
            self.model = self.capture.model
        self.sizes = [self.capture.file.sizes["T"]] if self.capture else sorted(set(request.tokens))
        self.worlds = tuple(dict.fromkeys(request.worlds))
        if size := launched.world():
            if set(self.worlds) - {size}:
                raise UsageError(f"torchrun started a world of {size}, so leave --world out or give {size}.")
            self.worlds = (size,)
        for world in self.worlds:
            if reason := shares.indivisible(self.model.experts if self.model else world, world):
                raise UsageError(reason)
        if reason := shares.indivisible((self.model or DEFAULT_MODEL).experts, request.share or 1):
            raise UsageError(f"--share {request.share}: {reason}")
        for gate in request.gates:
            _require_known("gate", gate, dict.fromkeys(known.name for known in GATES))
        for what, names, known in (
            ("activation", request.activations, ACTIVATIONS),
            ("format", request.formats, FORMATS),
        ):
            for name in names:
                _require_known(what, name, known)
        self.files = dict(self._routing_files())

    def geometry(self, world: int, tokens: int) -> Geometry:
        """The whole model's geometry. Only the default model bends to a world that does not divide it."""
        model = self.model or DEFAULT_MODEL
        bends = not (self.model or self.files or self.request.share)
        experts = round_up(model.experts, world) if bends else model.experts
        return Geometry(model.hidden, experts, model.top_k, model.intermediate, tokens)

    def plans(self, cluster: Cluster) -> list[SettingPlan]:
        request, plans = self.request, []
        importlib.import_module("torch")  # listing cases needs it, and the host is busy importing it too
        for spec in self.specs:
            probe = Probe(cluster, spec, request, self.model.config if self.model else None)
            found = self._plan_capture(probe, cluster) or self._plan_subject(probe)
            if not found and request.subjects:
                raise UsageError(f"None of the chosen gates and routings apply to {spec.given}; `list` shows which do.")
            plans += found
        if all(plan.subject.declared for plan in plans):
            planned = [mode for plan in plans for mode in plan.modes]
            for name in request.gates:
                if all(mode.gate.name != name for mode in planned):
                    raise UsageError(f"The gate {name!r} does not apply to the chosen subjects, device and routings.")
            for name in request.routings:
                if all(mode.routing_argument != name for mode in planned):
                    raise UsageError(f"None of the chosen gates runs under the routing {name!r}.")
        return plans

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

    def _settings(self, declared: Declaration) -> dict[tuple[bool, int], list[Mode]]:
        """The chosen modes, by whether they run on ranks and by world."""
        request = self.request
        settings: dict[tuple[bool, int], list[Mode]] = {}
        for mode in modes(
            declared.kind, declared.limits.model_dump(), declared.features, request.device, self.files, request.gates
        ):
            if (not request.gates or mode.gate.name in request.gates) and (
                not request.routings or mode.routing in request.routings or mode.routing in self.files
            ):
                for world in (self.worlds if mode.on_ranks else ()) or mode.default_worlds:
                    if world not in mode.not_at:
                        settings.setdefault((mode.on_ranks, world), []).append(mode)
        return dict(sorted(settings.items()))

    def _plan_subject(self, probe: Probe) -> list[SettingPlan]:
        """Takes the largest share of the experts at which all its settings fit, so that their receipts add up."""
        subject, name = probe.subject, self.model.name if self.model else None
        if (declared := subject.declared) is None:
            every = [(world, tokens) for tokens in self.sizes for world in self.worlds or (1,)]
            return [SettingPlan(subject, at[0], at[0] > 1, self.geometry(*at), name) for at in every]
        if declared.kind in ROUTERS:
            return list(self._plan_recipes(probe, declared))
        formats = chosen_formats(declared, self.model, self.request)
        settings = sorted({key for format in formats for key in self._settings(declared.in_format(format))})
        uneven = {world: shares.indivisible(self.geometry(world, 1).experts, world) for _, world in settings}
        if uneven and all(uneven.values()):
            raise UsageError(f"{next(iter(uneven.values()))} Give one with --world.")
        # The other kinds use ranks only in gates that choose their own sizes.
        worlds = [world for world, reason in uneven.items() if not reason and declared.kind in DISTRIBUTED]
        node = Node(self.request.device, free_host_memory(), probe.free_gpu_memory)
        for share in shares.candidates(declared.kind, self.geometry(1, 1), worlds, self.request):
            plans = []
            for tokens, (on_ranks, world) in itertools.product(self.sizes, settings):
                for geometry in in_each_form(self.geometry(world, tokens), declared, self.model, self.request):
                    stated = declared.in_format(geometry.format)
                    if not (chosen := self._settings(stated).get((on_ranks, world))):
                        continue
                    plan = SettingPlan(subject, world, on_ranks, geometry, name, share)
                    plan = replace(plan, form_note=not_the_models(geometry, declared, self.model))
                    skip = (
                        uneven[world]
                        or unmeasurable(geometry, declared)
                        or probe.obstacle(world, plan.geometry)
                        or stated.limits.excludes(plan.geometry, world if on_ranks else None, self.request.device)
                    )
                    plan = replace(plan, modes=tuple(self._plan_modes(plan, stated, chosen, skip)))
                    plans.append(self._with_memory(plan, stated, node))
            if not (refusal := next(filter(None, map(_too_large, plans)), None)):
                return plans
        raise UsageError(refusal)

    def _plan_capture(self, probe: Probe, cluster: Cluster) -> list[SettingPlan]:
        if self.capture is None or (declared := probe.subject.declared) is None:
            return []
        from epgate.harness.run.captured import CapturePlanner

        node = Node(self.request.device, free_host_memory(), probe.free_gpu_memory)
        found = CapturePlanner(self.capture, probe, declared, cluster).plans(self.worlds)
        plans = [self._with_memory(plan, declared, node) for plan in found]
        if refusal := next(filter(None, map(_too_large, plans)), None):
            raise UsageError(refusal)
        return plans

    def _plan_recipes(self, probe: Probe, declared: Declaration) -> Iterator[SettingPlan]:
        """A kind that chooses among the experts runs in one process, and has all of them."""
        device, name = self.request.device, self.model.name if self.model else None
        node = Node(device, free_host_memory(), probe.free_gpu_memory)
        for tokens in self.sizes:
            for geometry, family in recipes(declared, self.geometry(1, tokens), self.model, self.request).items():
                stated = declared.in_format(geometry.format)
                if not (chosen := self._settings(stated).get((False, 1))):
                    continue
                plan = SettingPlan(probe.subject, 1, False, geometry, name, family=family)
                notes = not_the_models(geometry, declared, self.model), missing_parts(declared, self.model)
                plan = replace(plan, form_note="; ".join(filter(None, notes)) or None)
                skip = (
                    unfollowable(geometry, declared, self.model)
                    or stated.limits.excludes(geometry, None, device)
                    or probe.obstacle(1, geometry)
                )
                plan = replace(plan, modes=tuple(self._plan_modes(plan, stated, chosen, skip)))
                plan = self._with_memory(plan, stated, node)
                if refusal := _too_large(plan):
                    raise UsageError(refusal)
                yield plan

    def _plan_modes(
        self, plan: SettingPlan, declared: Declaration, chosen: Sequence[Mode], skip: str | None
    ) -> Iterator[ModePlan]:
        request, geometry = self.request, plan.geometry
        samples: dict[str, tuple[tuple[RoutingSample, ...], str]] = {}
        for name, (_, whole) in self.files.items():
            draws, note = whole.draws(plan.world * geometry.max_tokens, FILE_DRAWS)
            samples[name] = tuple(shares.routed_to(draw, geometry, plan.share, declared) for draw in draws), note
        for mode in chosen:
            given, file = self.files.get(mode.routing, (mode.routing, None))
            planned = ModePlan(mode.gate, mode.routing, given, file.sha256 if file else None, skip=skip)
            if moot := mode.moot(plan.world):
                planned = replace(planned, moot=moot, asked=mode.gate.name in request.gates)
            if limit := mode.barred_by:
                named = (
                    given in request.routings if limit in ROUTING_NEEDS.values() else mode.gate.name in request.gates
                )
                yield replace(planned, skip=f"the subject declares {limit} = False", barred=True, asked=named)
            elif skip:
                yield planned
            else:
                draws, note = samples.get(mode.routing, ((), ""))
                builder = CaseBuilder(geometry, plan.world, request.device, declared, mode.routing, draws, request.soak)
                listed = list(importlib.import_module(planned.module).cases(builder))
                ranks = plan.world if plan.on_ranks else None
                cases = [case for case in listed if not declared.limits.excludes(case.geometry, ranks, request.device)]
                dropped = len(listed) - len(cases)
                notes = (
                    plan.share_note,
                    plan.form_note,
                    note,
                    _own_sizes(cases, geometry),
                    dropped and f"{dropped} of {len(listed)} cases lie past declared limits",
                )
                reason = None if cases else moot or "no case lies within the declared limits"
                planned = replace(planned, routing_note=note, notes=tuple(map(str, filter(None, notes))))
                yield replace(planned, cases=tuple(cases), skip=reason)

    def _with_memory(self, plan: SettingPlan, declared: Declaration, node: Node) -> SettingPlan:
        """Adds the memory figures. A gate that was not named, and whose own sizes alone do not fit, is not measured."""

        def memory(*chosen: ModePlan, as_requested: bool = False) -> Memory:
            sizes = [
                (
                    geometry,
                    mode.gate.direction == "backward" or (mode.gate.name == "rerun" and declared.limits.backward),
                )
                for mode in chosen
                if mode.gate.name != _CHECKS_OWN_MEMORY
                for geometry in ([plan.geometry] if as_requested else (case.geometry for case in mode.cases))
            ]
            return node.memory_for(declared.kind, plan.world, sizes)

        kept = []
        for mode in plan.modes:
            shortage = mode.cases and mode.gate.name not in self.request.gates and memory(mode).shortage
            if shortage and not memory(mode, as_requested=True).shortage:
                mode = replace(mode, cases=(), skip=f"its largest case needs {shortage}")
            kept.append(mode)
        # With nothing to run here, the figures are still of use in planning for another machine.
        return replace(plan, modes=tuple(kept), memory=memory(*kept, as_requested=not any(m.cases for m in kept)))


def _own_sizes(cases: Sequence[Case], asked: Geometry) -> str:
    """Says which of the setting's sizes no case of a mode reaches."""
    letters = dict(zip(asked.sizes, "HEKIT", strict=True))
    most = {
        name: max((getattr(case.geometry, name) for case in cases), default=size) for name, size in asked.sizes.items()
    }
    below = ", ".join(f"{letters[name]}={size}" for name, size in most.items() if size < getattr(asked, name))
    return below and f"at sizes of its own, with at most {below}"


def _too_large(plan: SettingPlan) -> str | None:
    if not (plan.case_count and plan.memory and plan.memory.shortage):
        return None
    sizes = plan.geometry
    return (
        f"{plan.title}: {sizes.max_tokens} tokens a rank at H={sizes.hidden}, K={sizes.top_k}, E={sizes.experts} need "
        f"{plan.memory.shortage}. Lower --tokens or --world, or choose fewer gates."
    )


def _require_known(what: str, name: str, known: Iterable[str], more: str = "") -> None:
    if name not in (known := list(known)):
        close = difflib.get_close_matches(name, known, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise UsageError(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(known)}.{more}")
