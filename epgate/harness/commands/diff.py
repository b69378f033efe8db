"""`epgate diff`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from epgate.harness.commands.inspect import AsJson, Trust, TrustPolicy, open_receipts
from epgate.harness.errors import Exit
from epgate.harness.views import changes, terminal
from epgate.harness.views.summary import CHECKED, UNCHECKED
from epgate.harness.views.text import one_line, say
from epgate.receipts.difference import compare


def diff(
    old: Annotated[Path, typer.Argument(help="A receipt, or a folder of them, from before a change.")],
    new: Annotated[Path, typer.Argument(help="The same from after it.")],
    as_json: AsJson = False,
    check: Annotated[bool, typer.Option("--check", help="Exit 1 on a new failure, and 3 on lost coverage.")] = False,
    trust: Trust = None,
    policy: TrustPolicy = None,
) -> None:
    """Show coverage lost and gained, verdicts changed, and modes whose output bytes changed."""
    before, after = (open_receipts([path], trust, policy) for path in (old, new))
    difference = compare(before.receipts, after.receipts)
    rejected = before.rejected + after.rejected
    if as_json:
        files = [{"file": file, "reason": reason} for file, reason in rejected]
        report = {"signatures_checked": after.checked, **changes.as_json(difference), "rejected": files}
        typer.echo(json.dumps(report, indent=2))
    else:
        console = Console()
        changes.show(difference, console)
        terminal.show_rejected(rejected, console)
        for path, receipt_files in ((old, before), (new, after)):
            if not receipt_files.opened:
                say(console, one_line(f"There are no receipts in {path}."), "yellow")
        say(console, CHECKED if after.checked else UNCHECKED)
    if rejected or (check and difference.newly_failed):
        raise typer.Exit(Exit.FAILED)
    raise typer.Exit(Exit.NOT_MEASURED if not after.opened or (check and difference.lost) else Exit.PASSED)
