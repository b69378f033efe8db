"""The commands from end to end, on real ranks."""

import errno
import json
import os
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from rich.console import Console
from safetensors.torch import save_file

import epgate
from epgate.gates.core.catalogue import ROUTINGS
from epgate.harness.cli import main
from epgate.harness.errors import UsageError
from epgate.harness.run.saved_case import read_case
from epgate.harness.views import progress
from epgate.receipts import keys

FIRST_FORMAT = Path(__file__).with_name("case-format-1.safetensors")
FAULTS = "epgate.subjects.faults"


@pytest.mark.slow
def test_the_example_transport_passes_every_gate_at_an_odd_world(project, root):
    code, text = project("run", "--subject", f"{root}/examples/own_transport.py:MyTransport", "--world", 3)
    assert code == 0, text
    (receipt,) = project.receipts()
    # Three ranks split into no groups but single ranks.
    assert [result.gate for result in receipt.results if result.outcome != "passed"] == ["subgroups"]
    assert [result.routing for result in receipt.results if result.gate == "delivery"] == list(ROUTINGS)
    assert sum(result.cases for result in receipt.results) >= 200
    assert (receipt.setting.world, receipt.setting.backend) == (3, "gloo")
    assert "git-ignored key" in text and "\x1b" not in text


@pytest.mark.slow
def test_a_planted_bug_is_named_shrunk_replayed_and_mended(project, root):
    sound, mine = (root / "examples/own_transport.py").read_text(), project.folder / "mine.py"
    mine.write_text(sound.replace("total = total + term", "total = (total + term).bfloat16().float()"))
    words = ["--world", "4", "--gate", "delivery", "--routing", "skewed", "--shrink", "120"]
    code, text = project("run", "--subject", "mine.py:MyTransport", *words)
    assert code == 1, text
    assert re.search(r"combine, rank \d: .* token \d+, column \d+, experts .*actual 0x\w{4} .*expected 0x\w{4}", text)
    assert "Rounding only" in text and "with 1 token on 1 rank" in text
    rerun, replay = (shlex.split(re.search(f"{name}: (.*)", text)[1])[2:] for name in ("Rerun", "Replay"))
    assert (read_case(project.folder / replay[1])[1]["expert_ids"] >= 0).sum() == 2
    assert project(*replay)[0] == 1
    mine.write_text(sound)
    assert (project(*replay)[0], project(*rerun)[0]) == (0, 0)


@pytest.mark.slow
def test_a_case_made_from_a_seed_shrinks_too(project):
    code, text = project(
        "--subject", f"{FAULTS}.transport_state:ReducedTwice", "--world", 4, "--gate", "swiglu", "--shrink", 120
    )
    assert code == 1 and "at most 1 token on each of 2 ranks" in text
    assert project(*shlex.split(re.search("Replay: (.*)", text)[1])[2:])[0] == 1


@pytest.mark.slow
def test_a_saved_case_of_the_first_format_replays(project):
    code, text = project("replay", FIRST_FORMAT)
    assert code == 1 and "canonical_v1 output at token 0" in text


def test_a_file_that_is_no_saved_case_is_refused(tmp_path):
    header, tensors = read_case(FIRST_FORMAT)
    path, metadata = tmp_path / "case.safetensors", {"epgate": header.model_dump_json()}
    for write, cause in (
        (lambda: path.write_bytes(FIRST_FORMAT.read_bytes()[:-1]), "cannot be read"),
        (lambda: save_file({"x": torch.ones(1)}, path), "no saved case"),
        (lambda: save_file({**tensors, "ranks": tensors["ranks"] + 9}, path, metadata), "damaged"),
    ):
        write()
        with pytest.raises(UsageError, match=cause):
            read_case(path)


@pytest.mark.slow
def test_bytes_that_follow_the_world_are_caught_between_worlds(project, root):
    by_rank = "returned.new_zeros(tokens, hidden).float().index_add(0, handle.routes[order] // top_k, products[order])"
    source = (root / "examples/own_transport.py").read_text().replace('reduction = "fp32_products"', "")
    order = "order = handle.routes.argsort(); homes = torch.repeat_interleave(torch.tensor(handle.send))"
    order += "; order = order[homes[order].argsort(stable=True)]"
    (project.folder / "mine.py").write_text(source.replace("return total.", f"{order}; return {by_rank}."))
    code, text = project(
        *["--subject", "mine.py:MyTransport", "--world", "2", "--world", "4", "--gate", "world-invariance"]
    )
    assert code == 1 and "differs from that at world 2" in text and "--world 2 --world 4 --gate" in text


@pytest.mark.slow
def test_what_is_past_a_limit_or_this_machine_is_not_measured(project):
    (project.folder / "mine.py").write_text(
        "from epgate.subjects.transports.all_to_all import AllToAll\n"
        "class Mine(AllToAll):\n"
        "    limits = {'backward': False, 'worlds': [1]}\n"
    )
    words = [
        "--subject",
        "mine.py:Mine",
        "--subject",
        "deepep-normal",
        "--world",
        "1",
        "--world",
        "2",
        "--routing",
        "all-empty",
    ]
    code, text = project(*words)
    assert code == 3, text
    verdicts = {
        (receipt.subject.name, receipt.setting.world, result.gate): result.verdict
        for receipt in project.receipts()
        for result in receipt.results
    }
    assert verdicts["mine.py:Mine", 1, "delivery"] == "passed"
    assert verdicts["mine.py:Mine", 1, "gradients"] == verdicts["mine.py:Mine", 2, "delivery"] == "not_measured"
    assert {verdict for key, verdict in verdicts.items() if key[0] == "deepep-normal"} == {"not_measured"}


