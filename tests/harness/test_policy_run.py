"""`run --policy`, runs that are cut off and go on, and `--fail-fast`."""

import json
import re
import signal
from collections import Counter
from xml.etree import ElementTree

import pytest

from epgate.harness.cli import main
from epgate.receipts import keys

# Without a token it does as the file `orders` says. That is read past the tracer, so it is no part of the code.
SUBJECT = """
import os, time
from epgate.subjects.transports.all_to_all import AllToAll


class Mine(AllToAll):
    def dispatch(self, x, expert_ids, weights):
        if not len(x):
            order = os.readlink("orders")
            if order == "raise":
                raise RuntimeError("no tokens")
            if order == "wait":
                os.mkdir("waiting")
                time.sleep(3600)
        return super().dispatch(x, expert_ids, weights)
"""
ROUTINGS = ["balanced", "skewed", "all-empty"]
RULE = f'world = 1\ngates = "delivery"\nrouting = {json.dumps(ROUTINGS)}'
WAIVER = '\n[[waive]]\nsubject = "mine.py:Mine"\ngate = "delivery"\nreason = "never idle"\nuntil = 2999-01-01'
POLICY = ["--policy", "policy.toml"]
RUN = ["run", *POLICY, "--key", "ci", "--shrink", "0"]
PLAIN = ["run", "--subject", "mine.py:Mine", "--world", "1", "--gate", "delivery", "--key", "ci", "--shrink", "0"]
PLAIN += [word for routing in ROUTINGS for word in ("--routing", routing)]
VERIFY = ["verify", ".epgate/receipts", *POLICY]


def require(project, rule):
    (project.folder / "policy.toml").write_text(f'trust = "ci.pub"\n[[require]]\nsubject = "mine.py:Mine"\n{rule}\n')


def order(project, what):
    (project.folder / "orders").unlink(missing_ok=True)
    (project.folder / "orders").symlink_to(what)


def measured(project):
    receipts = project.receipts()
    return Counter((one.setting.world, r.gate, r.routing) for one in receipts for r in one.results if one.measured(r))


@pytest.fixture(autouse=True)
def _project(project, monkeypatch, tmp_path_factory):
    for name in ("ci", "other"):
        for suffix, text in zip(("", ".pub"), keys.generate(), strict=True):
            (project.folder / f"{name}{suffix}").write_bytes(text)
    (project.folder / "mine.py").write_text(SUBJECT)
    require(project, RULE)
    order(project, "nothing")
    monkeypatch.chdir(project.folder)
    monkeypatch.delenv("EPGATE_KEY", raising=False)
    project.environment["EPGATE_CACHE"] = str(tmp_path_factory.getbasetemp() / "cache")
    monkeypatch.setenv("EPGATE_CACHE", project.environment["EPGATE_CACHE"])


@pytest.fixture
def here(capsys):
    """The command in this process, which has imported torch already."""

    def here(*words):
        with pytest.raises(SystemExit) as leaving:
            main(words)
        return leaving.value.code, "".join(capsys.readouterr())

    return here


def cut_off(project, words, how):
    order(project, "wait")
    running = project.start(*words)
    project.wait_until(lambda: running.poll() is not None or (project.folder / "waiting").exists())
    project.wait_until(lambda: running.poll() is not None or len(measured(project)) == 2)
    assert running.poll() is None, project.finish(running)
    running.send_signal(how)
    order(project, "nothing")
    return project.finish(running)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--key", "other"], "does not trust the key other"),
        ([], "Give --key ci."),
        (["--key", "ci", "--world", "2", "--device", "cpu"], "Leave out --world, --device"),
        (["--key", "ci", "--root", "nowhere"], "not a folder"),
        (["--key", "env:EPGATE_KEY"], "it is empty"),
    ],
)
def test_what_cannot_count_is_refused_before_anything_is_written(project, here, words, said):
    code, text = here("run", *POLICY, *words)
    assert code == 2 and said in text, text
    assert not (project.folder / ".epgate").exists()


@pytest.mark.slow
def test_a_killed_run_goes_on_and_then_has_nothing_to_do(project, here):
    cut_off(project, RUN, signal.SIGKILL)
    assert here(*VERIFY)[0] == 3
    assert [mode["routing"] for mode in project.receipts()[0].model_dump()["results"] if mode["kept"]] == ROUTINGS[:2]
    code, text = here(*RUN)
    assert code == 0 and "ADMITTED" in text, text
    assert measured(project) == {(1, "delivery", routing): 1 for routing in ROUTINGS}
    code, text = project(*RUN, launcher=["-X", "importtime"])
    assert code == 0 and "Nothing is left" in text
    assert {"typer", "torch"} & set(re.findall(r"^import time:.*\| +(\S+)$", text, re.MULTILINE)) == {"typer"}
    assert len(project.receipts()) == 2


@pytest.mark.slow
def test_a_run_without_a_policy_goes_on_too(project, here):
    code, text = cut_off(project, PLAIN, signal.SIGINT)
    assert code == 3 and len(project.receipts()) == 1, text
    code, text = project(*PLAIN)
    assert code == 0 and "Resuming: 2 modes" in text, text
    assert measured(project) == {(1, "delivery", routing): 1 for routing in ROUTINGS}
    assert here(*VERIFY)[0] == 0


@pytest.mark.slow
def test_fail_fast_stops_at_a_failure_but_not_at_a_waived_one(project, here):
    order(project, "raise")
    require(project, rule := 'world = 1\ngates = ["delivery", "gradients"]\nrouting = ["balanced", "all-empty"]')
    assert here(*RUN, "--fail-fast")[0] == 1
    assert set(measured(project)) == {(1, "delivery", "balanced"), (1, "delivery", "all-empty")}
    require(project, rule + WAIVER + WAIVER.replace("delivery", "gradients"))
    assert here(*VERIFY)[0] == 3
    code, text = here(*RUN, "--fail-fast", "--junit", "junit.xml")
    assert code == 0 and "never idle" in text, text
    assert list(measured(project).values()) == [1] * 4
    cases = ElementTree.parse("junit.xml").iter("testcase")
    assert [[child.tag for child in case] for case in cases] == [[], [], ["skipped"], ["skipped"]]


@pytest.mark.slow
def test_under_torchrun_it_measures_the_launched_world_and_then_lets_every_process_go(project, torchrun):
    launcher = [*torchrun, "--nproc-per-node=2"]
    require(project, 'world = 2\ngates = "delivery"\nrouting = "balanced"')
    for _ in range(2):
        code, text = project(*RUN, launcher=launcher)
        assert code == 0 and text.count("ADMITTED") == 1, text
        assert measured(project) == {(2, "delivery", "balanced"): 1}
