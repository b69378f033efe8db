"""Runs the gates of a router or block in this process, which is far quicker than starting a rank."""

import importlib
from contextlib import suppress

import torch

from epgate.gates.core.case import CaseBuilder
from epgate.gates.core.catalogue import modes
from epgate.gates.core.context import Abandoned, RankContext, SubjectError
from epgate.harness.ranks.conformance import declaration_of
from epgate.harness.run.recipes import recipes
from epgate.harness.run.request import Request
from epgate.subjects.protocols import REFUSALS, Geometry


def failures(subject, geometry, *gates, seed=0):
    """By gate and routing, the first thing that the named gates, or all, find wrong."""
    declared, found, compared = declaration_of(subject, {}).in_format(geometry.format), {}, 0
    for mode in modes(declared.kind, declared.limits.model_dump(), declared.features, "cpu"):
        if mode.barred_by or (gates and mode.gate.name not in gates):
            continue
        gate = importlib.import_module(f"epgate.gates.{mode.gate.module}")
        for number, case in enumerate(gate.cases(CaseBuilder(geometry, 1, "cpu", declared, mode.routing))):
            if declared.limits.excludes(case.geometry, None, "cpu"):
                continue
            context = RankContext(
                case, 1000 * seed + number, 0, 1, torch.device("cpu"), None, declared, subject, {}, lambda: None
            )
            try:
                with suppress(Abandoned):
                    gate.run(context)
            except SubjectError as error:
                context.check.fail(error.stage, f"raised {error}")
            compared += context.check.elements
            if context.check.findings:
                found[mode.gate.name, mode.routing] = f"{case.label}: {context.check.findings[0].message}"
                break
    assert compared or found
    return found


def followed(subject):
    """By family, each geometry of a run without a model that the subject's constructor takes."""
    found = {}
    for geometry, family in recipes(declaration_of(subject, {}), Geometry(128, 64, 8, 32, 24), None, Request()).items():
        with suppress(*REFUSALS):
            subject(geometry, torch.device("cpu"))
            found.setdefault(family, geometry)
    return found
