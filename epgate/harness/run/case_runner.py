"""Runs cases on one set of ranks, which start again only after a case has left them dead or out of step."""

from collections.abc import Sequence
from typing import Any

from epgate.gates.core.case import Case
from epgate.harness.errors import CannotMeasure, UsageError
from epgate.harness.provenance.privacy import encodable
from epgate.harness.ranks import messages as m
from epgate.harness.ranks.cluster import START_SECONDS, Cluster
from epgate.harness.ranks.pool import R, RankPool, Replies
from epgate.harness.run.case_result import STILL_COMPILING, CaseResult, breakdown, judge
from epgate.harness.run.deadline import LEAST_SECONDS, default_deadline
from epgate.harness.run.probe import SubjectInfo
from epgate.subjects.protocols import Geometry

_RECOVER_SECONDS = 5.0


class CaseRunner:
    def __init__(
        self, cluster: Cluster, subject: SubjectInfo, world: int, on_ranks: bool, preload: Sequence[str] = ()
    ) -> None:
        self.cluster, self.subject, self.world, self.preload = cluster, subject, world, preload
        self.device = subject.request.device
        self.backend = (subject.backend or ("nccl" if self.device == "cuda" else "gloo")) if on_ranks else None
        self.placements: list[m.Placement] = []  # by rank
        self.notes: set[str] = set()  # on how the ranks were connected
        self.seen: list[Any] = [*subject.seen]  # what the ranks' tracers noted
        # A subject that has used up one whole deadline has failed already, and need not use up every other.
        self.stop_when_idle = False
        self.geometries: list[Geometry] = []  # offered to the subject once, before the first case
        self.ranks_lost = False  # the latest case left none to tear down
        self._pool: RankPool | None = None
        # Recompute imports this, at a second a rank. On CUDA the host leaves it, lest it touch the driver.
        if self.device == "cpu" and any(name.endswith("microbatches") for name in preload):
            self.preload = [*preload, "torch._dynamo"]

    def run(self, module: str, case: Case, seed: int, timeout: float | None = None) -> CaseResult:
        """Without a `timeout`, the deadline is the request's, or else the default for the case's size."""
        if self._pool is None and (problem := self._start()):
            self._pool, self.ranks_lost = None, True
            return problem
        seconds = timeout or self.subject.request.timeout or self._default_deadline(case)
        replies = self._ask(m.RunCase.packed(module, case, seed), m.CaseReport, seconds)
        self._refuse_bad_options(replies)
        self.stop_when_idle |= replies.overdue is not None and not replies.compiling
        if not replies.clean and not self._recovered(replies):
            self._pool = None
        self.ranks_lost = self._pool is None
        return judge(replies)

    def finish(self) -> str | None:
        """Tears the ranks down in good order, and says what went wrong if that fails."""
        replies = self._ask(m.TearDown(), m.Reply, self.subject.import_deadline) if self._pool else None
        self._pool = None
        self.cluster.stop_ranks()
        if replies and replies.compiling:
            raise CannotMeasure(f"at teardown, {STILL_COMPILING}")
        return breakdown(replies) if replies else None

    def _refuse_bad_options(self, replies: Replies[m.CaseReport]) -> None:
        errors = [found.error for found in replies.interruptions.values() if found.cause == "bad_subject"]
        if errors and not any(reply.mismatches for reply in replies.by_rank.values()):
            self._pool = None
            self.cluster.stop_ranks()
            raise UsageError(encodable(f"Bad --option for {self.subject.spec.given}: {errors[0]}"))

    def _default_deadline(self, case: Case) -> float:
        declared = self.subject.declared
        return default_deadline(declared.kind, case.geometry, self.world, self.device) if declared else LEAST_SECONDS

    def _ask(self, order: m.Order, expected: type[R], seconds: float) -> Replies[R]:
        if self._pool is None:
            raise RuntimeError("no ranks are running")
        starting = isinstance(order, m.ChooseDevice | m.JoinGroup)
        replies = self._pool.ask(order, expected, seconds, stop_when_idle=self.stop_when_idle and not starting)
        self.seen += [item for reply in replies.by_rank.values() for item in reply.seen]
        return replies

    def _start(self) -> CaseResult | None:
        """Takes the devices before the import, because libraries read their settings then."""
        subject = self.subject
        self._pool = RankPool(self.cluster, self.world, subject.request.compile_timeout, self.preload)
        placed = self._ask(m.ChooseDevice(device=self.device, nodes=self._pool.nodes), m.Placement, START_SECONDS)
        placements = [reply for _, reply in sorted(placed.by_rank.items())]
        # By the GPUs' own ids: where each process sees only one GPU, a count of those visible says nothing.
        shared = self.device == "cuda" and len({placement.gpu_id for placement in placements}) < self.world
        join = m.JoinGroup(backend=self.backend, rendezvous=self.cluster.rendezvous(), shared_gpu=shared)
        started: Replies[Any] = self._ask(join, m.Joined, START_SECONDS) if placed.clean else placed
        if not started.clean:
            return CaseResult("not_measured", f"the ranks could not start: {breakdown(started)}", broke_down=True)
        self.placements = placements
        self.notes |= {reply.note for reply in started.by_rank.values() if reply.note}
        loaded = self._ask(
            subject.load_order, m.SubjectLoaded, subject.import_deadline + subject.load_seconds * self.world
        )
        if loaded.compiling:
            return CaseResult("not_measured", f"while the subject was imported, {STILL_COMPILING}", broke_down=True)
        if not loaded.clean:
            cause = breakdown(loaded) or encodable(next(iter(loaded.interruptions.values())).error)
            return CaseResult("failed", f"while the subject was imported, {cause}", "setup", broke_down=True)
        geometries, self.geometries = self.geometries, []
        if geometries and loaded.by_rank[0].prepares:
            prepared = self._ask(m.Prepare(geometries=geometries), m.Reply, subject.import_deadline)
            if not prepared.clean:  # only cases give a verdict, so they run without it, on new ranks
                self.notes.add(f"its prepare_for did not finish: {breakdown(prepared) or STILL_COMPILING}")
                return self._start()
        return None

    def _recovered(self, replies: Replies[m.CaseReport]) -> bool:
        # An error can leave a CUDA context unusable.
        if not replies.complete or self.device != "cpu":
            return False
        recovered = self._ask(m.Recover(), m.Recovered, _RECOVER_SECONDS)
        return recovered.clean and len({reply.collectives for reply in recovered.by_rank.values()}) == 1
