"""`epgate verify`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from epgate.harness.admission.judging import decide
from epgate.harness.admission.policy_file import read_policy
from epgate.harness.admission.receipt_files import read_receipts
from epgate.harness.admission.remedy import Remedies
from epgate.harness.commands.inspect import AsJson, AsMarkdown, Receipts
from epgate.harness.commands.options import Root
from epgate.harness.errors import Exit, UsageError
from epgate.harness.views.ruling import Ruling


def verify(
    receipts: Receipts,
    policy: Annotated[Path, typer.Option(metavar="FILE", help="The trusted keys and the required modes.")],
    root: Root = None,
    as_json: AsJson = False,
    as_markdown: AsMarkdown = False,
) -> None:
    """Admit only if every required mode has a passing receipt, from a trusted key, for the code as it is now."""
    if as_json and as_markdown:
        raise UsageError("Only one of --json and --markdown can be printed.")
    if root is not None and not root.is_dir():
        raise UsageError(f"--root {root} is not a folder.")
    raise typer.Exit(_judge(receipts, policy, root, as_json, as_markdown))


def _judge(receipts: list[Path], policy: Path, root: Path | None, as_json: bool, as_markdown: bool) -> Exit:
    rules = read_policy(policy)
    receipt_files = read_receipts(receipts, list(rules.trusted.values()), lean=True)
    decision = decide(rules, receipt_files, root)
    remedies = Remedies(rules, receipts, root)
    ruling = Ruling(decision, remedies.commands, len(receipt_files.opened), remedies.policy_run)
    if as_json:
        typer.echo(json.dumps(ruling.as_json(), indent=2))
    elif as_markdown:
        typer.echo(ruling.as_markdown().encode())
    else:
        ruling.show(Console())
    return Exit[decision.verdict.upper()]
