"""The third-party results against the real libraries. `.ci/adapters` installs those, and turns this on."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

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


def epgate(*arguments):
    command = [sys.executable, ROOT / "run_gates.py", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def measure(folder, *arguments):
    """The exit code, what it printed, and every result in the receipts."""
    from epgate.harness.admission.receipt_files import read_receipts

    epgate("keygen", folder / "key")
    done = epgate("run", *arguments, "--shrink", 0, "--key", folder / "key", "--out", folder / "receipts")
    receipts = read_receipts([folder / "receipts"], None).receipts
    return done.returncode, done.stdout + done.stderr, [result for receipt in receipts for result in receipt.results]


def test_arithmetic_and_pairs():
    pairs = table("Which pairs agree")
    done = epgate("identify", *pairs, "--world", 2, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    found = {entry["subject"]: entry["arithmetic"] for entry in report["subjects"]}
    for name, row in RESULTS.items():
        assert (found[name]["reductions"], found[name]["as_declared"]) == ([row["Arithmetic"]], True), name
    for pair in report["pairs"]:
        (first, second), smallest = pair["subjects"], pair["smallest"]
        assert smallest is None or smallest["confirmed"]
        cell = str(len(smallest["slots"])) if smallest else "="
        assert list(pairs[second].values())[list(pairs).index(first)] == cell, pair


@pytest.mark.parametrize("subject", RESULTS)
def test_gates(subject, tmp_path):
    row = RESULTS[subject]
    # An `experts` subject is on ranks only for the training gate.
    code, printed, results = measure(tmp_path, "--subject", subject, "--world", 2 if row["Kind"] == "experts" else 8)
    documented = {
        (gate, routing)
        for gate, routings in re.findall(r"([\w-]+) \((.*?)\)", row["Gates that fail"])
        for routing in routings.split(", ")
    }
    assert {(result.gate, result.routing) for result in results if result.verdict == "failed"} == documented, printed
    assert code == (1 if documented else 0), printed
    assert all("declares" in result.reason for result in results if result.outcome == "not_measured"), printed
    notes = {note for result in results for note in result.notes}
    assert any(note.startswith(f"{row['Library']}: ") for note in notes), notes
    assert sum(note.startswith("patch: ") for note in notes) == int(row["Patches"]), notes


def test_the_gates_catch_an_untranslated_id(tmp_path):
    subject = f"{HERE / 'untranslated.py'}:Untranslated"
    routings = ["--routing", "balanced", "--routing", "dropped-slots"]
    _, printed, results = measure(tmp_path, "--subject", subject, "--gate", "forward", *routings)
    verdicts = {result.routing: result.verdict for result in results}
    assert verdicts == {"balanced": "passed", "dropped-slots": "failed"}, printed
