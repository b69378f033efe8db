"""All of `identify`: one geometry and one set of tokens for every subject, then the pairs."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from epgate.gates.core.catalogue import DEFAULT_WORLDS
from epgate.gates.core.host_memory import free_host_memory
from epgate.gates.identify.tokens import Tokens, probing_tokens
from epgate.gates.quantised.terms import storable
from epgate.harness.errors import UsageError
from epgate.harness.identify.black_box import WITH_GEMMS, BlackBox
from epgate.harness.identify.fit import fit
from epgate.harness.identify.pairs import compare, smallest_input
from epgate.harness.identify.results import Identification, PairResult, SubjectResult
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.run.forms import unmeasurable
from epgate.harness.run.memory import Node
from epgate.harness.run.planner import Planner
from epgate.harness.run.probe import Probe
from epgate.harness.run.request import DEFAULT_TOKENS
from epgate.subjects.declaration import DISTRIBUTED, ROUTERS, Declaration
from epgate.subjects.protocols import Geometry, round_up

MOST_WEIGHTS = 2**24  # elements in one layer's experts, all of which every rank builds for each call


def survey(planner: Planner, cluster: Cluster) -> Identification:
    request = planner.request
    world = request.worlds[0] if request.worlds else DEFAULT_WORLDS[0]
    probes = [Probe(cluster, spec, request) for spec in planner.specs]
    format = _format(request.formats, [probe.subject.declared for probe in probes if probe.subject.declared])
    loaded = [(probe.subject, _entry(planner, probe, world, format)) for probe in probes]
    usable = [(info, info.declared, entry) for info, entry in loaded if info.declared and not entry.reason]
    declarations = [declared.in_format(_own(format, declared)) for _, declared, _ in usable]
    if any(declared.kind in DISTRIBUTED for declared in declarations):
        Planner(replace(request, worlds=[world]))  # refuses a world that does not divide the model's experts
    elif declarations:
        world = 1
    geometry, notes = _common_geometry(planner.geometry(world, DEFAULT_TOKENS), world, declarations)
    node = Node(request.device, free_host_memory())
    for declared in declarations:
        if shortage := node.memory_for(declared.kind, world, [(geometry, False)]).shortage:
            raise UsageError(f"At world {world}, identify needs {shortage}. Lower --world.")
    inactive_slots = all(declared.limits.inactive_slots for declared in declarations)
    if not inactive_slots:
        notes.append("A subject takes no id -1, so for all of them an idle slot has another expert, and weight 0.")
    tokens = probing_tokens(geometry, world, inactive_slots, request.seed)

    if format != "bf16":
        tokens = replace(tokens, terms=storable(tokens.terms))
        notes.append(f"Weights are in {format}. A subject that does not declare it gets the same numbers in BF16.")

    boxes = {
        entry.subject: BlackBox(info, declared, entry, replace(geometry, format=_own(format, declared)), world)
        for info, declared, entry in usable
    }
    dense = sum(declared.kind in WITH_GEMMS for declared in declarations) > 1
    for box in boxes.values():
        box.probe(cluster, tokens, dense, format)
        if box.answered:
            box.entry.arithmetic = fit(tokens, box.sums, box.homes, box.declared)

    entries = [entry for _, entry in loaded]
    pairs = [PairResult([first.subject, second.subject]) for first, second in itertools.combinations(entries, 2)]
    sound = {name: box for name, box in boxes.items() if box.answered}
    differing = [
        difference
        for pair in pairs
        if set(pair.subjects) <= sound.keys()
        and (difference := compare(pair, sound[pair.subjects[0]], sound[pair.subjects[1]], tokens))
    ]
    # Every subject is given every pair's candidates, so that its ranks start only once more.
    tried = sorted({candidate for difference in differing for candidate in difference.candidates})
    for box in dict.fromkeys(side for difference in differing for side in (difference.first, difference.second)):
        box.confirm(cluster, Tokens.joined([tokens.isolated(*at, geometry.hidden) for at in tried]))
    for difference in differing:
        difference.pair.smallest = smallest_input(difference, tokens, tried)
    return Identification(geometry, world, request.device, notes, entries, pairs)


def _format(asked: Sequence[str], declarations: Sequence[Declaration]) -> str:
    """The one format of the weights: by default BF16, or the first of a subject that takes no BF16."""
    if len(set(asked)) > 1:
        raise UsageError("identify gives all subjects the same weights, so give --format once.")
    if asked and declarations and all(asked[0] not in declared.formats for declared in declarations):
        raise UsageError(f"None of the subjects declares the format {asked[0]}.")
    return next(itertools.chain(asked, (one.formats[0] for one in declarations if "bf16" not in one.formats)), "bf16")


def _own(format: str, declared: Declaration) -> str:
    return "bf16" if format not in declared.formats and "bf16" in declared.formats else format


def _entry(planner: Planner, probe: Probe, world: int, format: str) -> SubjectResult:
    """It has a reason if the subject cannot be asked anything."""
    request, spec, declared = planner.request, probe.subject.spec, probe.subject.declared
    if declared is None:
        return SubjectResult(spec.given, status="failed", reason=probe.subject.crash)
    if declared.kind in ROUTERS:
        raise UsageError(f"{spec.given} is a {declared.kind}, which cannot be given slots to sum; `run` measures it.")
    if declared.kind == "wgrad":
        raise UsageError(f"{spec.given} is a wgrad, which sums no slots, so there is nothing to identify.")
    ranks = world if declared.kind in DISTRIBUTED else None
    geometry = replace(planner.geometry(world, DEFAULT_TOKENS), format=_own(format, declared))
    declared = declared.in_format(geometry.format)
    geometry, _ = _common_geometry(geometry, ranks or 1, [declared])
    reason = probe.obstacle(ranks or 1, geometry) or declared.limits.excludes(geometry, ranks, request.device)
    reason = unmeasurable(geometry, declared) or reason  # the probes are plain SwiGLU
    return SubjectResult(spec.given, declared.kind, declared.reduction, "not_measured" if reason else "probed", reason)


def _common_geometry(geometry: Geometry, world: int, declarations: list[Declaration]) -> tuple[Geometry, list[str]]:
    """A geometry for all the subjects: the model's H and K, with E and I cut down if the weights are large."""
    limits = [declared.limits for declared in declarations]
    geometry = replace(geometry, max_tokens=min([geometry.max_tokens, *filter(None, (it.max_tokens for it in limits))]))
    weighty = any(declared.kind in (*WITH_GEMMS, "redundant") for declared in declarations)
    if not weighty or 3 * geometry.experts * geometry.hidden * geometry.intermediate <= MOST_WEIGHTS:
        return geometry, []
    experts = min(geometry.experts, round_up(2 * max(geometry.top_k, world), world))
    step = math.lcm(32, *(it.intermediate_multiple for it in limits))
    inner = min(geometry.intermediate, max(step, MOST_WEIGHTS // (3 * experts * geometry.hidden) // step * step))
    note = f"The model's E={geometry.experts} and I={geometry.intermediate} are scaled down, to fit in memory."
    return replace(geometry, experts=experts, intermediate=inner), [note]
