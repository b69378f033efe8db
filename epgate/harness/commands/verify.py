"""`epgate verify`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from epgate.harness.admission.judging import decide
from epgate.harness.admission.policy_file import check_root, read_policy
from epgate.harness.admission.receipt_files import read_receipts
from epgate.harness.admission.remedy import Remedies
from epgate.harness.commands.options import AsJson, Root
from epgate.harness.commands.reading import AsMarkdown, Receipts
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
    check_root(root, policy)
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
    raise typer.Exit(Exit[decision.verdict.upper()])
