"""`epgate inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from epgate.harness.commands.options import AsJson as AsJson
from epgate.harness.commands.reading import Full, Html, Output, Policy, Reader, Root, Trust
from epgate.harness.errors import Exit
from epgate.harness.review.coverage import versions_of
from epgate.harness.views import summary

Receipts = Annotated[list[Path], typer.Argument(metavar="RECEIPT_OR_DIR...", help="Receipts, or folders of them.")]
AsMarkdown = Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request or a job summary.")]


def inspect(
    receipts: Receipts,
    as_json: AsJson = False,
    as_markdown: AsMarkdown = False,
    html: Html = None,
    trust: Trust = None,
    policy: Policy = None,
    root: Root = None,
    full: Full = False,
) -> None:
    """Show what receipts cover and each failure. It admits nothing: see `verify`."""
    output, reader = Output(as_json, as_markdown, html, full), Reader(trust, policy, root)
    files = reader.open(receipts)
    standing, ruling = reader.judge(receipts, files)
    found = files, versions_of(files.receipts, standing), ruling
    output.write("epgate: receipts", summary.document(*found), lambda: summary.as_json(*found))
    if files.rejected:
        raise typer.Exit(Exit.FAILED)
    raise typer.Exit(Exit.PASSED if files.opened else Exit.NOT_MEASURED)
