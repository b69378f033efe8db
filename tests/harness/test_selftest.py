"""selftest can itself fail."""

import pytest

from epgate.gates.core.catalogue import GATES
from epgate.harness.cli import main
from epgate.harness.commands import selftest
from epgate.harness.selftest.runner import SeededResult, idle_gates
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
