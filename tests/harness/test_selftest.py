"""selftest can itself fail."""

from contextlib import nullcontext

import pytest

from epgate.gates.core.catalogue import GATES
from epgate.harness.cli import main
from epgate.harness.commands import selftest
from epgate.harness.errors import UsageError
from epgate.harness.selftest.runner import SeededResult, SelfTest, idle_gates
from epgate.harness.selftest.seeded import SeededSubject, seeded_subjects


def test_every_fault_names_a_gate_and_says_what_it_does():
    faults = [seeded for seeded in seeded_subjects() if seeded.gate]
    assert len(faults) >= 40 and all(seeded.what for seeded in faults)
    assert {seeded.gate for seeded in faults} == {gate.name for gate in GATES}


@pytest.mark.slow
def test_a_missed_fault_and_a_false_alarm_both_fail(monkeypatch, capsys):
    mislabelled = [
        SeededSubject("combines", "TreeSum", "", "rerun"),
        SeededSubject("combine_arithmetic", "Bf16Weights", "", None),
    ]
    monkeypatch.setattr(selftest, "seeded_subjects", lambda: mislabelled)
    with pytest.raises(SystemExit) as leaving:
        main(["selftest", "--seeds", "1", "--gates-only"])
    text = capsys.readouterr().out
    assert leaving.value.code == 1 and "MISSED" in text and "FALSE ALARM" in text and "caught nothing" in text
    assert "would have caught" not in text


def test_a_catch_counts_only_for_the_gate_of_its_own_kind():
    caught = SeededResult(SeededSubject("m", "Fault", "", "shapes"), "transport", failed={"shapes": ""})
    idle = idle_gates([caught], "cpu")
    assert "shapes (transport)" not in idle and "shapes (redundant)" in idle


def test_a_run_that_is_cut_short_still_gives_its_reasons(monkeypatch, capsys):
    def results():
        yield SeededResult(SeededSubject("m", "Sound", "", None), "combine", 1, {"rerun": "the bytes differ"})
        raise UsageError("the next one does not fit")

    monkeypatch.setattr(SelfTest, "run", lambda self, subjects: nullcontext(results()))
    with pytest.raises(SystemExit) as leaving:
        main(["selftest"])
    text = capsys.readouterr().out
    assert leaving.value.code == 2 and "rerun, the bytes differ" in text and "The gates caught" not in text
