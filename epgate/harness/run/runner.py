"""Runs a whole request, and writes its receipts however it ends."""

import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from types import FrameType

from rich.console import Console

from epgate.harness.errors import CannotMeasure, Exit, UsageError
from epgate.harness.ranks import launched
from epgate.harness.ranks.cluster import Cluster, map_on_clusters
from epgate.harness.ranks.process import STOPS
from epgate.harness.run.measurement import Measurement
from epgate.harness.run.request import Request, command_line
from epgate.harness.run.session import Report, Session
from epgate.harness.views.junit import write_junit
from epgate.harness.views.progress import RunProgress
from epgate.harness.views.report import show_matrix, show_problems
from epgate.harness.views.text import COLOURS, WORDS, count, one_line, quoted, say
from epgate.subjects.declaration import DISTRIBUTED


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
            code = report.exit_code
            if junit:
                _write_junit(report, junit, console)
            return report
        except UsageError:
            code = Exit.USAGE
            raise
        finally:
            winding_down.set()
            session.cluster.close(code)


def _write_junit(report: Report, path: Path, console: Console) -> None:
    try:
        write_junit(report.receipts, path)
    except UsageError as error:
        if report.verdict != "failed":
            raise
        say(console, one_line(str(error)))  # the exit code stays the failure's


def _measure(session: Session, console: Console) -> None:
    request, waiting = session.request, session.plan()

    def measure(measured: Measurement, cluster: Cluster) -> None:
        measured.runner.cluster = cluster
        with progress.of(measured.plan) as advance:
            for mode in measured.plan.modes:
                measured.run(mode, advance)
            measured.finish()
        measured.runner.cluster = session.cluster

    # The default subjects that need one core run two at a time. Named subjects may share a file, a port or a GPU,
    # and a transport's ranks move in step, so that one busy core would slow them all.
    light = [one for one in waiting if (found := one.plan.subject.declared) and found.kind not in DISTRIBUTED]
    with RunProgress([measured.plan for measured in waiting], console) as progress:
        if len(light) > 2 and request.device == "cpu" and not (request.subjects or request.model or launched.world()):
            with (
                closing(Cluster(session.signing.child_environment())) as second,
                map_on_clusters(measure, light, [session.cluster, second]) as finished,
            ):
                list(finished)
            waiting = [measured for measured in waiting if measured not in light]
        for measured in waiting:
            measure(measured, session.cluster)


def _run(session: Session, console: Console, winding_down: threading.Event) -> Report:
    stopped, saved = "a fault in epgate stopped the run", {}
    try:
        _measure(session, console)
        stopped = ""
        # One saved case a subject, from its smallest setting.
        for measured in session.measurements:
            if measured.failures and measured.plan.subject.spec not in saved:
                saved[measured.plan.subject.spec] = _save(measured)
    except KeyboardInterrupt:
        stopped = stopped and "interrupted"
    except CannotMeasure as error:
        stopped = stopped and f"stopped, because {error}"
    finally:
        winding_down.set()
        report = session.conclude(complete=not stopped)

    runs = list(zip(session.measurements, report.receipts, strict=True))
    if runs:
        show_matrix(runs, console)
    for measured, receipt in runs:
        show_problems(measured, receipt, console)
    for text in saved.values():
        say(console, text)
    if stopped:
        say(console, f"\nThe run was {stopped}. Its receipts admit nothing.", COLOURS["not_measured"])
    if report.unsaved:
        say(console, "\n" + one_line(f"NOT SAVED: {report.unsaved}"), COLOURS["failed"])
    cases = sum(result.cases for receipt in report.receipts for result in receipt.results)
    where = one_line(f"{count(len(report.paths), 'receipt')} in {session.request.out}")
    say(console, f"\n{WORDS[report.verdict].upper()}: {count(cases, 'case')}, {where}", COLOURS[report.verdict])
    return replace(report, interrupted=stopped == "interrupted")


def _save(measured: Measurement) -> str:
    from epgate.harness.run.shrink import NotSaved, save_failure

    name = measured.plan.subject.spec.name
    try:
        path, header, tokens = save_failure(measured)
    except OSError as error:
        return "\n" + one_line(f"A failing case of {name} was not saved: {error.strerror}.")
    except NotSaved as reason:
        return "\n" + one_line(f"A failing case of {name} was not saved: {reason}.")
    size = f"at most {count(header.case.geometry.max_tokens, 'token')}" if tokens is None else count(tokens, "token")
    size += f" on {'each of ' if tokens is None and header.world > 1 else ''}{count(header.world, 'rank')}"
    heading = one_line(f"Saved a failing case of {name}, with {size}:")
    replay = one_line(command_line(["replay", str(path)]))
    return "\n".join(["", heading, quoted(header.reason, "  "), f"  Replay: {replay}"])
