"""Through the real command."""

from pathlib import Path

HERE = Path(__file__).parent


def verdicts(receipt):
    return {(result.gate, result.outcome) for result in receipt.results}


def test_the_moonep_adapter_passes_over_both_generations_of_the_imitation(measure):
    gates = ["slots", "gradients", "swiglu", "lifetime"]
    subjects = [f"{HERE}/moon_imitation.py:{name}" for name in ("First", "Second")]
    routings = ["balanced", "skewed", "idle-rank", "starved-rank"]
    receipts = measure(0, subject=subjects, world=[2], gate=gates, routing=routings, tokens=[6])
    assert [verdicts(receipt) for receipt in receipts] == [{(gate, "passed") for gate in gates}] * 2


def test_registered_buffers_are_gated_and_go_before_the_process_group(measure):
    subjects = [f"{HERE}/staged.py:{name}" for name in ("Private", "Shared", "Stuck")]
    receipts = measure(1, subject=subjects, world=[2], gate=["lifetime", "shapes"])
    private, shared, stuck = sorted(receipts, key=lambda receipt: receipt.subject.name)
    assert verdicts(private) == verdicts(shared) == {("lifetime", "passed"), ("shapes", "passed")}
    assert [result.outcome for result in stuck.results if "group still up" in (result.reason or "")] == ["failed"]


def test_a_run_that_can_use_no_slot_does_not_pass(measure):
    receipts = measure(3, subject=["redundant-experts", "moonep"], world=[1], gate=["slots"], routing=["skewed"])
    reasons = {receipt.subject.name: result.reason for receipt in receipts for result in receipt.results}
    assert "no slot was used" in reasons["redundant-experts"]
    assert "NVLink with multicast" in reasons["moonep"]


def test_a_load_table(measure, load_table):
    (receipt,) = measure(0, subject=["redundant-experts"], world=[8], gate=["plan", "slots"], routing=[load_table])
    assert verdicts(receipt) == {("plan", "passed"), ("slots", "passed")}
    assert all(result.routing_sha256 for result in receipt.results)
