"""The receipts in examples/gpu, which a real GPU earned, against the two policies beside them."""

from pathlib import Path

from epgate.harness.admission.judging import decide
from epgate.harness.admission.policy_file import read_policy
from epgate.harness.admission.shelf import read_receipts
from epgate.harness.binding.freshness import Checkout

EXAMPLE = Path(__file__).parents[2] / "examples" / "gpu"


def decision_on(name):
    policy = read_policy(EXAMPLE / name)
    shelf = read_receipts([EXAMPLE / "receipts"], list(policy.trusted.values()))
    assert shelf.opened and not shelf.rejected
    return decide(policy, shelf)


def test_for_the_measured_code_they_admit_one_gpu_and_not_rdma(monkeypatch):
    # That code is an earlier commit, which a source archive does not have.
    monkeypatch.setattr(Checkout, "_differences", lambda self, code: (None, ()))
    assert decision_on("one-gpu.toml").admitted
    (finding,) = decision_on("rdma.toml").findings
    assert finding.verdict == "not_measured" and not finding.passed
    assert {gap.world for gap in finding.gaps} == {16}


def test_for_the_code_as_it_is_now_they_are_stale():
    decision = decision_on("one-gpu.toml")
    assert decision.verdict == "not_measured"
    assert all(finding.gaps and all("stale" in gap.why for gap in finding.gaps) for finding in decision.findings)
