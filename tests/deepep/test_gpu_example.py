"""The receipts in examples/gpu, which a real GPU earned, against the two policies beside them."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from epgate.gates.core.catalogue import ROUTINGS
from epgate.harness.admission.judging import decide
from epgate.harness.admission.policy_file import read_policy
from epgate.harness.admission.receipt_files import read_receipts
from epgate.harness.provenance.freshness import Checkout

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "gpu"


@pytest.fixture(scope="module")
def receipts():
    receipt_files = read_receipts([EXAMPLE / "receipts"], None)
    assert not receipt_files.rejected
    return receipt_files.receipts


@pytest.fixture
def measured(receipts, tmp_path):
    """The code that was measured. Later commits may change it, and a source archive has no earlier one."""
    (commit,) = {receipt.git.commit for receipt in receipts}
    git = shutil.which("git")
    archive = git and subprocess.run([git, "-C", ROOT, "archive", commit, "epgate"], capture_output=True).stdout
    if not archive:
        pytest.skip(f"needs the commit {commit}")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive, check=True)
    return tmp_path


def verify(policy, root):
    words = ["verify", EXAMPLE / "receipts", "--policy", EXAMPLE / policy, "--root", root]
    return subprocess.run([sys.executable, ROOT / "run_gates.py", *words], capture_output=True, text=True)


def decision_on(name):
    policy = read_policy(EXAMPLE / name)
    receipt_files = read_receipts([EXAMPLE / "receipts"], list(policy.trusted.values()))
    assert receipt_files.opened and not receipt_files.rejected
    return decide(policy, receipt_files)


def test_taken_as_fresh_they_admit_one_gpu_and_not_rdma(monkeypatch):
    # This one runs in a shallow clone too.
    monkeypatch.setattr(Checkout, "_differences", lambda self, *more: iter(()))
    assert decision_on("one-gpu.toml").admitted
    (finding,) = decision_on("rdma.toml").assessments
    assert finding.verdict == "not_measured" and not finding.passed
    assert {gap.world for gap in finding.gaps} == {16}


def test_they_admit_the_measured_code_on_one_gpu_until_it_is_edited(measured):
    assert verify("one-gpu.toml", measured).returncode == 0
    with (measured / "epgate/subjects/kernels/combine_triton.py").open("a") as kernel:
        kernel.write("# edited\n")
    denied = verify("one-gpu.toml", measured)
    assert denied.returncode == 3 and "combine_triton.py has changed" in denied.stdout


def test_they_do_not_admit_rdma(measured):
    denied = verify("rdma.toml", measured)
    assert denied.returncode == 3 and "Not measured at world 16" in denied.stdout
    assert "To measure it, under torchrun on several nodes:" in denied.stdout


def test_they_cover_every_routing_in_each_setting_that_the_manual_lists(receipts):
    passed = set()
    for receipt in receipts:
        sizes = receipt.setting.geometry
        assert receipt.complete and (sizes.hidden, sizes.experts, sizes.top_k) == (7168, 256, 8)
        setting = receipt.subject.name, receipt.setting.world, sizes.max_tokens
        passed |= {(*setting, one.gate, one.routing) for one in receipt.results if one.verdict == "passed"}
    trainers = [("all-to-all", 8), ("all-to-all", 16), ("deepep-normal", 8), ("deepep-canonical", 8)]
    listed = [(*trainer, 4096, gate) for trainer in trainers for gate in ("delivery", "gradients")]
    listed += [("deepep-low-latency", 8, 128, "delivery"), ("bridge", 1, 4096, "forward")]
    assert passed == {(*mode, routing) for mode in listed for routing in ROUTINGS}
