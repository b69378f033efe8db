"""What `run` prints: progress as it goes, then a matrix of subject, gate and world, then each problem."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from epgate.harness.run.measurement import Measurement
from epgate.harness.run.plan import Job
from epgate.harness.views.text import COLOURS, WORDS, count, one_line, quoted, say
from epgate.receipts.schema import Receipt, Result, worst

MOST_FAILURES = 6  # shown for one job; the receipt holds them all


@contextmanager
def progress_of(job: Job, console: Console) -> Iterator[Callable[[], None]]:
    """Yields what to call after each case. A log gets one plain line for the job."""
    total, start = sum(len(step.cases) for step in job.steps), time.monotonic()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(one_line(job.title), total=total)
        yield lambda: progress.advance(task)
        done = int(progress.tasks[0].completed)
    show_done(job, done, time.monotonic() - start, console)


def show_done(job: Job, cases: int, seconds: float, console: Console) -> None:
    say(console, one_line(f"{job.title}: {count(cases, 'case')} in {seconds:.1f} s"))


def show_matrix(runs: Sequence[tuple[Measurement, Receipt]], console: Console) -> None:
    columns = sorted({(measured.job.on_ranks, measured.job.world) for measured, _ in runs})
    cells: dict[tuple[str, str], dict[tuple[bool, int], list[Result]]] = {}
    unasked = set()
    for measured, receipt in runs:
        job = measured.job
        unasked |= {id(result) for step, result in zip(job.steps, receipt.results, strict=False) if not step.asked}
        for result in receipt.results:
            row = cells.setdefault((one_line(job.subject.spec.given), result.gate), {})
            row.setdefault((job.on_ranks, job.world), []).append(result)

    def cell(results: list[Result]) -> tuple[str, str]:
        asked = [result for result in results if id(result) not in unasked]
        if not asked:
            return ("declared limit" if results else "").rjust(16), "dim"
        verdict = worst(result.verdict for result in asked)
        words = f"passed {sum(result.cases for result in asked):>3}" if verdict == "passed" else WORDS[verdict]
        return words.rjust(16), COLOURS[verdict]

    left = max((len(gate) for _, gate in cells), default=0) + 2
    heads = "".join((f"world {world}" if on_ranks else "one process").rjust(16) for on_ranks, world in columns)
    say(console, f"\n{'':<{left}}{heads}", "bold")
    for subject in dict.fromkeys(subject for subject, _ in cells):
        say(console, subject, "bold")
        for (_, gate), row in (item for item in cells.items() if item[0][0] == subject):
            line = Text.assemble(f"  {gate}".ljust(left), *(cell(row.get(column, [])) for column in columns))
            line.rstrip()
            console.print(line, soft_wrap=True)


def show_problems(measured: Measurement, receipt: Receipt, console: Console) -> None:
    job, asked = measured.job, measured.asked(receipt)
    failed = [result for result in asked if result.verdict == "failed"]
    # One for each gate first: nine routings of one gate usually tell the same story.
    firsts = list({result.gate: result for result in reversed(failed)}.values())[::-1]
    shown = sorted(firsts, key=failed.index)[:MOST_FAILURES]
    for result in shown:
        say(console, "\n" + one_line(f"FAILED {job.title}: {result.gate}, {result.routing}"), COLOURS["failed"])
        say(console, quoted(result.reason or "", "  "))
        if others := [other.routing for other in failed if other.gate == result.gate and other is not result]:
            say(console, one_line(f"  Also under: {', '.join(others)}"))
        if result.rerun:
            say(console, one_line(f"  Rerun: {result.rerun}"))
    if rest := sorted({result.gate for result in failed} - {result.gate for result in shown}):
        say(console, f"\nThe receipt also holds failures of: {', '.join(rest)}.")
    unmeasured: dict[str, list[Result]] = {}
    for result in asked:
        if result.verdict == "not_measured":
            unmeasured.setdefault(result.reason or "", []).append(result)
    for reason, results in unmeasured.items():
        which = f"{results[0].gate}, {results[0].routing}" if len(results) == 1 else count(len(results), "mode")
        say(console, "\n" + one_line(f"NOT MEASURED {job.title}: {which}"), COLOURS["not_measured"])
        say(console, quoted(reason, "  "))
