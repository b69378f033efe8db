"""`inspect` for a pull request or a job summary. A receipt's words appear only as code, which nothing interprets."""

import re

from epgate.harness.views.summary import Summary
from epgate.harness.views.text import WORDS, for_log, one_line
from epgate.receipts.schema import Verdict

MARKS: dict[Verdict | None, str] = {"passed": "✅ ", "failed": "❌ ", "not_measured": "⚠️ ", None: ""}


def render(summary: Summary) -> str:
    lines = ["## epgate receipts", "", summary.headline, "", f"> **{summary.caveat}**", ""]
    lines += rejected(summary.receipt_files.rejected)
    for matrix in summary.matrices:
        lines += [f"### {span(matrix.subject)}", ""]
        lines += [f"- {name}: {span(value)}" for name, value in (("Setting", matrix.setting), *matrix.facts())]
        lines += ["", _row(["Gate", *(f"World {world}" for world in matrix.worlds)])]
        lines.append(_row(["---"] * (len(matrix.worlds) + 1)))
        for gate, boxes in matrix.rows().items():
            lines.append(_row([span(gate).replace("|", "¦"), *(MARKS[verdict] + words for verdict, words in boxes)]))
        for problem in matrix.problems():
            lines += ["", f"**{WORDS[problem.verdict]}**: {span(problem.where)}", ""]
            lines.append(block(problem.reason + (f"\n\nRerun: {problem.rerun}" if problem.rerun else "")))
        lines.append("")
    return "\n".join(lines)


def rejected(files: list[tuple[str, str]]) -> list[str]:
    return [f"- ❌ Rejected {span(file)}: {span(reason)}" for file, reason in files] + [""] * bool(files)


def span(text: str) -> str:
    fence = _fence(text, 1)
    pad = " " if "`" in text or not text else ""
    return f"{fence}{pad}{for_log(one_line(text))}{pad}{fence}"


def block(text: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}text\n{for_log(text)}\n{fence}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
