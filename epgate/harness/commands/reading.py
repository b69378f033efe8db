"""What the commands that read receipts share: their options, the policy's ruling, and the ways to print a document."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from epgate.harness.admission.policy_file import check_root, read_policy, read_trusted
from epgate.harness.admission.receipt_files import ReceiptFiles, read_receipts
from epgate.harness.admission.remedy import Remedies
from epgate.harness.errors import UsageError
from epgate.harness.inputs.files import reading
from epgate.harness.review.standing import Standing, standing_of
from epgate.harness.views import markdown, page, terminal
from epgate.harness.views.document import Block
from epgate.harness.views.ruling import Ruling

Receipts = Annotated[list[Path], typer.Argument(metavar="RECEIPT_OR_DIR...", help="Receipts, or folders of them.")]
AsMarkdown = Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request or a job summary.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write one HTML page; - prints it.")]
Full = Annotated[bool, typer.Option("--full", help="Also list each gate and each mode, and what ran.")]
Trust = Annotated[list[Path] | None, typer.Option(metavar="FILE.pub", help="Check signatures against this key.")]
Policy = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Check signatures against this policy's keys, and show its ruling.")
]
Root = Annotated[Path | None, typer.Option(metavar="DIR", help="The checkout that the policy judges.")]


class Reader:
    def __init__(self, trust: list[Path] | None, policy: Path | None, root: Path | None) -> None:
        check_root(root, policy)
        self._policy, self._root = read_policy(policy) if policy else None, root
        self._keys = read_trusted(trust or []) | (self._policy.trusted if self._policy else {})

    def open(self, paths: list[Path]) -> ReceiptFiles:
        return read_receipts(paths, list(self._keys.values()) or None)

    def judge(self, paths: list[Path], files: ReceiptFiles) -> tuple[Standing | None, Ruling | str | None]:
        """The ruling that `verify` would give, or why there is none: the policy may be here without the code."""
        if self._policy is None:
            return None, None
        # A key from --trust opens a receipt, and still the policy does not count it.
        own = {key.id for key in self._policy.trusted.values()}
        opened = {file: item for file, item in files.opened.items() if item.signer in own}
        foreign = [(file, "the policy does not trust its key") for file in files.opened if file not in opened]
        try:
            standing = standing_of(self._policy, ReceiptFiles(True, opened, [*files.rejected, *foreign]), self._root)
        except UsageError as error:
            if self._root:
                raise
            return None, str(error)
        remedies = Remedies(self._policy, paths, self._root)
        return standing, Ruling(standing.decision, remedies.commands, len(opened), remedies.policy_run)


@dataclass(frozen=True)
class Output:
    as_json: bool
    as_markdown: bool
    html: Path | None
    full: bool

    def __post_init__(self) -> None:
        if self.as_json + self.as_markdown + (self.html == Path("-")) > 1:
            raise UsageError("Only one of --json, --markdown and --html - can be printed.")

    def write(self, title: str, document: Iterable[Block], report: Callable[[], dict[str, Any]]) -> None:
        blocks = list(document)
        if self.html == Path("-"):
            typer.echo(page.render(title, blocks))
        elif self.html:
            with reading(self.html):
                self.html.parent.mkdir(parents=True, exist_ok=True)
                self.html.write_text(page.render(title, blocks), "utf-8")
        if self.as_json:
            typer.echo(json.dumps(report(), indent=2))
        elif self.as_markdown:
            typer.echo(markdown.render(blocks).encode())
        elif self.html != Path("-"):
            terminal.show(blocks, Console(highlight=False), self.full)
