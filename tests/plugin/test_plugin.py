"""Gates as collected tests."""

import re

import pytest

FLAWED = """
import os, time

import epgate, pytest
from epgate.subjects import lifetime
from epgate.subjects.transports.all_to_all import AllToAll
from scales import WRONG


class Wrong(AllToAll):
    def combine(self, rows, handle):
        return super().combine(rows * WRONG, handle)


class Hangs(AllToAll):
    def combine(self, rows, handle):
        time.sleep(600)


class Unavailable(AllToAll):
    @staticmethod
    def unavailable(device, world, geometry):
        return "the fabric is missing"


class ForwardOnly(AllToAll):
    limits = {"backward": False}


class DiesAtTheEnd(AllToAll):
    def combine(self, rows, handle):
        lifetime.run_cleanups = lambda: os._exit(0)
        return super().combine(rows, handle)


ONE = {"worlds": 2, "gates": "delivery", "routings": "balanced"}
test_wrong = epgate.gate_tests(Wrong, **ONE)
test_hangs = epgate.gate_tests(Hangs, **ONE, timeout=1)
test_unavailable = epgate.gate_tests(Unavailable, **ONE)
test_forward = epgate.gate_tests(ForwardOnly, worlds=2, routings="idle-rank")
test_end = epgate.gate_tests(DiesAtTheEnd, **ONE)
test_import = epgate.gate_tests("exits.py:Gone", **ONE)
test_marked = pytest.mark.skip(reason="not today")(epgate.gate_tests("all-to-all", **ONE))
"""
WORLD_DEPENDENT = """
import torch
from epgate.subjects.transports.all_to_all import AllToAll


class Mine(AllToAll):
    reduction = "any_order"

    def dispatch(self, x, expert_ids, weights):
        rounded = weights.bfloat16().float() if torch.distributed.get_world_size() == 2 else weights
        return super().dispatch(x, expert_ids, rounded)
"""


def outcomes(text):
    return {name: word for word, name in re.findall(r"^(PASSED|FAILED|ERROR) \S+::(\S+)", text, re.MULTILINE)}


def test_the_manuals_example_reuses_ranks_and_measures_only_what_is_selected(user):
    user.copy_from_manual("test_gates.py")
    code, text = user.pytest("-k", "world2 and delivery", "-m", "epgate")
    assert code == 0, text
    assert (len(outcomes(text)), outcomes(text)["test_transport[world2-delivery-skewed]"]) == (9, "PASSED")
    assert "epgate: 1 receipt in" in text and re.search(
        r"epgate: NOT MEASURED: \d+ modes not measured.* 9 modes passed", text
    )
    # Once to read its declaration, and once in each rank.
    assert (user.folder / "imports.log").read_text().split() == ["None", "2", "2"]
    (receipt,) = user.receipts()
    assert {result.gate for result in receipt.results if result.cases} == {"delivery"}
    rules = ('world = 2\ngates = "delivery"', "world = 2", 'world = 4\ngates = "delivery"')
    assert [user.verify(rule)[0] for rule in rules] == [0, 3, 3]


@pytest.mark.slow
def test_the_receipts_of_workers_add_up_to_an_admission(user):
    gates = '["delivery", "gradients", "sequence"]'
    user.write("tests/test_it.py", f'import epgate\ntest_it = epgate.gate_tests("all-to-all", worlds=2, gates={gates})')
    code, text = user.pytest("-p", "xdist.plugin", "-n", "2")
    assert (code, "epgate: 2 receipts in" in text) == (0, True), text
    code, text = user.verify(f"world = 2\ngates = {gates}", "all-to-all")
    assert code == 0, text
    next((user.folder / ".epgate/receipts").iterdir()).unlink()
    assert user.verify(f"world = 2\ngates = {gates}", "all-to-all")[0] == 3


@pytest.mark.slow
def test_worlds_that_ran_on_different_workers_are_still_compared(user):
    user.write("mine.py", WORLD_DEPENDENT)
    settings = 'worlds=[1, 2], gates="world-invariance"'
    user.write("test_it.py", f'import epgate\ntest_it = epgate.gate_tests("mine.py:Mine", {settings})')
    code, text = user.pytest("-p", "xdist.plugin", "-n", "2")
    assert (code, "2 passed" in text, "other bytes at worlds 1 and 2" in text) == (1, True, True), text
    assert user.verify('world = [1, 2]\ngates = "world-invariance"', "mine.py:Mine")[0] == 1