def test_plan_gives_the_geometry_and_writes_nothing(project):
    code, text = project(*["plan", "--subject", "all-to-all", "--model", "qwen3.5-397b", "--json"])
    plan = json.loads(text)
    assert plan["geometry"] == {"hidden": 4096, "experts": 512, "top_k": 10, "intermediate": 1024}
    assert [job["world"] for job in plan["jobs"]] == [8, 16]
    assert code == 0 and not list(project.folder.iterdir())


@pytest.mark.slow
def test_list_says_what_can_run_here(project):
    code, text = project("list")
    assert code == 0 and re.search(r"all-to-all\* +transport +runs here on cpu", text)
    assert re.search(r"moonep .*cannot run here", text) and "starved-rank" in text and "deepseek-v3" in text


@pytest.mark.slow
def test_selftest_reports_beside_the_tolerance_tests(project):
    code, text = project("selftest", "--only", "ReversedSlots", "--only", "OneSlotDropped")
    assert code == 0, text
    assert re.search(r"ReversedSlots +combine +missed +missed +arithmetic", text)
    assert re.search(r"OneSlotDropped +combine +missed +caught +row-order", text)
    assert "would have caught 0, and allclose at 6e-2 1." in text


def test_each_size_gets_a_receipt_and_a_share_says_what_ran(project):
    (project.folder / "model.json").write_text('{"hidden": 32, "experts": 16, "top_k": 3, "intermediate": 16}')
    (project.folder / "trace.json").write_text('{"topk_ids": [[0, 1, 9], [2, 1, 15], [3, 0, 4]]}')
    words = "--subject grouped-mm --model model.json --share 8 --gate forward --routing trace.json"
    code, text = project(*words.split(), "--tokens", 1, "--tokens", 40)
    assert code == 0 and "grouped-mm, 40 tokens (tested 2 of 16 experts" in text, text
    small, large = sorted(project.receipts(), key=lambda receipt: receipt.setting.geometry.max_tokens)
    geometry, (result,) = large.setting.geometry, large.results
    assert (small.setting.geometry.max_tokens, geometry.max_tokens, geometry.experts, geometry.top_k) == (1, 40, 2, 2)
    assert large.setting.whole_geometry.experts == 16 and result.seconds > 0
    assert "repeated to fill batches of 40" in " ".join(result.notes)


@pytest.mark.parametrize("subject, code", [(f"{FAULTS}.combine_arithmetic:Bf16Weights", 1), ("canonical-combine", 3)])
def test_a_full_disk_hides_no_failure_and_passes_nothing(subject, code, tmp_path, monkeypatch, capsys):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.chdir(tmp_path)
    (tmp_path / "key").write_bytes(keys.generate()[0])
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SystemExit) as leaving:
        main(f"--subject {subject} --gate row-order --routing skewed --key key --shrink 0".split())
    text = capsys.readouterr().out
    assert leaving.value.code == code and "NOT SAVED: 1 of 1 receipts" in text and "No space left" in text
    assert ("Rerun:" in text and "`verify` does not know of this failure" in text) == (code == 1)


def test_a_log_shows_progress_and_the_time_left(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    epgate.run("canonical-combine", gates="row-order", routings="skewed", verbose=True)
    lines = re.findall(r"canonical-combine: (\d+) of (\d+) cases; the run has about (\S+) s", capsys.readouterr().out)
    assert [int(done) for done, _, _ in lines] == list(range(2, int(lines[0][1]) + 1)) and lines[-1][2] == "0.0"


def test_a_long_first_compile_is_not_taken_for_the_pace_of_the_cases(monkeypatch, capsys):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    monkeypatch.setattr(progress, "_weight", lambda plan, case: 1)
    plan = SimpleNamespace(title="mine", case_count=12, modes=[SimpleNamespace(cases=[None] * 12)])
    with progress.RunProgress([plan], Console(width=100)).of(plan) as advance:
        for clock.now in (200, 203):
            advance(None)
    assert capsys.readouterr().out.startswith("mine: 1 of 12 cases\nmine: 2 of 12 cases; the run has about 30 s left\n")


PICKY = """
from epgate.subjects.faults.transports import Transport
from epgate.subjects.protocols import BadOption

class Picky(Transport):
    def __init__(self, group, geometry, device, link):
        raise BadOption(f"there is no link {link}")
"""


@pytest.mark.slow
def test_options_that_a_constructor_cannot_run_with_are_bad_usage_and_no_failure(project):
    (project.folder / "picky.py").write_text(PICKY)
    code, text = project("run", "--subject", "picky.py:Picky", "--world", 2, "--gate", "delivery", "--option", "link=x")
    assert code == 2 and "Bad --option for picky.py:Picky: there is no link x" in text, text
    assert {result.verdict for receipt in project.receipts() for result in receipt.results} <= {"not_measured"}
