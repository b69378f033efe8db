"""The third-party results against the real libraries. `.ci/adapters` installs those, and turns this on."""

import os
import re
from contextlib import closing
from pathlib import Path

import pytest

from epgate.harness.identify.survey import survey
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.run.planner import Planner
from epgate.harness.run.request import Request
from epgate.harness.run.session import Session

pytestmark = pytest.mark.skipif("EPGATE_THIRD_PARTY" not in os.environ, reason="run by .ci/adapters")

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PAGE = (ROOT / "docs/results.md").read_text()


def table(heading):
    """The first table under a heading, as {first cell: {column: cell}}."""
    lines = re.search(rf"^### {heading}\n.*?((?:^\|[^\n]*\n)+)", PAGE, re.MULTILINE | re.DOTALL)[1].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.replace("`", "").split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


RESULTS = table("Verdicts")


@pytest.fixture(scope="module")
def cluster():
    """One host for all the runs. It imports the libraries once, where each rank would take seconds over them."""
    with closing(Cluster({**os.environ, "PYTHONPATH": str(HERE)})) as cluster:
        cluster.start_ranks(0, ["libraries"])
        yield cluster


def measure(cluster, folder, subject, **options):
    """The exit code, why each mode did not pass, and every result in the receipts."""
    session = Session(Request([subject], out=folder / "receipts", **options), cluster)
    for measured in session.plan():
        for mode in measured.plan.modes:
            measured.run(mode)
        measured.finish()
    report = session.conclude(complete=True)
    results = [result for receipt in report.receipts for result in receipt.results]
    return report.exit_code, [(result.gate, result.reason) for result in results if result.reason], results


@pytest.fixture(autouse=True)
def keep_the_key_out_of_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_arithmetic_and_pairs(cluster):
    pairs = table("Which pairs agree")
    report = survey(Planner(Request(list(pairs), [2])), cluster)
    assert report.exit_code == 0, report
    found = {entry.subject: entry.arithmetic for entry in report.subjects}
    for name, row in RESULTS.items():
        assert (found[name].reductions, found[name].as_declared) == ([row["Arithmetic"]], True), name
    for pair in report.pairs:
        (first, second), smallest = pair.subjects, pair.smallest
        assert smallest is None or smallest.confirmed
        cell = str(len(smallest.slots)) if smallest else "="
        assert list(pairs[second].values())[list(pairs).index(first)] == cell, pair


@pytest.mark.parametrize("subject", RESULTS)
def test_gates(subject, cluster, tmp_path):
    row = RESULTS[subject]
    code, printed, results = measure(cluster, tmp_path, subject, worlds=[2])
    if row["Kind"] != "experts":  # each rank costs as much again, so only the gates that two ranks tell little
        more = ["forward" if row["Kind"] == "layer" else "delivery", "subgroups"]
        assert measure(cluster, tmp_path, subject, worlds=[4], gates=more)[0] == 0
    documented = {
        (gate, routing)
        for gate, routings in re.findall(r"([\w-]+) \((.*?)\)", row["Gates that fail"])
        for routing in routings.split(", ")
    }
    assert {(result.gate, result.routing) for result in results if result.verdict == "failed"} == documented, printed
    assert code == (1 if documented else 0), printed
    left = [result for result in results if result.outcome == "not_measured" and result.gate != "subgroups"]
    assert all("declares" in result.reason for result in left), printed
    notes = {note for result in results for note in result.notes}
    assert any(note.startswith(f"{row['Library']}: ") for note in notes), notes
    assert sum(note.startswith("patch: ") for note in notes) == int(row["Patches"]), notes


def test_the_gates_catch_an_untranslated_id(cluster, tmp_path):
    subject = f"{HERE / 'untranslated.py'}:Untranslated"
    _, printed, results = measure(cluster, tmp_path, subject, gates=["forward"], routings=["balanced", "dropped-slots"])
    verdicts = {result.routing: result.verdict for result in results}
    assert verdicts == {"balanced": "passed", "dropped-slots": "failed"}, printed


def test_megatron_drops_what_it_declares(cluster, tmp_path):
    modes = {"gates": ["capacity", "gradients"], "routings": ["hot-expert"]}
    code, printed, results = measure(cluster, tmp_path, "megatron-capacity", worlds=[2], **modes)
    assert (code, [result.verdict for result in results]) == (0, ["passed"] * 2), printed
