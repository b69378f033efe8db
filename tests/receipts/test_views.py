"""`inspect` and JUnit, and that no view acts on a subject's words."""

import re
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from epgate.gates.core.catalogue import ROUTINGS
from epgate.harness.commands.diff import diff
from epgate.harness.commands.inspect import inspect
from epgate.harness.views.junit import write_junit

HOSTILE = (
    "<script>x</script><img src=x> [red]a[/] [l](j:x) | ```` $main \x1b[2J\x9b\x00\u202e\n::error::x\n```\n# h ##[x]"
)
FAIL = {"verdict": "failed", "reason": "token 3 is wrong", "rerun": "epgate run --gate delivery"}
SKIP = {"verdict": "not_measured", "reason": "no GPU"}


def tags(html):
    found = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.update([tag, *(name for name, _ in attributes)])
    parser.feed(html)
    return found


def row(text, start):
    return next(line.split(maxsplit=1)[1] for line in text.splitlines() if line.startswith(f"  {start} "))


def test_inspect_leads_with_the_verdict_and_shows_what_was_never_run(project):
    project.measure(8, change={("delivery", "skewed"): FAIL, "gradients": SKIP})
    project.measure(8, only=lambda mode: mode.gate.name == "delivery")
    project.measure(16, only=lambda mode: mode.gate.name == "delivery")
    said, others = project.call(inspect, [project.out]), len(project.receipt().results) - 9
    assert said.code == 0
    totals = f"1 mode FAILED, {others + 9} modes not measured and {others + 8} modes passed, in 3 receipts."
    assert said.text.splitlines()[0] == f"FAILED: {totals}"
    assert row(said.text, "16") == f"{others} modes not measured, 9 modes passed"
    assert "1 mode FAILED: delivery under skewed, at world 8" in said.text
    assert all(words in said.text for words in ("token 3 is wrong", "no GPU", "--gate delivery", "NOT checked"))
    full = project.call(inspect, [project.out], full=True).text
    assert re.split("   +", row(full, "delivery")) == ["1 mode FAILED, 8 modes passed", "9 modes passed"]
    report = project.call(inspect, [project.out], as_json=True).json
    assert (report["signatures_checked"], report["totals"]["failed"], len(report["receipts"])) == (False, 1, 3)


def test_an_interrupted_run_and_older_code_are_not_shown_as_passes_of_this_code(project):
    project.measure(git={"commit": "a" * 40, "dirty": False})
    (project.folder / "helper.py").write_text("SCALE = 2\n")
    project.measure(complete=False, git={"commit": "b" * 40, "dirty": True})
    text = project.call(inspect, [project.out]).text
    assert text.startswith("NOT MEASURED") and "passed" not in text
    new, old = (line for line in text.splitlines() if line.startswith("mine.py:Mine"))
    assert "version 2 of 2, commit bbbbbbbb with edits" in new and new.endswith("not measured")
    assert "version 1 of 2, commit aaaaaaaa," in old and old.endswith("stale")


def test_what_cannot_be_measured_takes_nothing_from_a_pass(project):
    project.measure(2, subject={"limits": {"backward": False}}, change={"subgroups": SKIP})
    text = project.call(inspect, [project.out]).text
    assert re.match(r"PASSED: \d+ modes passed, 12 modes past a declared limit and 1 mode unmeasured but not", text)
    assert "single ranks" in text


def test_one_fault_is_told_once(project):
    for world in (8, 16):
        reasons = {
            (gate, routing): FAIL | {"reason": f'case "{routing}": rank {world - at}, token {at}: 0x3f8{at} is wrong'}
            for gate in ("delivery", "gradients")
            for at, routing in enumerate(ROUTINGS)
        }
        project.measure(world, change=reasons | {"shapes": FAIL | {"reason": "it took a bad shape"}})
    for text in (
        project.call(inspect, [project.out]).text,
        project.call(inspect, [project.out], as_markdown=True, policy=project.policy("world = [8, 16]")).text,
        project.verify("world = [8, 16]").text,
    ):
        assert (text.count("is wrong"), text.count("it took a bad shape")) == (1, 1)
        assert "gradients" in text and "worlds 8 and 16" in text


@pytest.mark.parametrize(("gates", "first"), [('"delivery"', "ADMITTED"), ('"delivery", "shapes"', "DENIED")])
def test_with_a_policy_only_what_verify_lacks_is_called_not_measured(project, gates, first):
    project.measure(only=lambda mode: mode.gate.name == "delivery")
    rule = f"world = 8\ngates = [{gates}]"
    said = project.call(inspect, [project.out], policy=project.policy(rule))
    assert said.code == 0 and said.text.startswith(first)
    assert said.text.splitlines()[0] == project.verify(rule).text.splitlines()[0]
    modes = project.call(inspect, [project.out], policy=project.policy(rule), as_json=True).json["coverage"]
    assert {mode["gate"] for mode in modes if mode["state"] == "not_measured"} == {*re.findall("shapes", gates)}


