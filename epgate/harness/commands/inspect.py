"""`epgate inspect`."""

import typer

from epgate.harness.commands.options import AsJson
from epgate.harness.commands.reading import AsMarkdown, Full, Html, Output, Policy, Reader, Receipts, Root, Trust
from epgate.harness.errors import Exit
from epgate.harness.review.coverage import versions_of
from epgate.harness.views import summary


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
