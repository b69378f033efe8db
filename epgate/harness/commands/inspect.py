"""`epgate inspect`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from epgate.harness.admission.policy_file import read_policy, read_trusted
from epgate.harness.admission.receipt_files import ReceiptFiles, read_receipts
from epgate.harness.commands.options import AsJson as AsJson
from epgate.harness.errors import Exit, UsageError
from epgate.harness.inputs.files import reading
from epgate.harness.views import markdown, page, terminal
from epgate.harness.views.summary import summarise

Receipts = Annotated[list[Path], typer.Argument(metavar="RECEIPT_OR_DIR...", help="Receipts, or folders of them.")]
AsMarkdown = Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request or a job summary.")]
Trust = Annotated[list[Path] | None, typer.Option(metavar="FILE.pub", help="Check signatures against this key.")]
TrustPolicy = Annotated[Path | None, typer.Option(metavar="FILE", help="Check signatures against this policy's keys.")]


def inspect(
    receipts: Receipts,
    as_json: AsJson = False,
    as_markdown: AsMarkdown = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write one HTML page; - prints it.")] = None,
    trust: Trust = None,
    policy: TrustPolicy = None,
) -> None:
    """Show what receipts cover and each failure. It admits nothing: see `verify`."""
    if as_json + as_markdown + (html == Path("-")) > 1:
        raise UsageError("Only one of --json, --markdown and --html - can be printed.")
    summary = summarise(open_receipts(receipts, trust, policy))
    if html == Path("-"):
        typer.echo(page.render(summary))
    elif html:
        with reading(html):
            html.parent.mkdir(parents=True, exist_ok=True)
            html.write_text(page.render(summary), "utf-8")
    if as_json:
        typer.echo(json.dumps(summary.as_json(), indent=2))
    elif as_markdown:
        typer.echo(markdown.render(summary).encode())
    elif html != Path("-"):
        terminal.show(summary, Console())
    if summary.receipt_files.rejected:
        raise typer.Exit(Exit.FAILED)
    raise typer.Exit(Exit.PASSED if summary.receipt_files.opened else Exit.NOT_MEASURED)


def open_receipts(receipts: list[Path], trust: list[Path] | None, policy: Path | None) -> ReceiptFiles:
    keys = read_trusted(trust or []) | (read_policy(policy).trusted if policy else {})
    return read_receipts(receipts, list(keys.values()) or None)
