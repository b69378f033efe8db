"""The real command, on real ranks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def box(name):
    return f"black_boxes.py:{name}"


def identify(*arguments):
    command = [sys.executable, ROOT / "run_gates.py", "identify", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_programs_are_found_whatever_is_declared_and_pairs_are_told_apart():
    subjects = ["all-to-all", "redundant-experts", "grouped-mm"]
    subjects += map(box, ["Unfused", "Tree", "BackwardsInLargeBatches", "NarrowOnOneRank", "RotatedChannels"])
    done = identify(*subjects, "--world", "2", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    found = {entry["subject"].split(":")[-1]: entry["arithmetic"] for entry in report["subjects"]}
    assert {name: (it["reductions"], it["as_declared"], it["varies_with"]) for name, it in found.items()} == {
        "all-to-all": (["canonical_v1"], True, []),
        "redundant-experts": (["canonical_v1"], True, []),
        "grouped-mm": (["fp32_products"], True, []),
        "RotatedChannels": (["fp32_products"], True, []),
        "Unfused": (["fp32_products"], False, []),
        "Tree": ([], None, []),
        "BackwardsInLargeBatches": ([], False, ["batch"]),
        "NarrowOnOneRank": ([], False, ["rank"]),
    }
    assert found["Tree"]["programs"] == []
    assert 0 < found["Tree"]["nearest"]["differing"] < found["Tree"]["elements"]

    pairs = {tuple(name.split(":")[-1] for name in pair["subjects"]): pair for pair in report["pairs"]}
    assert {names for names, pair in pairs.items() if pair["agree"]} == {
        ("all-to-all", "redundant-experts"),
        ("grouped-mm", "Unfused"),
        ("Unfused", "RotatedChannels"),
    }
    assert [it["stage"] for it in pairs["grouped-mm", "RotatedChannels"]["differences"]] == ["experts"]
    for names, slots, ranks, confirmed in (
        (("all-to-all", "Unfused"), 2, [0, 0], True),
        (("Unfused", "Tree"), 3, [0, 0], True),
        (("all-to-all", "NarrowOnOneRank"), 1, [0, 1], True),
        (("Unfused", "BackwardsInLargeBatches"), 3, [0, 0], False),
    ):
        smallest = pairs[names]["smallest"]
        assert (len(smallest["slots"]), smallest["confirmed"]) == (slots, confirmed), names
        assert [output["rank"] for output in smallest["outputs"]] == ranks
        assert len({output["number"]["bits"] for output in smallest["outputs"]}) == 2


def test_the_manual_shows_what_the_command_prints():
    command, *printed = (ROOT / "docs/identify.md").read_text().split("```console\n")[1].split("```")[0].splitlines()
    assert identify(*command.split()[4:]).stdout.splitlines() == printed


@pytest.mark.slow
def test_a_crash_and_a_hang_exit_1_and_spare_the_others():
    done = identify(box("Crashes"), box("Hangs"), box("Absent"), box("Unfused"), "--timeout", "5")
    assert done.returncode == 1
    for words in ("exited early", "hung", "not compared", "does NOT run the canonical_v1"):
        assert words in done.stdout


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ([box("Absent")], 3, "its library is not installed"),
        (["grouped-mm-wgrad"], 2, "nothing to identify"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_probed_says_why(arguments, code, words):
    done = identify(*arguments)
    assert (done.returncode, words in done.stdout + done.stderr) == (code, True)
