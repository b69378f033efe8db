"""How far a run has come, and about how long it has left: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from epgate.gates.core.case import Case
from epgate.harness.run.deadline import work_seconds
from epgate.harness.run.plan import SettingPlan
from epgate.harness.views.text import count, duration, one_line, say

LOG_SECONDS = 30.0


def _weight(plan: SettingPlan, case: Case) -> float:
    """A case's cost, relative to other cases. Each rank adds a little, whatever the size."""
    declared, device = plan.subject.declared, plan.subject.request.device
    return 0.2 * plan.world + (work_seconds(declared.kind, case.geometry, plan.world, device) if declared else 0)


class RunProgress:
    def __init__(self, plans: Sequence[SettingPlan], console: Console) -> None:
        self._console = console
        self._total = sum(_weight(plan, case) for plan in plans for mode in plan.modes for case in mode.cases)
        self._done = 0.0
        self._start: float | None = None  # the end of the first case
        self._logged = time.monotonic()
        columns = BarColumn(20), TextColumn("{task.description}", markup=False)
        self._bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bars.disable:  # stopping a disabled one prints an empty line
            self._bars.stop()

    @contextmanager
    def of(self, plan: SettingPlan) -> Iterator[Callable[[Case], None]]:
        """Yields what to call after each of this plan's cases."""
        title, start, cases = one_line(plan.title), time.monotonic(), 0
        bar = self._bars.add_task(title, total=plan.case_count)

        def advance(case: Case) -> None:
            nonlocal cases
            cases, now = cases + 1, time.monotonic()
            line = f"{title}: {cases} of {count(plan.case_count, 'case')}"
            if self._start is None:  # it includes the ranks' start and compiling, which can take minutes
                self._start, self._total = now, self._total - _weight(plan, case)
            else:
                self._done += _weight(plan, case)
                left = (now - self._start) * max(self._total / self._done - 1, 0)
                line += f"; the run has about {duration(left)} left"
            self._bars.update(bar, completed=cases, description=line)
            if self._bars.disable and now - self._logged >= LOG_SECONDS:
                self._logged = now
                say(self._console, line)

        yield advance
        self._bars.remove_task(bar)
        say(self._console, f"{title}: {count(cases, 'case')} in {time.monotonic() - start:.1f} s")
