"""Runs a whole request, and writes its receipts however it ends."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from types import FrameType

from rich.console import Console

from epgate.harness.errors import Exit, HostLost, UsageError
from epgate.harness.ranks.process import STOPS
from epgate.harness.run.measurement import Measurement
from epgate.harness.run.plan import Job
from epgate.harness.run.request import Request, command_line
from epgate.harness.run.session import Report, Session
from epgate.harness.run.side_lane import SideLane, is_light
from epgate.harness.views.junit import write_junit
from epgate.harness.views.report import progress_of, show_done, show_matrix, show_problems
from epgate.harness.views.text import COLOURS, WORDS, count, one_line, quoted, say


@contextmanager
def one_interrupt() -> Iterator[threading.Event]:
    """The first signal to stop raises KeyboardInterrupt, unless the event is set; later ones wait for the clean-up."""
    winding_down = threading.Event()

    def interrupt(number: int, frame: FrameType | None) -> None:
        if not winding_down.is_set():
            winding_down.set()
            raise KeyboardInterrupt

    in_main = threading.current_thread() is threading.main_thread()
    # A signal that the caller ignores, as under nohup, stays ignored.
    handled = [number for number in STOPS if in_main and (number != signal.SIGHUP or not signal.getsignal(number))]
    before = {number: signal.signal(number, interrupt) for number in handled}
    try:
        yield winding_down
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run_request(request: Request, console: Console, junit: Path | None = None) -> Report:
    if junit and junit.is_dir():
        raise UsageError(f"--junit {junit} is a folder. Name a file.")
    with one_interrupt() as winding_down:
        session, code = Session(request), Exit.INTERNAL.value
        try:
            if session.signing.notice:
                say(console, session.signing.notice)
            report = _run(session, console, winding_down)
            if junit:
                write_junit(report.receipts, junit)
            code = report.exit_code
            return report
        except UsageError:
            code = Exit.USAGE
            raise
        finally:
            winding_down.set()
            session.cluster.close(code)


def _measure(session: Session, console: Console) -> None:
    def measure(jobs: Iterable[Job]) -> None:
        for job in jobs:
            with progress_of(job, console) as advance:
                for step in job.steps:
                    session.measure(job, step, advance)
                session.rest()

    jobs = session.plan()
    light = [job for job in jobs if is_light(job)]
    with closing(SideLane(session, light)) as side:
        measure(filter(side.claim, light))
        for job, seconds in side.finished():
            show_done(job, sum(result.cases for result in session.measurements[job].results.values()), seconds, console)
    measure(job for job in jobs if job not in light)


def _run(session: Session, console: Console, winding_down: threading.Event) -> Report:
    stopped, saved = "a fault in epgate stopped the run", []
    try:
        _measure(session, console)
        stopped = ""
        # One saved case a subject, from its smallest world.
        failing = [measured for measured in session.measurements.values() if measured.failures]
        for measured in reversed({measured.job.subject.spec: measured for measured in reversed(failing)}.values()):
            saved.append(_save(measured))
    except KeyboardInterrupt:
        stopped = stopped and "interrupted"
    except HostLost as error:
        stopped = stopped and f"stopped, because {error}"
    finally:
        winding_down.set()
        report = session.conclude(complete=not stopped)

    runs = list(zip(session.measurements.values(), report.receipts, strict=True))
    if runs:
        show_matrix(runs, console)
    for measured, receipt in runs:
        show_problems(measured, receipt, console)
    for text in saved:
        say(console, text)
    if stopped:
        say(console, f"\nThe run was {stopped}. Its receipts admit nothing.", COLOURS["not_measured"])
    cases = sum(result.cases for receipt in report.receipts for result in receipt.results)
    where = one_line(f"{count(len(report.paths), 'receipt')} in {session.request.out}")
    say(console, f"\n{WORDS[report.verdict].upper()}: {count(cases, 'case')}, {where}", COLOURS[report.verdict])
    return replace(report, interrupted=stopped == "interrupted")


def _save(measured: Measurement) -> str:
    from epgate.harness.run.shrink import save_failure

    path, header, tokens = save_failure(measured)
    size = f"at most {count(header.case.geometry.max_tokens, 'token')}" if tokens is None else count(tokens, "token")
    size += f" on {'each of ' if tokens is None and header.world > 1 else ''}{count(header.world, 'rank')}"
    heading = one_line(f"Saved a failing case of {measured.job.subject.spec.name}, with {size}:")
    replay = one_line(command_line(["replay", str(path)]))
    return "\n".join(["", heading, quoted(header.reason, "  "), f"  Replay: {replay}"])
