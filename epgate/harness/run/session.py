"""A run from its request to its signed receipts. The command, the Python API and the pytest plugin all drive this."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from epgate.harness.errors import Exit, UsageError
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.run.measurement import Facts, Measurement
from epgate.harness.run.plan import Job, Planner, Step
from epgate.harness.run.request import Request
from epgate.harness.run.signing import open_signer
from epgate.receipts.schema import Receipt, Result, Verdict, worst


@dataclass(frozen=True)
class Report:
    """What a run came to."""

    verdict: Verdict  # of all that was asked for, worst first
    exit_code: int
    receipts: tuple[Receipt, ...]
    paths: tuple[Path, ...]
    interrupted: bool = False


class Session:
    def __init__(self, request: Request, cluster: Cluster | None = None) -> None:
        self.request = request
        self._planner = Planner(request)
        self.signing = open_signer(request.key)
        try:
            Path(request.out).mkdir(parents=True, exist_ok=True)
            (probe := Path(request.out, f".{secrets.token_hex(8)}.tmp")).touch()
            probe.unlink()
        except OSError as error:
            raise UsageError(f"Cannot write receipts under {request.out}: {error.strerror}.") from None
        self.cluster = cluster or Cluster(self.signing.child_environment())
        self.measurements: dict[Job, Measurement] = {}
        self._current: Measurement | None = None

    def plan(self) -> list[Job]:
        facts: Facts = {}
        jobs = self._planner.jobs(self.cluster)
        self.measurements = {job: Measurement(job, self.request, self.cluster, facts) for job in jobs}
        return jobs

    def measure(self, job: Job, step: Step, progress: Callable[[], None] = lambda: None) -> Result:
        """Ranks are kept for as long as the steps are of one job."""
        if self._current is not self.measurements[job]:
            self.rest()
            self._current = self.measurements[job]
        return self.measurements[job].run(step, progress)

    def rest(self) -> None:
        """End the running ranks in good order."""
        current, self._current = self._current, None
        if current:
            current.finish()

    def conclude(self, complete: bool) -> Report:
        """Write one receipt for each job. They are written together, so that all say whether the run was whole."""
        run = secrets.token_hex(8)
        receipts = {measured: measured.receipt(run, complete) for measured in self.measurements.values()}
        paths = tuple(self.signing.write(receipt, self.request.out) for receipt in receipts.values())
        verdict = worst(measured.verdict(receipt) for measured, receipt in receipts.items())
        code = Exit[verdict.upper()]
        if verdict != "failed" and any(measured.internal for measured in receipts):
            code = Exit.INTERNAL
        return Report(verdict, int(code), tuple(receipts.values()), paths)
