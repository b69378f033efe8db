"""Run by test_declared.py on real ranks: writes what the gates say of each subject that it is given."""

import importlib
import json
from contextlib import suppress

import torch
import torch.distributed as dist
from declared_subjects import SUBJECTS
from more_faults import FAULTS

from epgate.gates.core.case import CaseBuilder
from epgate.gates.core.catalogue import modes
from epgate.gates.core.context import Abandoned, RankContext, SubjectError
from epgate.harness.ranks.conformance import declaration_of
from epgate.subjects.protocols import Geometry

GEOMETRY = Geometry(hidden=32, experts=16, top_k=4, intermediate=8, max_tokens=24)


def first_finding(subject, gates):
    """`gates` are names, each with a routing after a slash or for all of its own."""
    declared, compared = declaration_of(subject, {}), 0
    rank, world = (0, 1) if declared.kind == "combine" else (dist.get_rank(), dist.get_world_size())
    for mode in modes(declared.kind, declared.limits.model_dump(), declared.features, "cpu"):
        if mode.barred_by or {mode.gate.name, f"{mode.gate.name}/{mode.routing}"}.isdisjoint(gates):
            continue
        gate = importlib.import_module(f"epgate.gates.{mode.gate.module}")
        for seed, case in enumerate(gate.cases(CaseBuilder(GEOMETRY, world, "cpu", declared, mode.routing))):
            if declared.limits.excludes(case.geometry, world, "cpu"):
                continue
            cpu, found = torch.device("cpu"), [None] * dist.get_world_size()
            context = RankContext(case, seed, rank, world, cpu, dist.group.WORLD, declared, subject, {}, lambda: None)
            try:
                with suppress(Abandoned):
                    gate.run(context)
            except SubjectError as error:
                context.check.fail(error.stage, f"raised {error}")
            dist.all_gather_object(found, [finding.message for finding in context.check.findings])
            if messages := [message for of_rank in found for message in of_rank]:
                return messages[0]
            compared += context.check.elements
    assert compared
    return ""


def run_rank(rank, folder, asked):
    asked = {name: [gate] for name, (_, gate) in FAULTS.items()} | json.loads(asked)
    found = {name: first_finding(SUBJECTS[name], gates) for name, gates in asked.items()}
    if rank == 0:
        (folder / "found.json").write_text(json.dumps(found))
