"""A run from its request to its signed receipts. The command, the Python API and the pytest plugin all drive this."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from epgate.harness.errors import Exit, UsageError
from epgate.harness.ranks import launched
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.run.measurement import Measurement, WorldFacts
from epgate.harness.run.planner import Planner
from epgate.harness.run.request import Request
from epgate.harness.run.signing import open_signer
from epgate.receipts.schema import Receipt, Verdict, worst


@dataclass(frozen=True)
class Report:
    """What a run came to."""

    verdict: Verdict  # of all that was asked for, worst first
    exit_code: int
    receipts: tuple[Receipt, ...]
    paths: tuple[Path, ...]  # of the receipts that were saved
    interrupted: bool = False
    unsaved: str | None = None  # which receipts could not be saved, and why


class Session:
    def __init__(self, request: Request, cluster: Cluster | None = None) -> None:
        self.request = request
        self._planner = Planner(request)
        self.signing = open_signer(request.key)
        try:
            request.out.mkdir(parents=True, exist_ok=True)
            (probe := request.out / f".{secrets.token_hex(8)}.tmp").touch()
            probe.unlink()
        except OSError as error:
            raise UsageError(f"Cannot write receipts under {request.out}: {error.strerror}.") from None
        self.cluster = cluster or Cluster(self.signing.child_environment(), launched.world() or 1)
        self.measurements: list[Measurement] = []

    def plan(self) -> list[Measurement]:
        facts: WorldFacts = {}
        self.measurements = [Measurement(plan, self.cluster, facts) for plan in self._planner.plans(self.cluster)]
        return self.measurements

    def conclude(self, complete: bool) -> Report:
        """Writes all the receipts together, so that each says whether the run was complete."""
        run = secrets.token_hex(8)
        receipts = [measured.receipt(run, complete, self.measurements) for measured in self.measurements]
        verdicts = [measured.verdict(receipt) for measured, receipt in zip(self.measurements, receipts, strict=True)]
        paths: dict[int, Path] = {}
        unsaved = None
        try:
            # Failures first, so that a full disk cannot keep a run's passes and lose its failures.
            for at in sorted(range(len(receipts)), key=lambda at: verdicts[at] != "failed"):
                paths[at] = self.signing.write(receipts[at], self.request.out)
        except OSError as error:
            unsaved = f"{len(receipts) - len(paths)} of {len(receipts)} receipts could not be written"
            unsaved += f" under {self.request.out}: {error.strerror}."
            if any(verdict == "failed" and at not in paths for at, verdict in enumerate(verdicts)):
                unsaved += " `verify` does not know of this failure, and may still admit on earlier receipts."
        verdict = worst([*verdicts, "not_measured"] if unsaved else verdicts)
        internal = verdict != "failed" and any(measured.internal for measured in self.measurements)
        code = Exit.INTERNAL if internal else Exit[verdict.upper()]
        return Report(verdict, int(code), tuple(receipts), tuple(paths[at] for at in sorted(paths)), unsaved=unsaved)
