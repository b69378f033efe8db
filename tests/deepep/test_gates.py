"""The gates over every DeepEP adapter, on the imitation."""

from pathlib import Path

SOUND = ["Normal", "NormalFP8", "NormalUE8M0", "TokenRows", "Canonical"]
SOUND += ["LowLatency", "LowLatencyFP8", "LowLatencyPow2", "LowLatencyUE8M0"]
LOSSY = "LowLatencyLogFMT"


def test_all_pass_but_logfmt(measure):
    receipts = measure(
        1,
        subject=[f"{Path(__file__).with_name('imitated.py')}:{name}" for name in (*SOUND, LOSSY)],
        world=[2],
        model=["olmoe"],
        tokens=[6],
        gate=["delivery", "arithmetic", "scales"],
        routing=["balanced", "dropped-slots"],
        shrink=[0],
    )
    verdicts = {receipt.subject.code.entry: {result.outcome for result in receipt.results} for receipt in receipts}
    assert "failed" in verdicts.pop(LOSSY)
    assert verdicts == {name: {"passed"} for name in SOUND}


def test_a_shared_buffer_survives_injected_failures(measure):
    subjects = [
        f"{Path(__file__).with_name('imitated.py')}:{name}" for name in ("Canonical", "LowLatency", "V2Canonical")
    ]
    receipts = measure(0, subject=subjects, world=[2], model=["olmoe"], tokens=[2], gate=["lifetime"])
    assert [[(r.gate, r.cases) for r in receipt.results if r.cases] for receipt in receipts] == [[("lifetime", 3)]] * 3
