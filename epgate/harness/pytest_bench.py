"""Gates as pytest items, and the ranks and receipts of one pytest process."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import pytest

from epgate.harness.api import request_of
from epgate.harness.errors import HostLost, UsageError
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.run.plan import Job, Step
from epgate.harness.run.session import Session
from epgate.harness.views.text import count, for_log, one_line, quoted
from epgate.receipts.difference import world_dependent
from epgate.receipts.schema import Receipt, Result


class GateTest(pytest.Item):
    """One gate under one routing at one world. With no step, it stands for a subject that died on import."""

    def __init__(self, *, bench: "Bench", run: Session, job: Job, step: Step | None, **node: Any) -> None:
        super().__init__(**node)
        self.bench, self.run, self.job, self.step = bench, run, job, step
        self.add_marker("epgate")
        if step and not step.asked:
            self.add_marker(pytest.mark.skip(reason=step.skip or ""))

    def runtest(self) -> None:
        result = self.bench.measure(self)
        if result is None:
            _fail("FAILED", self.job.subject.crash)
        if result.outcome == "failed":
            _fail("FAILED", result.reason, result.rerun)
        if result.outcome != "passed":
            # A gate that crashed is never skipped.
            if self.config.getoption("epgate_skip_not_measured") and not self.run.measurements[self.job].internal:
                pytest.skip(for_log(one_line(f"not measured: {result.reason}")))
            _fail("NOT MEASURED", result.reason, result.rerun)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class Bench:
    """All subjects share one fork server, so only one job's ranks run at a time."""

    def __init__(self, config: pytest.Config) -> None:
        self.written: dict[str, str] = {}  # each receipt's JSON, by path
        self._config = config
        self._cluster: Cluster | None = None
        self._touched: dict[Session, set[Job]] = {}
        self._running: GateTest | None = None  # the test whose ranks are up
        self._cut_short = False
        self._differences: list[str] = []

    def collect(
        self, parent: pytest.Collector, name: str, subject: type | str, settings: Mapping[str, Any]
    ) -> list[pytest.Item]:
        """Loads the subject in another process, because its declaration decides which tests there are."""
        try:
            run = self._open(subject, settings, parent.path.parent)
            jobs = run.plan()
        except (UsageError, HostLost) as error:
            raise parent.CollectError(for_log(f"{name}: {error}")) from None
        return [
            GateTest.from_parent(parent, name=f"{name}[{_label(job, step)}]", bench=self, run=run, job=job, step=step)
            for job in jobs
            for step in job.steps or (None,)
        ]

    def measure(self, test: GateTest) -> Result | None:
        if self._cut_short:
            _fail("NOT MEASURED", "an earlier gate was cut short from outside, which leaves the ranks out of step")
        if self._running and self._running.job is not test.job:
            self._rest()
        self._touched.setdefault(test.run, set()).add(test.job)
        if test.step is None:
            return None
        self._running = test
        with self._whole():
            return test.run.measure(test.job, test.step)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self, nextitem: pytest.Item | None) -> None:
        """What goes wrong as a job's ranks end is an error of its last test."""
        last = self._running
        if last is None or self._cut_short or (isinstance(nextitem, GateTest) and nextitem.job is last.job):
            return
        self._rest()
        receipt = last.run.measurements[last.job].receipt("", complete=True)
        if not receipt.complete:
            _fail("NOT MEASURED", receipt.results[0].reason)
        for fault in receipt.results[len(last.job.steps) :]:
            _fail("FAILED", fault.reason)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        self._cut_short |= exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        try:
            if not self._cut_short:
                self._rest()
        finally:
            if self._cluster:
                self._cluster.close()
            for run, jobs in self._touched.items():
                run.measurements = {job: measured for job, measured in run.measurements.items() if job in jobs}
                report = run.conclude(complete=not self._cut_short)
                self.written |= {
                    str(p): r.model_dump_json() for p, r in zip(report.paths, report.receipts, strict=True)
                }
        getattr(self._config, "workeroutput", {})["epgate"] = self.written
        # Two worlds of one subject may have run on two workers.
        found = world_dependent(map(Receipt.model_validate_json, self.written.values()))
        self._differences = [f"{receipt.subject.name}, {result.gate}: {result.reason}" for receipt, result in found]
        if self._differences and exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for difference in self._differences:
            terminalreporter.write_line(one_line(f"epgate: FAILED {difference}"), red=True)
        if self.written:
            folders = ", ".join(sorted({os.path.dirname(path) for path in self.written}))
            terminalreporter.write_line(one_line(f"epgate: {count(len(self.written), 'receipt')} in {folders}"))

    def _open(self, subject: type | str, settings: Mapping[str, Any], folder: Path) -> Session:
        config = self._config
        if misplaced := sorted(settings.keys() & {"out", "key"}):
            raise UsageError(f"gate_tests takes no {misplaced[0]}. Give pytest --epgate-{misplaced[0]}.")
        request = request_of([subject], settings, [folder, config.rootpath], "gate_tests")
        # Absolute, because a test may change the working directory.
        out = Path(config.getoption("epgate_out") or request.out).expanduser().absolute()
        request = replace(request, out=out, key=config.getoption("epgate_key") or request.key)
        with pytest.MonkeyPatch.context() as patch:
            for path in reversed(config.getini("pythonpath")):
                patch.setenv("PYTHONPATH", str(path), prepend=os.pathsep)
            run = Session(request, self._cluster)
        self._cluster = run.cluster
        return run

    def _rest(self) -> None:
        last, self._running = self._running, None
        if last:
            with self._whole():
                last.run.rest()

    @contextmanager
    def _whole(self) -> Iterator[None]:
        """After an interrupt or another plugin's timeout, a late reply could be taken for the next case's."""
        self._cut_short = True
        yield
        self._cut_short = False


def _label(job: Job, step: Step | None) -> str:
    world = [f"world{job.world}"] if job.on_ranks else []
    return one_line("-".join([*world, *((step.mode.gate.name, step.mode.routing) if step else ("load",))]))


def _fail(heading: str, reason: str | None, rerun: str | None = None) -> NoReturn:
    first, _, rest = (reason or "").partition("\n")
    lines = [f"{heading}: {first}", *([quoted(rest, "")] if rest else []), *([f"Rerun: {rerun}"] if rerun else [])]
    pytest.fail(for_log("\n".join(lines)), pytrace=False)
