"""Loads a subject in a process of its own, to learn what it declares and whether it can run here."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from epgate.harness.errors import CannotMeasure, UsageError
from epgate.harness.provenance.privacy import encodable
from epgate.harness.provenance.spec import SubjectSpec
from epgate.harness.ranks import messages as m
from epgate.harness.ranks.cluster import START_SECONDS, Cluster
from epgate.harness.ranks.pool import RankPool
from epgate.harness.run.case_result import STILL_COMPILING, breakdown
from epgate.harness.run.deadline import LEAST_SECONDS
from epgate.harness.run.request import Request
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry

_LEAST_IMPORT_SECONDS = 30.0


@dataclass
class SubjectInfo:
    """A subject as it was requested, and what loading it showed."""

    spec: SubjectSpec
    request: Request
    environment: dict[str, Any]
    declared: Declaration | None = None
    crash: str | None = None  # it hung or died while it was imported
    backend: str | None = None
    load_seconds: float = 0.0
    seen: list[Any] = field(default_factory=list)
    config: dict[str, Any] | None = None  # the model's

    @property
    def load_order(self) -> m.LoadSubject:
        return m.LoadSubject(spec=self.spec, options=self.request.options, config=self.config)

    @property
    def import_deadline(self) -> float:
        return max(self.request.timeout or LEAST_SECONDS, _LEAST_IMPORT_SECONDS)


class Probe:
    """The process in which the subject is loaded. It lives until the cluster starts other ranks."""

    def __init__(
        self, cluster: Cluster, spec: SubjectSpec, request: Request, config: dict[str, Any] | None = None
    ) -> None:
        self._pool = RankPool(cluster, 1, request.compile_timeout)
        machine = self._pool.ask(m.DescribeMachine(device=request.device), m.Machine, START_SECONDS)
        if not machine.clean:
            raise CannotMeasure(f"no rank could start: {breakdown(machine)}")
        self.subject = subject = SubjectInfo(spec, request, machine.by_rank[0].environment, config=config)
        replies = self._pool.ask(subject.load_order, m.SubjectLoaded, subject.import_deadline)
        reply = replies.by_rank.get(0, m.SubjectLoaded())
        subject.seen, subject.load_seconds = reply.seen, replies.seconds
        match reply.interruption:
            case m.Interruption(cause="bad_subject", error=error):
                raise UsageError(error)
            case m.Interruption(cause="import_error", error=error, stack=stack):
                where = "".join(f"\n    {frame}" for frame in stack)
                raise UsageError(f"{spec.given} failed to import. Mend or install what this names: {error}{where}")
        if replies.compiling:
            raise CannotMeasure(f"while {spec.given} was imported, {STILL_COMPILING}")
        if replies.clean:
            subject.declared, subject.backend = reply.declared, reply.backend
        else:
            subject.crash = f"while it was imported, {breakdown(replies)}"
        self._lost: str | None = None

    def obstacle(self, world: int, geometry: Geometry, device: str | None = None) -> str | None:
        """Why the subject cannot run here in this setting, if it cannot."""
        if self._lost is None:
            order = m.CheckAvailable(device=device or self.subject.request.device, world=world, geometry=geometry)
            replies = self._pool.ask(order, m.Availability, self.subject.import_deadline)
            if replies.clean:
                self.subject.seen += replies.by_rank[0].seen
                return encodable(replies.by_rank[0].obstacle or "") or None
            # A late reply would be taken for the next question's, so none is asked.
            self._lost = f"while it checked whether it can run here, {breakdown(replies) or STILL_COMPILING}"
        return self._lost

    @cached_property
    def free_gpu_memory(self) -> list[int]:
        """The free bytes on each GPU of this node."""
        if self._lost or self.subject.request.device != "cuda":
            return []
        replies = self._pool.ask(m.ReportGpuMemory(), m.GpuMemory, START_SECONDS)
        return replies.by_rank[0].free if replies.clean else []
