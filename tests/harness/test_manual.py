"""The manual's examples run, and its links and tables match the product."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from epgate.gates.core.case import CaseBuilder
from epgate.gates.core.catalogue import FEATURES, GATES, ROUTINGS
from epgate.gates.core.context import RankContext
from epgate.subjects.declaration import Declaration, Limits
from epgate.subjects.kernels.subject import CanonicalCombine
from epgate.subjects.protocols import Geometry

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["bridge.md", "kernels.md"])
def test_the_first_example_gives_gradients(page):
    exec(blocks(page, "python")[0], names := {})
    leaves = [value for value in names.values() if torch.is_tensor(value) and value.is_leaf and value.requires_grad]
    assert leaves and all(getattr(leaf, "main_grad", leaf.grad).any() for leaf in leaves)


def steps_of(page):
    return "".join(blocks(page, "console")).split("$ ")[1:]


def test_the_readme_shows_the_start_of_the_walk():
    assert steps_of("../README.md") == steps_of("own-subject.md")[:2]


@pytest.mark.slow
def test_the_walk_from_a_subject_to_its_admission(project):
    steps = steps_of("own-subject.md")
    assert len(steps) >= 7
    environment = {**project.environment, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for step in steps:
        command, *shown = step.splitlines()
        command += " --shrink 120" if "epgate run" in command else ""  # the same result on a busy machine
        done = subprocess.run(command, shell=True, cwd=project.folder, env=environment, capture_output=True, text=True)
        assert done.returncode == any(line.startswith("FAILED") for line in shown), done.stdout + done.stderr
        for line in shown:
            assert line in done.stdout, command


def test_the_example_gate():
    gate, geometry, declared = {}, Geometry(16, 8, 3, 8, 5), Declaration(kind="combine", reduction="canonical_v1")
    exec(blocks("architecture.md", "python")[0], gate)
    (case,) = gate["cases"](CaseBuilder(geometry, 1, "cpu", declared, "balanced"))
    trial = RankContext(case, 0, 0, 1, torch.device("cpu"), None, declared, CanonicalCombine, {}, lambda: None)
    gate["run"](trial)
    assert trial.check.elements and not trial.check.findings


def test_every_gate_routing_limit_and_feature_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    names = {*(gate.name for gate in GATES), *ROUTINGS, *Limits.model_fields, *FEATURES}
    assert not [name for name in names if not re.search(f'[`"]{name}[`":]', manual)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
