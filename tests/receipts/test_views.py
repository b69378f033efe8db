"""`inspect`, `diff` and JUnit."""

from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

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


def row(text, gate):
    return next(line.split()[1:] for line in text.splitlines() if line.startswith(f"  {gate} "))


def test_the_matrix_shows_all_three_verdicts_and_what_was_never_run(project):
    project.measure(8, change={("delivery", "skewed"): FAIL, "gradients": SKIP})
    project.measure(8, only=lambda mode: mode.gate.name == "delivery")
    project.measure(16, only=lambda mode: mode.gate.name == "delivery")
    said = project.call(inspect, [project.out])
    assert said.code == 0
    assert row(said.text, "delivery") == ["FAILED", "1/9", "passed", "9/9"]
    assert row(said.text, "arithmetic") == ["passed", "1/1", "not", "measured", "1/1"]
    assert all(words in said.text for words in ("token 3 is wrong", "no GPU", "--gate delivery", "NOT checked"))
    report = project.call(inspect, [project.out], as_json=True).json
    assert (report["signatures_checked"], report["totals"]["failed"], len(report["receipts"])) == (False, 1, 3)


def test_an_interrupted_run_and_older_code_are_not_shown_as_passes_of_this_code(project):
    project.measure()
    (project.folder / "helper.py").write_text("SCALE = 2\n")
    project.measure(complete=False)
    text = project.call(inspect, [project.out]).text
    assert [line.split()[1] for line in text.splitlines() if line.startswith("  delivery")] == ["passed", "not"]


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
    receipt = project.receipt(change=change, subject={"name": HOSTILE})
    project.signing.write(receipt, project.out)
    (project.out / "<img src=x>\x1b\n::error::.json").touch()
    return receipt


def test_a_subjects_words_stay_text_in_a_terminal_and_a_log(project, hostile):
    project.measure(out=project.folder / "old", subject={"name": HOSTILE})
    for said in (project.call(inspect, [project.out]), project.verify(), project.call(diff, Path("old"), project.out)):
        assert "[red]a[/]" in said.text
        assert not set(said.text) & set("\x1b\x9b\x00\u202e")
        assert "##[" not in said.text
        assert not any(line.lstrip().startswith("::") for line in said.text.splitlines())


def test_a_subjects_words_stay_text_in_markdown(project, hostile):
    allowed = {"h2", "h3", "p", "strong", "blockquote", "ul", "li", "code", "pre", "class"}
    for said in (project.call(inspect, [project.out], as_markdown=True), project.verify(as_markdown=True)):
        html = MarkdownIt("commonmark").enable("table").render(said.text)
        assert tags(html) <= allowed | {"table", "thead", "tbody", "tr", "th", "td"}
        assert "&lt;script&gt;" in html


def test_the_page_is_self_contained_and_a_subjects_words_stay_text(project, hostile):
    project.call(inspect, [project.out], html=Path("out/page.html"))
    html = Path("out/page.html").read_text()
    assert not tags(html) & {"script", "img", "a", "link", "src", "href"}
    assert all(words in html for words in ("&lt;script&gt;", "NOT checked", "Rejected"))


def test_junit_is_well_formed_and_never_green_for_what_was_not_measured(project, hostile):
    write_junit([hostile, project.receipt(16, complete=False)], "reports/junit.xml")
    first, second = ElementTree.parse("reports/junit.xml").getroot()
    assert (first.get("tests"), first.get("failures"), first.get("errors")) == (str(len(hostile.results)), "2", "1")
    assert "<script>" in first.find(".//failure").text
    assert second.get("errors") == second.get("tests")


def test_diff_sorts_each_kind_of_change(project):
    old, new = project.folder / "old", project.folder / "new"
    project.measure(out=old, change={"shapes": SKIP})
    assert "No differences" in project.call(diff, old, old, check=True).text
    (project.folder / "helper.py").write_text("SCALE = 2\n")
    change = {("delivery", "skewed"): FAIL, ("gradients", "uneven"): {"output_sha256": "1" * 64}}
    project.measure(out=new, change=change, only=lambda mode: mode.gate.name != "arithmetic")
    report = project.call(diff, old, new, as_json=True).json
    parts = ("lost", "gained", "verdicts_changed", "outputs_changed")
    assert [[(c["gate"], c["routing"]) for c in report[part]] for part in parts] == [
        [("arithmetic", "balanced")],
        [("shapes", "balanced")],
        [("delivery", "skewed")],
        [("gradients", "uneven")],
    ]
    said = project.call(diff, old, new)
    assert (said.code, "delivery, passed -> FAILED: skewed" in said.text) == (0, True)
    assert (project.call(diff, old, new, check=True).code, project.call(diff, new, old, check=True).code) == (1, 3)


def test_outputs_of_another_seed_are_not_called_changed(project):
    old = project.measure()
    new = project.measure(seed=1, change={"delivery": {"output_sha256": "1" * 64}})
    report = project.call(diff, old, new, as_json=True).json
    assert (report["outputs_changed"], bool(report["outputs_not_compared"])) == ([], True)
