"""Runs a whole request, and writes its receipts however it ends."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from rich.console import Console

from epgate.harness.errors import CannotMeasure, Exit, UsageError
from epgate.harness.ranks import launched
from epgate.harness.ranks.cluster import Cluster, map_on_clusters
from epgate.harness.run.interrupts import Interrupts, one_interrupt
from epgate.harness.run.measurement import Measurement
from epgate.harness.run.request import Request, command_line
from epgate.harness.run.resumption import Resumption
from epgate.harness.run.session import Narrowing, Report, Session
from epgate.harness.views.junit import write_junit
from epgate.harness.views.progress import RunProgress
from epgate.harness.views.report import headline, show_earlier_failures, show_results
from epgate.harness.views.text import COLOURS, SCREEN, count, one_line, quoted, say
from epgate.receipts.schema import Receipt, Result
from epgate.subjects.declaration import DISTRIBUTED


@dataclass(frozen=True)
class Ending:
    """How a session ended."""

    report: Report
    stopped: str  # how it was cut off, if it was
    saved: list[str]  # what to say of the failing cases that were saved


def run_request(request: Request, console: Console, junit: Path | None = None, *, resume: bool = False) -> Report:
    """With `resume`, it leaves out what passed in an interrupted run of the same request."""
    check_junit(junit)
    with one_interrupt() as interrupts:
        session, code = Session(request), Exit.INTERNAL.value
        resumption, finished = Resumption(session), False
        try:
            if session.signing.notice:
                say(console, session.signing.notice)
            ending = run_session(session, console, interrupts, resumption.remaining if resume else list)
            code, finished = ending.report.exit_code, not ending.stopped
            _show(session, ending, console)
            if junit:
                _write_junit(ending.report, session.kept + session.failed_before, junit, console)
            return ending.report
        except UsageError:
            code = Exit.USAGE
            raise
        finally:
            interrupts.winding_down = True
            resumption.close(finished)
            session.cluster.close(code)


def check_junit(path: Path | None) -> None:
    if path and path.is_dir():
        raise UsageError(f"--junit {path} is a folder. Name a file.")


def _write_junit(report: Report, kept: list[Receipt], path: Path, console: Console) -> None:
    try:
        write_junit([*kept, *report.receipts], path)
    except UsageError as error:
        if report.verdict != "failed":
            raise
        say(console, one_line(str(error)))  # the exit code stays the failure's


def _measure(session: Session, console: Console) -> None:
    request, waiting = session.request, session.measurements

    def halted() -> bool:
        return any(measured.halted for measured in session.measurements)

    def measure(measured: Measurement, cluster: Cluster) -> None:
        if halted():
            return
        measured.runner.cluster = cluster
        with progress.of(measured.plan) as advance:
            for mode in measured.plan.modes:
                if not halted():
                    measured.run(mode, advance)
            measured.finish()
        measured.runner.cluster = session.cluster

    def measure_each(settings: Iterable[Measurement], cluster: Cluster) -> None:
        for measured in settings:
            measure(measured, cluster)

    # A transport's ranks leave cores idle while they wait for each other, so a second host measures the other default
    # subjects meanwhile. Named subjects may share a file, a port or a GPU, and go one at a time.
    light = [one for one in waiting if (found := one.plan.subject.declared) and found.kind not in DISTRIBUTED]
    with RunProgress([measured.plan for measured in waiting], console) as progress:
        if len(light) > 2 and request.device == "cpu" and not (request.subjects or request.model or launched.world()):
            shared = iter(light)
            lanes = chain((one for one in waiting if one not in light), shared), shared
            with (
                closing(Cluster(session.signing.child_environment())) as second,
                map_on_clusters(measure_each, lanes, [session.cluster, second]) as finished,
            ):
                list(finished)
        else:
            measure_each(waiting, session.cluster)
    if halted():
        for measured in session.measurements:
            measured.halted = True


def run_session(
    session: Session,
    console: Console,
    interrupts: Interrupts,
    narrow: Narrowing,
    is_waived: Callable[[Result], bool] = lambda failure: False,
) -> Ending:
    """Plans, measures and writes the receipts. From then on, a signal is noted in `interrupts`, and raises nothing."""
    stopped, saved = "a fault in epgate stopped the run", {}
    try:
        for measured in session.plan(narrow):
            measured.stops_at = lambda failure: session.request.fail_fast and not is_waived(failure)
        if kept := sum(len(receipt.results) for receipt in session.kept):
            say(console, f"Resuming: {count(kept, 'mode')} passed before this command was interrupted.")
        session.checkpoints.start(session.measurements)
        _measure(session, console)
        stopped = ""
        # One saved case a subject, from its smallest setting.
        for measured in session.measurements:
            measured.failures = [one for one in measured.failures if not is_waived(measured.results[one.mode])]
            if measured.failures and measured.plan.subject.spec not in saved:
                saved[measured.plan.subject.spec] = _save(measured)
    except KeyboardInterrupt:
        stopped = stopped and "interrupted"
    except CannotMeasure as error:
        stopped = stopped and f"stopped, because {error}"
    finally:
        interrupts.winding_down = True
        report = session.conclude(complete=not stopped)
    return Ending(replace(report, interrupted=stopped == "interrupted"), stopped, list(saved.values()))


def show_remarks(ending: Ending, console: Console) -> None:
    """What a reader must know besides the verdicts."""
    for text in ending.saved:
        say(console, text)
    if ending.stopped:
        again = "The modes that had ended are kept, and the same command goes on from there."
        say(console, f"\nThe run was {ending.stopped}. {again}", COLOURS["not_measured"])
    if ending.report.unsaved:
        say(console, "\n" + one_line(f"NOT SAVED: {ending.report.unsaved}"), COLOURS["failed"])


def _show(session: Session, ending: Ending, console: Console) -> None:
    report = ending.report
    runs = list(zip(session.measurements, report.receipts, strict=True))
    saved = one_line(f"{count(len(report.paths), 'receipt')} in {session.request.out}")
    verdict = f"\n{headline(runs, report.verdict)}; {saved}", f"bold {COLOURS[report.verdict]}"
    say(console, *verdict)
    show_results(runs, console)
    if all(result.verdict != "failed" for receipt in report.receipts for result in receipt.results):
        show_earlier_failures(session.failed_before, console)
    show_remarks(ending, console)
    if report.verdict != "passed" or len(runs) > SCREEN:
        say(console, *verdict)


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
