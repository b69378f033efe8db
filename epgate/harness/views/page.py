"""`inspect` as one HTML page that loads nothing and runs nothing."""

from importlib import resources
from string import Template
from xml.etree.ElementTree import Element, SubElement, tostring

from epgate.harness.views.summary import Matrix, Summary
from epgate.harness.views.text import WORDS, inert


def render(summary: Summary) -> str:
    # Built as a tree, so that there is no place where text could be taken for markup.
    main = Element("main")
    _add(main, "h1", "epgate receipts")
    _add(main, "p", summary.headline)
    _add(
        main, "p", summary.caveat.replace("`", ""), "banner" if summary.receipt_files.checked else "banner not_measured"
    )
    for file, reason in summary.receipt_files.rejected:
        _add(main, "p", f"Rejected {file}: {reason}", "banner failed")
    for matrix in summary.matrices:
        _section(_add(main, "section"), matrix)
    frame = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return Template(frame).substitute(main=tostring(main, encoding="us-ascii", method="html").decode())


def _section(section: Element, matrix: Matrix) -> None:
    _add(_add(section, "h2", f"{matrix.subject} "), "span", WORDS[matrix.verdict], f"tag {matrix.verdict}")
    facts = _add(section, "dl")
    for name, value in (("Setting", matrix.setting), *matrix.facts()):
        _add(facts, "dt", name)
        _add(facts, "dd", value)
    table = _table(section, ["Gate", *(f"World {world}" for world in matrix.worlds)])
    for gate, boxes in matrix.rows().items():
        row = _add(table, "tr")
        _add(row, "th", gate).set("scope", "row")
        for verdict, words in boxes:
            _add(row, "td", words, verdict)
    for problem in matrix.problems():
        box = _add(section, "div", kind="problem")
        _add(_add(box, "h3"), "span", WORDS[problem.verdict], f"tag {problem.verdict}").tail = inert(
            f" {problem.where}"
        )
        _add(box, "pre", problem.reason)
        if problem.rerun:
            _add(box, "pre", problem.rerun, "command")
    details = _add(section, "details")
    _add(details, "summary", f"All {len(matrix.lines)} modes")
    table = _table(details, ["Gate", "Routing", "World", "Verdict", "Cases", "Elements", "Comparison", "Output"])
    for line in matrix.lines:
        row = _add(table, "tr")
        for text in (line.gate, line.routing, str(line.world)):
            _add(row, "td", text)
        _add(row, "td", WORDS[line.verdict], line.verdict)
        result = line.cell.result if line.cell else None
        _add(row, "td", f"{result.cases:,}" if result else "", "number")
        _add(row, "td", f"{result.elements:,}" if result else "", "number")
        _add(row, "td", ", ".join(result.comparisons) if result else "")
        _add(_add(row, "td"), "code", (result.output_sha256 or "")[:12] if result else "")


def _table(parent: Element, heads: list[str]) -> Element:
    table = _add(_add(parent, "div", kind="scroll"), "table")
    row = _add(_add(table, "thead"), "tr")
    for head in heads:
        _add(row, "th", head).set("scope", "col")
    return _add(table, "tbody")


def _add(parent: Element, tag: str, text: str = "", kind: str | None = None) -> Element:
    element = SubElement(parent, tag, {"class": kind} if kind else {})
    element.text = inert(text)
    return element
