"""The receipts under examples/gpu, which a real GPU earned, against the policy beside each folder of them."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from epgate.gates.core.catalogue import ROUTINGS, modes
from epgate.harness.admission.judging import decide
from epgate.harness.admission.policy_file import read_policy
from epgate.harness.admission.receipt_files import read_receipts
from epgate.harness.provenance.freshness import Checkout
from epgate.harness.provenance.library_copies import LibraryCopies

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "gpu"
FOLDERS = sorted(path.parent.name for path in EXAMPLES.glob("*/receipts"))
TRAINERS = [("deepep-normal", 8), ("deepep-canonical", 8), ("all-to-all", 8), ("all-to-all", 16)]
TRAINERS += [(subject, world) for subject in ("deepep-v2", "deepep-v2-canonical") for world in (8, 16)]
# What the manual lists as passed for DeepSeek-V3 under every routing: subject, world, tokens a rank and gate.
LISTED = [
    *((*trainer, 4096, gate) for trainer in TRAINERS for gate in ("delivery", "gradients")),
    ("deepep-low-latency", 8, 128, "delivery"),
    ("bridge", 1, 4096, "forward"),
    ("deepep-bridge", 8, 24, "forward"),
    ("deepep-bridge", 8, 24, "gradients"),
]


def receipts_in(folder):
    receipt_files = read_receipts([EXAMPLES / folder / "receipts"], None)
    assert receipt_files.receipts and not receipt_files.rejected
    return receipt_files.receipts


def commit_of(folder):
    (commit,) = {receipt.git.commit for receipt in receipts_in(folder) if not receipt.git.dirty}
    return commit


def measured_code(folder, place):
    """Later commits may change it, and a source archive has no earlier one."""
    git, commit = shutil.which("git"), commit_of(folder)
    archive = git and subprocess.run([git, "-C", ROOT, "archive", commit, "epgate"], capture_output=True).stdout
    if not archive:
        pytest.skip(f"needs the commit {commit}")
    subprocess.run(["tar", "-x", "-C", place], input=archive, check=True)
    return place


def verify(folder, root, policy="policy.toml"):
    words = ["verify", EXAMPLES / folder / "receipts", "--policy", EXAMPLES / folder / policy, "--root", root]
    return subprocess.run([sys.executable, ROOT / "run_gates.py", *words], capture_output=True, text=True)


@pytest.mark.parametrize("folder", FOLDERS)
def test_taken_as_fresh_they_are_admitted(folder, monkeypatch):
    # This one runs in a shallow clone too.
    monkeypatch.setattr(Checkout, "_differences", lambda self, *more: iter(()))
    policy = read_policy(EXAMPLES / folder / "policy.toml")
    receipt_files = read_receipts([EXAMPLES / folder / "receipts"], list(policy.trusted.values()))
    assert receipt_files.opened and not receipt_files.rejected
    assert decide(policy, receipt_files).admitted


@pytest.mark.parametrize("folder", [folder for folder in FOLDERS if folder != "serving"])
def test_they_admit_the_commit_that_the_manual_names_until_it_is_edited(folder, tmp_path):
    (row,) = (line for line in (ROOT / "docs/gpus.md").read_text().splitlines() if line.startswith(f"| `{folder}`"))
    assert commit_of(folder)[:7] in row
    root = measured_code(folder, tmp_path)
    admitted = verify(folder, root)
    assert admitted.returncode == 0, admitted.stdout
    with (root / "epgate/subjects/kernels/arguments.py").open("a") as shared:
        shared.write("# edited\n")
    denied = verify(folder, root)
    assert denied.returncode == 3 and "arguments.py has changed" in denied.stdout


def test_but_for_their_libraries_the_serving_receipts_admit_their_commit_until_it_is_edited(tmp_path, monkeypatch):
    # vLLM and Liger import dozens of libraries, of which this environment has other versions.
    monkeypatch.setattr(LibraryCopies, "differences", lambda self, *more: iter(()))
    assert f"| {commit_of('serving')[:7]} |" in (ROOT / "docs/gpus.md").read_text()
    policy, root = read_policy(EXAMPLES / "serving/policy.toml"), measured_code("serving", tmp_path)
    receipt_files = read_receipts([EXAMPLES / "serving/receipts"], list(policy.trusted.values()))
    assert decide(policy, receipt_files, root).admitted
    with (root / "epgate/subjects/kernels/arguments.py").open("a") as shared:
        shared.write("# edited\n")
    assert {one.verdict for one in decide(policy, receipt_files, root).assessments} == {"not_measured"}


def test_one_gpu_does_not_admit_rdma(tmp_path):
    denied = verify("transports", measured_code("transports", tmp_path), "rdma.toml")
    assert denied.returncode == 3 and "Not measured at world 16" in denied.stdout
    assert "To measure it, under torchrun on several nodes:" in denied.stdout


def test_they_cover_every_routing_in_each_setting_that_the_manual_lists():
    passed = set()
    for receipt in (receipt for folder in FOLDERS for receipt in receipts_in(folder)):
        sizes = receipt.setting.geometry
        if receipt.complete and (sizes.hidden, sizes.experts, sizes.top_k) == (7168, 256, 8):
            setting = receipt.subject.name, receipt.setting.world, sizes.max_tokens
            passed |= {(*setting, one.gate, one.routing) for one in receipt.results if one.verdict == "passed"}
    assert passed >= {(*mode, routing) for mode in LISTED for routing in ROUTINGS}


@pytest.mark.parametrize("subject", ["deepep-v2", "deepep-v2-canonical"])
def test_deepep_v2_has_passed_every_mode_that_applies_to_it(subject):
    receipts = [one for one in receipts_in("deepep-v2") if one.subject.name == subject and one.complete]
    declared = receipts[0].subject
    applicable = modes(declared.kind, declared.limits, declared.features, "cuda")
    passed = {(one.gate, one.routing) for receipt in receipts for one in receipt.results if one.verdict == "passed"}
    assert passed == {(mode.gate.name, mode.routing) for mode in applicable if not mode.barred_by}
