"""What `diff` prints."""

from typing import Any

from rich.console import Console

from epgate.harness.views.text import WORDS, count, one_line, quoted, say
from epgate.receipts.coverage import Cell
from epgate.receipts.difference import Change, ReceiptDiff

_PARTS = {
    "lost": ("Coverage lost", "yellow"),
    "gained": ("Coverage gained", "green"),
    "verdicts": ("Verdicts changed", "bold red"),
    "outputs": ("Output bytes changed", "cyan"),
}


def show(difference: ReceiptDiff, console: Console) -> None:
    for part, (title, style) in _PARTS.items():
        changes: list[Change] = getattr(difference, part)
        if changes:
            say(console, f"{title}: {count(len(changes), 'mode')}", style)
            _list(changes, console)
            say(console)
    if difference.incomparable:
        number = count(len(difference.incomparable), "mode")
        say(console, f"Outputs not compared in {number}: the seed or the gates differ, and so do the inputs.")
    same = not any(getattr(difference, part) for part in _PARTS)
    say(console, f"{'No differences. ' if same else ''}The same in {count(difference.unchanged, 'mode')}.")


def as_json(difference: ReceiptDiff) -> dict[str, Any]:
    names = {"verdicts": "verdicts_changed", "outputs": "outputs_changed", "incomparable": "outputs_not_compared"}
    parts = {
        names.get(part, part): [
            {**vars(change.where), "routing": _routing(change), "old": _side(change.old), "new": _side(change.new)}
            for change in getattr(difference, part)
        ]
        for part in (*_PARTS, "incomparable")
    }
    return {**parts, "unchanged": difference.unchanged}


def _list(changes: list[Change], console: Console) -> None:
    groups: dict[str, dict[str, list[Change]]] = {}
    for change in changes:
        old, new = (WORDS[cell.verdict] if cell else "absent" for cell in (change.old, change.new))
        line = f"world {change.where.world}, {change.where.gate}" + (f", {old} -> {new}" if old != new else "")
        groups.setdefault(f"{change.where.subject} [{change.where.setting}]", {}).setdefault(line, []).append(change)
    for heading, lines in groups.items():
        say(console, f"  {one_line(heading)}")
        for line, members in lines.items():
            say(console, one_line(f"    {line}: {', '.join(map(_routing, members))}"))
            if members[0].new and members[0].new.reason:
                say(console, quoted(members[0].new.reason, "      "))


def _routing(change: Change) -> str:
    return next(cell.result.routing for cell in (change.new, change.old) if cell)


def _side(cell: Cell | None) -> dict[str, Any] | None:
    if cell is None:
        return None
    return {"verdict": cell.verdict, "reason": cell.reason, "output_sha256": cell.result.output_sha256}
