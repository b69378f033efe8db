import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from safetensors import safe_open

import epgate

pytestmark = pytest.mark.slow

EVERY_OPTION = (
    "--subject subjects.py:Combine --option reverse=false --world 2 --gate row-order --routing skewed"
    " --routing loads.json --model tiny.json --device cpu --tokens 5 --seed 3 --soak 1 --timeout 300 --shrink 0"
    " --out out --key key --junit junit.xml"
)
TENSORS = {"ranks", "expert_ids", "weights", "x", "expert_outputs", "output_gradient", "row_gradients"}


def test_run_and_plan_take_every_option(command):
    Path("loads.json").write_text('{"logical_count": [[9, 1, 1, 1, 1, 1, 1, 1]]}')
    Path("key.pub").unlink()
    command(0, "keygen key")
    plan = json.loads(command(0, f"plan {EVERY_OPTION} --json"))
    assert plan["geometry"] == {"hidden": 16, "experts": 8, "top_k": 2, "intermediate": 8}
    assert (plan["max_tokens"], plan["device"], plan["seed"]) == (5, "cpu", 3)
    (job,) = plan["jobs"]
    assert (job["subject"], job["kind"], job["world"]) == ("subjects.py:Combine", "combine", 1)
    assert [(mode["gate"], mode["routing"], mode["not_measured"]) for mode in job["modes"]] == [
        ("row-order", "skewed", None),
        ("row-order", "loads.json", None),
    ]
    assert "PASSED" in command(0, EVERY_OPTION)
    assert len(list(ElementTree.parse("junit.xml").iter("testcase"))) == 2
    command(0, "inspect out --trust key.pub")


def test_the_exit_codes_of_run(command):
    fault = "--subject subjects.py:CombineNarrowsWeights --model tiny.json --gate row-order --routing skewed"
    text = command(1, f"run {fault}")
    assert "Rerun: epgate run" in text and "Replay: epgate replay" in text
    (saved,) = Path(".epgate/receipts/cases").glob("*.safetensors")
    with safe_open(saved, "pt") as file:
        assert set(file.keys()) >= TENSORS
    assert Path(".epgate/local.key.pub").exists()
    command(2, "run --world 65")
    command(3, "run --subject moonep --world 2 --gate plan --routing skewed")


def test_list_names_what_it_named(command):
    words = set(command(0, "list").replace("*", " ").split())
    assert not set(Path("names.txt").read_text().split()) - words


def test_identify(command):
    line = "identify subjects.py:Combine subjects.py:CombineNarrowsWeights --world 2 --model tiny.json --device cpu"
    found = json.loads(command(0, f"{line} --option reverse=false --timeout 300 --json"))
    assert found.keys() >= {"geometry", "world", "device", "notes", "subjects", "pairs"}
    sound, faulty = found["subjects"]
    assert sound.keys() >= {"subject", "kind", "declared", "status", "reason", "notes", "arithmetic"}
    assert sound["arithmetic"].keys() >= {"elements", "programs", "reductions", "varies_with", "nearest"}
    assert (sound["arithmetic"]["as_declared"], faulty["arithmetic"]["as_declared"]) == (True, False)
    (pair,) = found["pairs"]
    assert (pair["agree"], pair["compared"], pair["differences"][0]["stage"]) == (False, ["combine"], "combine")
    assert pair["smallest"].keys() >= {"column", "slots", "outputs", "confirmed"}
    assert pair["smallest"]["slots"][0].keys() >= {"slot", "expert", "weight", "term"}
    assert pair["smallest"]["outputs"][0]["number"].keys() >= {"bits", "value"}


def test_selftest(command):
    options = "--world 2 --device cpu --seed 1 --seeds 1 --timeout 300 --gates-only --markdown"
    assert "| ReversedSlots | combine |" in command(0, f"selftest --only ReversedSlots {options}")
    assert "--all" in command(0, "selftest --help")


def test_the_api_and_then_the_guard():
    Path("pyproject.toml").write_text('[tool.epgate]\nworld = 2\ntokens = 5\nshrink = 0\nout = "out"\n')
    subject = "transport.py:MyTransport"
    settings = {"gates": "delivery", "routings": ["skewed"], "options": {}, "model": "tiny.json", "device": "cpu"}
    report = epgate.run(subject, out=None, key=None, verbose=False, seed=1, soak=0, timeout=300, **settings)
    assert isinstance(report, epgate.Report) and (report.verdict, report.exit_code) == ("passed", 0)
    (receipt,), (path,) = report.receipts, report.paths
    (result,) = receipt.results
    assert (receipt.setting.world, receipt.setting.geometry.max_tokens, path.parent.name) == (2, 5, "out")
    assert (result.gate, result.routing, result.verdict, result.reason) == ("delivery", "skewed", "passed", None)
    rule = f'subject = "{subject}"\nworld = [2]\ngates = ["delivery"]\nrouting = ["skewed"]'
    Path("policy.toml").write_text(f'trust = [".epgate/local.key.pub"]\n[[require]]\n{rule}\n')
    mode = {"policy": "policy.toml", "receipts": "out", "device": "cpu", "model": "tiny.json", "tokens": 5, "world": 2}
    epgate.require_admitted(subject, backward=False, inactive_slots=False, **mode)
    with pytest.raises(epgate.UsageError):
        epgate.run(subject, worlds=0)


def test_the_pytest_plugin(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    Path("test_gates.py").write_text(
        "import epgate\n"
        'test_transport = epgate.gate_tests("transport.py:MyTransport", worlds=[2], gates="delivery", tokens=3)\n'
    )
    words = ["-p", "epgate.harness.pytest_plugin", "-rA", "-m", "epgate", "-k", "world2 and balanced"]
    words += ["--epgate-out", "out", "--epgate-key", "mine", "--epgate-skip-not-measured"]
    subprocess.run([sys.executable, "-m", "epgate", "keygen", "mine"], check=True)
    done = subprocess.run([sys.executable, "-m", "pytest", *words], capture_output=True, text=True)
    assert "PASSED test_gates.py::test_transport[world2-delivery-balanced]" in done.stdout, done.stdout + done.stderr
    assert done.returncode == 0 and len(list(Path("out").glob("*.json"))) == 1
