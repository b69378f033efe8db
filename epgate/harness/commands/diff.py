"""`epgate diff`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from epgate.harness.commands.options import AsJson
from epgate.harness.commands.reading import AsMarkdown, Full, Html, Output, Policy, Reader, Root, Trust
from epgate.harness.errors import Exit
from epgate.harness.review.comparison import comparison_of
from epgate.harness.views import changes
from epgate.harness.views.ruling import Ruling

_CHECK = "Exit 1 on a new failure, and 3 on lost coverage or a weakened promise."


def diff(
    old: Annotated[Path, typer.Argument(help="A receipt, or a folder of them, from before a change.")],
    new: Annotated[
        Path | None, typer.Argument(help="The same from after it. Left out, OLD holds both.", show_default=False)
    ] = None,
    as_json: AsJson = False,
    check: Annotated[bool, typer.Option("--check", help=_CHECK)] = False,
    trust: Trust = None,
    policy: Policy = None,
    root: Root = None,
    as_markdown: AsMarkdown = False,
    html: Html = None,
    full: Full = False,
) -> None:
    """Show what a change did to promises, files and libraries, verdicts and coverage."""
    output, reader = Output(as_json, as_markdown, html, full), Reader(trust, policy, root)
    before, after = reader.open([old]) if new else None, reader.open([new or old])
    standing, ruling = reader.judge([new or old], after)
    found = comparison_of(before.receipts if before else None, after.receipts, standing)
    rejected = (before.rejected if before else []) + after.rejected

    def report() -> dict[str, Any]:
        return {
            "signatures_checked": after.checked,
            **changes.as_json(found),
            "rejected": [{"file": file, "reason": reason} for file, reason in rejected],
            "ruling": ruling.as_json() if isinstance(ruling, Ruling) else None,
        }

    output.write("epgate: what changed", changes.document(found, rejected, after.checked, ruling), report)
    if rejected or (check and found.newly("failed")):
        raise typer.Exit(Exit.FAILED)
    raise typer.Exit(Exit.NOT_MEASURED if not after.opened or (check and found.lost_coverage) else Exit.PASSED)