def test_a_policy_without_its_code_still_gives_its_keys(project, tmp_path):
    project.measure()
    (tmp_path / "change").mkdir()
    for name in ("mine.py", "helper.py"):
        shutil.move(name, tmp_path / "change")
    said = project.call(inspect, [project.out], policy=project.policy())
    assert (said.code, "--root" in said.text, "ADMITTED" in said.text) == (0, True, False)
    assert (
        project.call(inspect, [project.out], policy=project.policy(), root=tmp_path / "change").text[:8] == "ADMITTED"
    )


def test_a_key_that_only_the_command_line_trusts_admits_nothing(project):
    project.measure(signing=project.key("other"))
    said = project.call(inspect, [project.out], policy=project.policy(), trust=[Path("other.key.pub")])
    assert said.text.startswith("DENIED")


def test_markdown_fits_in_a_comment(project):
    for number in range(12):
        project.measure(subject={"name": f"mine.py:Mine{number}"}, change={"delivery": FAIL | {"reason": "x" * 7000}})
    text = project.call(inspect, [project.out], as_markdown=True).text
    assert len(text) < 65_536 and text.startswith("## ❌ FAILED") and text.count("```") % 2 == 0
    assert "left out" in text.rstrip().splitlines()[-1]


def test_signatures_are_checked_on_request(project):
    assert project.call(inspect, [project.out]).code == 3
    project.measure()
    said = project.call(inspect, [project.out], policy=project.policy())
    assert (said.code, "NOT checked" in said.text) == (0, False)
    project.key("other")
    assert project.call(inspect, [project.out], trust=[Path("other.key.pub")]).code == 1


@pytest.fixture
def hostile(project):
    texts = dict.fromkeys(["reason", "rerun", "routing"], HOSTILE) | {"verdict": "failed", "notes": [HOSTILE]}
    change = {
        ("delivery", "skewed"): texts,
        "arithmetic": texts | {"gate": HOSTILE},
        "shapes": SKIP | {"reason": HOSTILE},
    }
    limits = {"widths": [HOSTILE], HOSTILE: HOSTILE}
    receipt = project.receipt(change=change, subject={"name": HOSTILE, "limits": limits}, setting={"gpu": HOSTILE})
    project.measure(out=project.folder / "old", subject={"name": HOSTILE})
    project.save(receipt, project.out)
    (project.out / "<img src=x>\x1b\n::error::.json").touch()
    return receipt


def test_a_subjects_words_stay_text_in_a_terminal_and_a_log(project, hostile):
    for said in (project.call(inspect, [project.out]), project.verify(), project.call(diff, Path("old"), project.out)):
        assert "[red]a[/]" in said.text
        assert not set(said.text) & set("\x1b\x9b\x00\u202e")
        assert "##[" not in said.text
        assert not any(line.lstrip().startswith("::") for line in said.text.splitlines())


def test_a_subjects_words_stay_text_in_markdown(project, hostile):
    allowed = {"h2", "h3", "h4", "details", "summary", "p", "strong", "blockquote", "ul", "li", "code", "pre", "class"}
    for said in (
        project.call(inspect, [project.out], as_markdown=True),
        project.verify(as_markdown=True),
        project.call(diff, Path("old"), project.out, as_markdown=True),
    ):
        html = MarkdownIt("commonmark").enable("table").render(said.text)
        assert tags(html) <= allowed | {"table", "thead", "tbody", "tr", "th", "td"}
        assert "&lt;script&gt;" in html


@pytest.mark.parametrize(
    ("command", "paths"), [(inspect, [[Path("receipts")]]), (diff, [Path("old"), Path("receipts")])]
)
def test_the_page_is_self_contained_and_a_subjects_words_stay_text(project, hostile, command, paths):
    project.call(command, *paths, html=Path("out/page.html"))
    html = Path("out/page.html").read_text()
    assert not tags(html) & {"script", "img", "a", "link", "src", "href"}
    assert all(words in html for words in ("&lt;script&gt;", "NOT checked", "REJECTED"))


def test_junit_is_well_formed_and_never_green_for_what_was_not_measured(project, hostile):
    write_junit([hostile, project.receipt(16, complete=False)], "reports/junit.xml")
    first, second = ElementTree.parse("reports/junit.xml").getroot()
    assert (first.get("tests"), first.get("failures"), first.get("errors")) == (str(len(hostile.results)), "2", "1")
    assert "<script>" in first.find(".//failure").text
    assert second.get("errors") == second.get("tests")
