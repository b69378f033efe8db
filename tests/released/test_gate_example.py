"""The release's "Add a gate" example, added to a copy of the package as its manual says."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import epgate

GATE = """
from dataclasses import replace

from epgate.gates.batch import routes_of, sharp_batch
from epgate.gates.round_trip import round_trip


def cases(setting):
    yield setting.case("descending ids")


def run(trial):
    routes = routes_of(trial.scene)
    ids = routes.ids.copy()
    ids[:, ::-1].sort(axis=1)
    round_trip(trial, sharp_batch(trial.scene, replace(routes, ids=ids)))
    trial.check.that("combine", trial.call("combine", abs, -1) == 1, "trial.call lost its result")
"""
LINE = '\nGATES.append(Gate("reversed-ids", ("transport", "combine"), "reversed_ids", "Any order?", ("balanced",)))\n'


@pytest.mark.slow
def test_it_passes_sound_subjects_and_fails_faulty_ones():
    gates = shutil.copytree(Path(epgate.__file__).parent, Path("epgate")) / "gates"
    (gates / "reversed_ids.py").write_text(GATE)
    with next(gates.rglob("catalogue.py")).open("a") as catalogue:
        catalogue.write(LINE)
    names = ["Transport", "Combine", "TransportNarrowsWeights", "CombineNarrowsWeights"]
    words = ["--gate=reversed-ids", "--world=2", "--shrink=0", *(f"--subject=subjects.py:{name}" for name in names)]
    done = subprocess.run([sys.executable, "-m", "epgate", "run", *words], capture_output=True, text=True)
    assert done.returncode == 1 and "NOT MEASURED" not in done.stdout, done.stdout + done.stderr
    failed = [line.split()[1].strip(",:") for line in done.stdout.splitlines() if line.startswith("FAILED subjects")]
    assert sorted(failed) == ["subjects.py:CombineNarrowsWeights", "subjects.py:TransportNarrowsWeights"]
