"""A document as one HTML page that loads nothing and runs nothing."""

from collections.abc import Sequence
from importlib import resources
from string import Template
from xml.etree.ElementTree import Element, SubElement, tostring

from epgate.harness.views import document
from epgate.harness.views.document import Block, Line
from epgate.harness.views.text import inert


def render(title: str, blocks: Sequence[Block]) -> str:
    # Built as a tree, so that there is no place where text could be taken for markup.
    main = Element("main")
    _add(main, "h1", [title])
    _blocks(main, blocks)
    frame = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return Template(frame).substitute(title=title, main=tostring(main, encoding="us-ascii", method="html").decode())


def _blocks(top: Element, blocks: Sequence[Block]) -> None:
    parent = top
    for block in blocks:
        match block:
            case document.Banner(text, state):
                word, colon, rest = text.partition(":")
                _add(_add(parent, "p", kind=f"banner {state}"), "strong", [word + colon]).tail = inert(rest)
            case document.Heading(line, 1):
                _add(parent := top, "h2", line)
            case document.Heading(line, _):
                _add(parent := _add(top, "section"), "h3", line)
            case document.Paragraph(line, quiet):
                _add(parent, "p", line, "quiet" if quiet else None)
            case document.Facts(rows):
                facts = _add(parent, "dl")
                for name, line in rows:
                    _add(facts, "dt", [name])
                    _add(facts, "dd", line)
            case document.Table():
                _table(_add(_add(parent, "div", kind="scroll"), "table"), block)
            case document.Item(line, quote, command):
                item = _add(parent, "div", kind="item")
                _add(item, "p", line)
                if quote:
                    _add(item, "pre", [quote])
                if command:
                    _add(item, "pre", [command[1]], "command").set("data-label", command[0])
            case document.Fold(title, inner):
                details = _add(parent, "details")
                _add(details, "summary", [title])
                _blocks(details, inner)


def _table(element: Element, table: document.Table) -> None:
    heads = _add(_add(element, "thead"), "tr")
    for head in table.heads:
        _add(heads, "th", [head]).set("scope", "col")
    body = _add(element, "tbody")
    for cells in table.rows:
        row = _add(body, "tr")
        for head, line in zip(table.heads, cells, strict=True):
            # On a narrow screen a row wraps, and each cell stands under its column's name.
            cell = _add(row, "td")
            if line:
                cell.set("data-label", inert(head))
                _add(cell, "span", line)


def _add(parent: Element, tag: str, line: Line = (), kind: str | None = None) -> Element:
    element = SubElement(parent, tag, {"class": kind} if kind else {})
    for span in line:
        if isinstance(span, document.Code):
            _add(element, "code", [span.text])
        elif isinstance(span, document.Tag):
            _add(element, "span", [span.text], f"tag {span.state}")
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + inert(span)
        else:
            element.text = (element.text or "") + inert(span)
    return element
