"""A run from its request to its signed receipts. The command, the Python API and the pytest plugin all drive this."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from epgate.harness.errors import Exit, UsageError
from epgate.harness.provenance.spec import SubjectSpec
from epgate.harness.ranks import launched
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.run.checkpoints import Checkpoints
from epgate.harness.run.measurement import Measurement, WorldFacts
from epgate.harness.run.plan import SettingPlan
from epgate.harness.run.planner import Planner
from epgate.harness.run.request import Request
from epgate.harness.run.signing import Signing, open_signer
from epgate.receipts.schema import Receipt, Verdict, worst

Narrowing = Callable[[list[SettingPlan]], list[SettingPlan]]


@dataclass(frozen=True)
class Report:
    """What a run came to."""

    verdict: Verdict  # of all that was asked for, worst first
    exit_code: int
    receipts: tuple[Receipt, ...]
    paths: tuple[Path, ...]  # of the receipts that were saved
    interrupted: bool = False
    unsaved: str | None = None  # which receipts could not be saved, and why


def make_folder(out: Path) -> None:
    """Raises `UsageError` unless receipts can be written there."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        (probe := out / f".{secrets.token_hex(8)}.tmp").touch()
        probe.unlink()
    except OSError as error:
        raise UsageError(f"Cannot write receipts under {out}: {error.strerror}.") from None


class Session:
    def __init__(
        self,
        request: Request,
        cluster: Cluster | None = None,
        signing: Signing | None = None,
        specs: Sequence[SubjectSpec] = (),
    ) -> None:
        self.request, self.run = request, secrets.token_hex(8)
        self._planner = Planner(request, specs)
        self.signing = signing or open_signer(request.key)
        make_folder(request.out)
        self.cluster = cluster or Cluster(self.signing.child_environment(), launched.world() or 1)
        self.measurements: list[Measurement] = []
        self.kept: list[Receipt] = []  # of an interrupted run, the passes that this one need not measure
        self.failed_before: list[Receipt] = []  # its failures, which count even if they do not come again
        self.checkpoints = Checkpoints(self.run, self.signing, request.out)

    def plan(self, narrow: Narrowing = list) -> list[Measurement]:
        facts: WorldFacts = {}
        plans = narrow(self._planner.plans(self.cluster))
        self.measurements = [Measurement(plan, self.cluster, facts) for plan in plans]
        return self.measurements

    def conclude(self, complete: bool) -> Report:
        """Binds and writes every receipt once more, so that a file which changed at any time voids them all."""
        self.checkpoints.stop()
        receipts = [
            measured.receipt(self.run, complete or (measured.keeps and measured.finished), self.measurements)
            for measured in self.measurements
        ]
        verdicts = [measured.verdict(receipt) for measured, receipt in zip(self.measurements, receipts, strict=True)]
        paths: dict[int, Path] = {}
        unsaved = None
        try:
            # Failures first, so that a full disk cannot keep a run's passes and lose its failures.
            for at in sorted(range(len(receipts)), key=lambda at: verdicts[at] != "failed"):
                paths[at] = self.checkpoints.write(self.measurements[at], receipts[at])
        except OSError as error:
            unsaved = f"{len(receipts) - len(paths)} of {len(receipts)} receipts could not be written"
            unsaved += f" under {self.request.out}: {error.strerror}."
            if any(verdict == "failed" and at not in paths for at, verdict in enumerate(verdicts)):
                self.checkpoints.discard_passes()
                unsaved += " `verify` does not know of this failure, and may still admit on earlier receipts."
        verdicts += [
            receipt.outcome(result) for receipt in self.kept + self.failed_before for result in receipt.results
        ]
        verdict = worst(verdicts if complete and not unsaved else [*verdicts, "not_measured"])
        internal = verdict != "failed" and any(measured.internal for measured in self.measurements)
        code = Exit.INTERNAL if internal else Exit[verdict.upper()]
        return Report(verdict, int(code), tuple(receipts), tuple(paths[at] for at in sorted(paths)), unsaved=unsaved)
