"""Gates as pytest items, and the ranks and receipts of one pytest process."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import pytest

from epgate.harness.api import request_of
from epgate.harness.errors import CannotMeasure, UsageError
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.review.coverage import mode_states
from epgate.harness.run.measurement import Measurement
from epgate.harness.run.plan import ModePlan, SettingPlan
from epgate.harness.run.session import Session
from epgate.harness.views.modes import totals, worst_state
from epgate.harness.views.text import count, for_log, one_line, quoted
from epgate.receipts.coverage import merge
from epgate.receipts.difference import world_dependent
from epgate.receipts.schema import Receipt, Result


class GateTest(pytest.Item):
    """One mode of one subject. With no mode, it stands for a subject that died on import."""

    def __init__(self, *, tests: "GateTests", measured: Measurement, mode: ModePlan | None, **node: Any) -> None:
        super().__init__(**node)
        self.tests, self.measured, self.mode = tests, measured, mode
        self.add_marker("epgate")
        if mode and not mode.asked:
            self.add_marker(pytest.mark.skip(reason=mode.skip or mode.moot or ""))

    def runtest(self) -> None:
        result = self.tests.measure(self.measured, self.mode)
        if result is None:
            _fail("FAILED", self.measured.plan.subject.crash)
        if result.outcome == "failed":
            _fail("FAILED", result.reason, result.rerun)
        if result.outcome != "passed":
            # A gate that crashed is never skipped.
            if self.config.getoption("epgate_skip_not_measured") and not self.measured.internal:
                pytest.skip(for_log(one_line(f"not measured: {result.reason}")))
            _fail("NOT MEASURED", result.reason, result.rerun)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class GateTests:
    """All the gate tests of one pytest process. They share one host, so one set of ranks runs at a time."""

    def __init__(self, config: pytest.Config) -> None:
        self.receipts: list[str] = []  # as JSON, which xdist can send
        self.paths: list[str] = []
        self.problems: list[str] = []  # that belong to no one test
        self._config = config
        self._cluster: Cluster | None = None
        self._sessions: list[Session] = []
        self._started: set[Measurement] = set()
        self._running: Measurement | None = None  # whose ranks are up
        self._cut_short = False

    def collect(
        self, parent: pytest.Collector, name: str, subject: type | str, options: Mapping[str, Any]
    ) -> list[pytest.Item]:
        """Loads the subject in another process, because its declaration decides which tests there are."""
        try:
            measurements = self._open(subject, options, parent.path.parent).plan()
        except (UsageError, CannotMeasure) as error:
            raise parent.CollectError(for_log(f"{name}: {error}")) from None
        return [
            GateTest.from_parent(parent, name=f"{name}[{_label(one.plan, mode)}]", tests=self, measured=one, mode=mode)
            for one in measurements
            for mode in one.plan.modes or (None,)
        ]

    def measure(self, measured: Measurement, mode: ModePlan | None) -> Result | None:
        if self._cut_short:
            _fail("NOT MEASURED", "an earlier gate was cut short from outside, which leaves the ranks out of step")
        if self._running is not measured:
            self._stop_ranks()
        self._started.add(measured)
        if mode is None:
            return None
        self._running = measured
        with self._watched():
            return measured.run(mode)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self, nextitem: pytest.Item | None) -> None:
        """What goes wrong as a set of ranks ends is an error of its last test."""
        last = self._running
        if last is None or self._cut_short or (isinstance(nextitem, GateTest) and nextitem.measured is last):
            return
        self._stop_ranks()
        receipt = last.receipt("", complete=True)
        if not receipt.complete:
            _fail("NOT MEASURED", receipt.results[0].reason)
        for failure in receipt.results[len(last.plan.modes) :]:
            _fail("FAILED", failure.reason)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        self._cut_short |= exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        try:
            if not self._cut_short:
                self._stop_ranks()
        finally:
            if self._cluster:
                self._cluster.close()
            for run in self._sessions:
                run.measurements = [measured for measured in run.measurements if measured in self._started]
                report = run.conclude(complete=not self._cut_short)
                self.receipts += [receipt.model_dump_json() for receipt in report.receipts]
                self.paths += map(str, report.paths)
                self.problems += [f"NOT SAVED: {report.unsaved}"] if report.unsaved else []
        output = {"receipts": self.receipts, "paths": self.paths, "problems": self.problems}
        getattr(self._config, "workeroutput", {})["epgate"] = output
        # Two worlds of one subject may have run on two workers.
        found = world_dependent(map(Receipt.model_validate_json, self.receipts))
        self.problems = [*self.problems, *(f"FAILED {r.subject.name}, {one.gate}: {one.reason}" for r, one in found)]
        if self.problems and exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.paths:
            folders = ", ".join(sorted(set(map(os.path.dirname, self.paths))))
            terminalreporter.write_line(f"epgate: {self._tally()}")
            terminalreporter.write_line(one_line(f"epgate: {count(len(self.paths), 'receipt')} in {folders}"))
        for problem in dict.fromkeys(self.problems):
            terminalreporter.write_line(one_line(f"epgate: {problem}"), red=True)

    def _tally(self) -> str:
        """Under xdist, each worker's receipt lists the others' modes as not measured, so they are merged."""
        modes = mode_states(merge(map(Receipt.model_validate_json, self.receipts)))
        states = [mode.state for mode in modes if mode.cell]
        failed = any(problem.startswith("FAILED") for problem in self.problems)
        return totals("failed" if failed else worst_state(states), states)

    def _open(self, subject: type | str, options: Mapping[str, Any], folder: Path) -> Session:
        config = self._config
        if misplaced := sorted(options.keys() & {"out", "key"}):
            raise UsageError(f"gate_tests takes no {misplaced[0]}. Give pytest --epgate-{misplaced[0]}.")
        request = request_of([subject], options, [folder, config.rootpath], "gate_tests")
        # Absolute, because a test may change the working directory.
        out = Path(config.getoption("epgate_out") or request.out).expanduser().absolute()
        request = replace(request, out=out, key=config.getoption("epgate_key") or request.key)
        with pytest.MonkeyPatch.context() as patch:
            for path in reversed(config.getini("pythonpath")):
                patch.setenv("PYTHONPATH", str(path), prepend=os.pathsep)
            run = Session(request, self._cluster)
        self._cluster = run.cluster
        self._sessions.append(run)
        return run

    def _stop_ranks(self) -> None:
        last, self._running = self._running, None
        if last:
            with self._watched():
                last.finish()

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Notes an interrupt or another plugin's timeout: a late reply could then be taken for the next case's."""
        self._cut_short = True
        yield
        self._cut_short = False


def _label(plan: SettingPlan, mode: ModePlan | None) -> str:
    parts = [f"world{plan.world}"] if plan.on_ranks else []
    parts += re.findall(r"[\w.-]+", f"{plan.family or ''} {plan.form}")
    parts += [f"tokens{plan.geometry.max_tokens}"] if len(set(plan.subject.request.tokens)) > 1 else []
    return one_line("-".join([*parts, *((mode.gate.name, mode.routing) if mode else ("load",))]))


def _fail(heading: str, reason: str | None, rerun: str | None = None) -> NoReturn:
    first, _, rest = (reason or "").partition("\n")
    lines = [f"{heading}: {first}", *([quoted(rest, "")] if rest else []), *([f"Rerun: {rerun}"] if rerun else [])]
    pytest.fail(for_log("\n".join(lines)), pytrace=False)