@pytest.mark.slow
def test_each_way_to_go_wrong_lands_on_its_own_test(user):
    user.write("pytest.ini", "[pytest]\npythonpath = src")
    user.write("src/scales.py", "WRONG = 2")
    user.write("tests/exits.py", "import os\nos._exit(0)")
    user.write("tests/test_flawed.py", FLAWED)
    code, text = user.pytest("-k", "not swiglu and not rerun", "--epgate-out", "out")
    assert code == 1
    assert outcomes(text) == {
        "test_wrong[world2-delivery-balanced]": "FAILED",
        "test_hangs[world2-delivery-balanced]": "FAILED",
        "test_unavailable[world2-delivery-balanced]": "FAILED",
        "test_forward[world2-delivery-idle-rank]": "PASSED",
        "test_end[world2-delivery-balanced]": "ERROR",
        "test_import[world2-load]": "FAILED",
    }, text
    for words in (
        "Rerun: epgate run --subject tests/test_flawed.py:Wrong --world 2 --gate delivery",
        "NOT MEASURED: the fabric is missing",
        "declares backward = False",
        "at teardown",
        "not today",
    ):
        assert words in text
    failed = {r.subject.code.entry for r in user.receipts("out") if any(x.verdict == "failed" for x in r.results)}
    assert failed == {"Wrong", "Hangs", "DiesAtTheEnd", "Gone"}


@pytest.mark.slow
def test_not_measured_can_be_a_skip_and_an_interrupted_session_admits_nothing(user):
    user.write(
        "test_it.py",
        """
import epgate
test_absent = epgate.gate_tests("my_transport.py:MyTransport", worlds=2, gates="arithmetic", device="cuda")
test_it = epgate.gate_tests("my_transport.py:MyTransport", worlds=2, gates="delivery", routings="balanced")
def test_interrupt():
    raise KeyboardInterrupt
""",
    )
    user.write("conftest.py", "import os\nos.environ['CUDA_VISIBLE_DEVICES'] = ''")
    code, text = user.pytest("--epgate-skip-not-measured")
    assert (code, "1 passed, 1 skipped" in text, "no CUDA device" in text) == (2, True, True), text
    code, text = user.verify('world = 2\ngates = "delivery"\nrouting = "balanced"')
    assert (code, "interrupted" in text) == (3, True)


@pytest.mark.slow
def test_a_gate_that_another_plugin_cuts_short_spoils_no_later_verdict(user):
    user.write(
        "slow.py",
        """
import os, signal, time
from my_transport import MyTransport
class Slow(MyTransport):
    def combine(self, rows, handle):
        os.kill(int(os.environ["PYTEST_PID"]), signal.SIGALRM)
        time.sleep(600)
""",
    )
    user.write(
        "test_it.py",
        """
import os, signal, epgate, pytest
os.environ["PYTEST_PID"] = str(os.getpid())
signal.signal(signal.SIGALRM, lambda *_: pytest.fail("Timeout"))
test_it = epgate.gate_tests("slow.py:Slow", worlds=1, gates="delivery", routings=["balanced", "skewed"])
""",
    )
    code, text = user.pytest("--epgate-skip-not-measured")
    assert (code, "2 failed" in text, "cut short" in text) == (1, True, True), text
    assert [receipt.complete for receipt in user.receipts()] == [False]


@pytest.mark.slow
def test_a_mistake_is_a_collection_error_that_says_what_to_change(user):
    user.write("broken.py", "import no_such_library")
    user.write("bare.py", "class Bare:\n    kind = 'combine'\n    def __init__(self, geometry, device): ...")
    mistakes = {
        '"broken.py:Broken"': "Mend or install what this names",
        '"bare.py:Bare"': "add combine(self, rows, slot_to_row, weights)",
        '"all-to-all", wrolds=2': "did you mean 'worlds'",
        '"all-to-all", out="x"': "--epgate-out",
        "object()": "class or its name",
    }
    for number, arguments in enumerate(mistakes):
        user.write(f"test_{number}.py", f"import epgate\ntest_it = epgate.gate_tests({arguments})")
    code, text = user.pytest()
    assert (code, [words for words in mistakes.values() if words not in text]) == (2, []), text


def test_without_the_plugin_the_gates_do_not_vanish(user):
    user.copy_from_manual("test_gates.py")
    code, text = user.python("-m", "pytest")
    assert (code, "plugin is not loaded" in text) == (1, True)


def test_the_plugin_loads_nothing_in_a_project_that_does_not_use_it(user):
    heavy = "('epgate.', 'torch', 'numpy', 'pydantic', 'rich', 'typer')"
    user.write(
        "test_it.py", f"import sys\ndef test_it(): print(sorted(m for m in sys.modules if m.startswith({heavy})))"
    )
    code, text = user.pytest()
    assert (code, "['epgate.harness', 'epgate.harness.pytest_plugin']" in text) == (0, True), text
    assert not (user.folder / ".epgate").exists()
