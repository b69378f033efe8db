"""`epgate.run`."""

import pytest

import epgate

UNGUARDED = """
import epgate
class Mine: ...
epgate.run(Mine, worlds=1)
"""
INTERRUPTS = """
import os, signal, time
class Mine:
    kind = "combine"
    def __init__(self, geometry, device): ...
    def combine(self, rows, slot_to_row, weights):
        os.kill(int(os.environ["CALLER"]), signal.SIGINT)
        time.sleep(600)
if __name__ == "__main__":
    import epgate
    os.environ["CALLER"] = str(os.getpid())
    epgate.run(Mine, gates="row-order")
    print("carried on")
"""


@pytest.mark.slow
def test_the_manuals_example(user):
    user.copy_from_manual("measure.py")
    code, text = user.python("measure.py")
    assert (code, text.count("\n"), "2 delivery skewed passed" in text) == (0, 9, True), text
    assert len(user.receipts("receipts")) == 1


def test_a_failure_is_reported_and_the_projects_defaults_apply(user):
    user.copy_from_manual("pyproject.toml")
    with (user.folder / "my_transport.py").open("a") as file:
        file.write("    def combine(self, rows, handle):\n        return super().combine(rows * 2, handle)\n")
    report = epgate.run(gates=("arithmetic",), seed=3)
    (receipt,), (path,) = report.receipts, report.paths
    assert (report.verdict, report.exit_code, receipt.setting.world, receipt.seed) == ("failed", 1, 2, 3)
    assert (path.parent.name, path.is_file(), isinstance(report, epgate.Report)) == ("receipts", True, True)


@pytest.mark.slow
def test_a_script_that_holds_its_own_subject_does_not_start_itself_for_ever(user):
    user.write("script.py", UNGUARDED)
    code, text = user.python("script.py")
    assert (code, 'under `if __name__ == "__main__":`' in text) == (1, True), text


@pytest.mark.slow
def test_an_interrupt_reaches_the_caller_after_the_receipts_are_written(user):
    user.write("script.py", INTERRUPTS)
    _, text = user.python("script.py")
    assert ("KeyboardInterrupt" in text, "carried on" in text) == (True, False), text
    assert [receipt.complete for receipt in user.receipts()] == [False]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"worlds": True}, "whole number"),
        ({"worlds": [0]}, "from 1 to 64"),
        ({"gates": "delivry"}, "Did you mean 'delivery'"),
        ({"options": {"dtype": object()}}, "JSON"),
        ({"devise": "cpu"}, "did you mean 'device'"),
    ],
)
def test_bad_usage_is_raised(user, settings, message):
    with pytest.raises(epgate.UsageError, match=message):
        epgate.run("all-to-all", **settings)


def test_a_class_that_no_rank_could_import_is_refused(user):
    class Local: ...

    with pytest.raises(epgate.UsageError, match="top level of a file"):
        epgate.run(Local)
