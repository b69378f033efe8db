"""All of `identify`: one geometry and one set of tokens for every subject, then the pairs."""

import itertools
import math
from dataclasses import replace

from epgate.gates.core.catalogue import DEFAULT_WORLDS
from epgate.gates.identify.tokens import Tokens, probing_tokens
from epgate.harness.errors import UsageError
from epgate.harness.identify.examinee import WITH_GEMMS, Examinee
from epgate.harness.identify.findings import Findings, Pair, Subject
from epgate.harness.identify.fit import fit
from epgate.harness.identify.pairs import compare, settle
from epgate.harness.provenance.spec import SubjectSpec
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.run import memory
from epgate.harness.run.plan import Planner
from epgate.harness.run.probe import Probe, Probed
from epgate.subjects.declaration import DISTRIBUTED, Declaration
from epgate.subjects.protocols import Geometry

MOST_WEIGHTS = 2**24  # elements in one layer's experts, all of which every rank builds for each call


def survey(planner: Planner, cluster: Cluster) -> Findings:
    request = planner.request
    world = request.worlds[0] if request.worlds else DEFAULT_WORLDS[0]
    loaded = [_load(planner, cluster, spec, world) for spec in planner.specs]
    usable = [(probed, probed.declared, entry) for probed, entry in loaded if probed.declared and not entry.reason]
    declarations = [declared for _, declared, _ in usable]
    if any(declared.kind in DISTRIBUTED for declared in declarations):
        Planner(replace(request, worlds=[world]))  # refuses a world that does not divide the model's experts
    elif declarations:
        world = 1
    geometry, notes = _common_geometry(planner.geometry(world), world, declarations)
    memory.require(geometry, world, world, request.device)
    inactive_slots = all(declared.limits.inactive_slots for declared in declarations)
    if not inactive_slots:
        notes.append("A subject takes no id -1, so for all of them an idle slot has another expert, and weight 0.")
    tokens = probing_tokens(geometry, world, inactive_slots, request.seed)

    examinees = {
        entry.subject: Examinee(probed, declared, entry, geometry, world) for probed, declared, entry in usable
    }
    dense = sum(declared.kind in WITH_GEMMS for declared in declarations) > 1
    for examinee in examinees.values():
        examinee.examine(cluster, request, tokens, dense)
        if examinee.sound:
            examinee.entry.arithmetic = fit(tokens, examinee.sums, examinee.homes, examinee.declared.reduction)

    entries = [entry for _, entry in loaded]
    pairs = [Pair([first.subject, second.subject]) for first, second in itertools.combinations(entries, 2)]
    sound = {name: examinee for name, examinee in examinees.items() if examinee.sound}
    disputes = [
        dispute
        for pair in pairs
        if set(pair.subjects) <= sound.keys()
        and (dispute := compare(pair, sound[pair.subjects[0]], sound[pair.subjects[1]], tokens))
    ]
    # Every subject is given every pair's candidates, so that its ranks start only once more.
    tried = sorted({candidate for dispute in disputes for candidate in dispute.candidates})
    for examinee in dict.fromkeys(side for dispute in disputes for side in (dispute.first, dispute.second)):
        examinee.confirm(cluster, request, Tokens.joined([tokens.isolated(*at, geometry.hidden) for at in tried]))
    for dispute in disputes:
        dispute.pair.smallest = settle(dispute, tokens, tried)
    return Findings(geometry, world, request.device, notes, entries, pairs)


def _load(planner: Planner, cluster: Cluster, spec: SubjectSpec, world: int) -> tuple[Probed, Subject]:
    """The entry has a reason if the subject cannot be asked anything."""
    request = planner.request
    probe = Probe(cluster, spec, request.options, request.device, request.timeout)
    declared = probe.subject.declared
    if declared is None:
        return probe.subject, Subject(spec.given, status="failed", reason=probe.subject.crash)
    if declared.kind == "wgrad":
        raise UsageError(f"{spec.given} is a wgrad, which sums no slots, so there is nothing to identify.")
    ranks = world if declared.kind in DISTRIBUTED else None
    geometry, _ = _common_geometry(planner.geometry(world), ranks or 1, [declared])
    reason = probe.obstacle(ranks or 1, geometry, request.device) or declared.limits.excludes(
        geometry, ranks, request.device
    )
    entry = Subject(spec.given, declared.kind, declared.reduction, "not_measured" if reason else "probed", reason)
    return probe.subject, entry


def _common_geometry(geometry: Geometry, world: int, declarations: list[Declaration]) -> tuple[Geometry, list[str]]:
    """H and K are always the model's. E and I shrink where the subjects take expert weights that would not fit."""
    limits = [declared.limits for declared in declarations]
    geometry = replace(geometry, max_tokens=min([geometry.max_tokens, *filter(None, (it.max_tokens for it in limits))]))
    weighty = any(declared.kind in (*WITH_GEMMS, "redundant") for declared in declarations)
    if not weighty or 3 * geometry.experts * geometry.hidden * geometry.intermediate <= MOST_WEIGHTS:
        return geometry, []
    experts = min(geometry.experts, -(-max(2 * geometry.top_k, 2 * world) // world) * world)
    step = math.lcm(32, *(it.intermediate_multiple for it in limits))
    inner = min(geometry.intermediate, max(step, MOST_WEIGHTS // (3 * experts * geometry.hidden) // step * step))
    note = f"The model's E={geometry.experts} and I={geometry.intermediate} are scaled down, to fit in memory."
    return replace(geometry, experts=experts, intermediate=inner), [note]
