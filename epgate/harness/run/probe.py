"""Loads a subject in a process of its own, to learn what it declares and whether it can run here."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from epgate.harness.errors import UsageError
from epgate.harness.provenance.spec import SubjectSpec
from epgate.harness.ranks.channel import Message
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.ranks.pool import Pool
from epgate.harness.run.outcome import breakdown
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry

LOAD_SECONDS = 30.0  # the least that an import is given, however short the deadline for a case


@dataclass
class Probed:
    spec: SubjectSpec
    options: Mapping[str, Any]
    environment: Message
    declared: Declaration | None = None
    crash: str | None = None  # it hung or died while it was imported
    backend: str | None = None
    load_seconds: float = 0.0
    seen: list[Any] = field(default_factory=list)

    @property
    def load_order(self) -> Message:
        return {"op": "load", "spec": asdict(self.spec), "options": dict(self.options)}


class Probe:
    """Good until the cluster starts other ranks."""

    def __init__(self, cluster: Cluster, spec: SubjectSpec, options: Mapping[str, Any], device: str, timeout: float):
        self._pool, self._seconds = Pool(cluster, 1), max(timeout, LOAD_SECONDS)
        described = self._pool.ask({"op": "describe", "device": device}, self._seconds)
        self.subject = subject = Probed(spec, options, described.replies[0]["environment"])
        start = time.monotonic()
        answer = self._pool.ask(subject.load_order, self._seconds)
        subject.load_seconds = time.monotonic() - start
        reply = answer.replies.get(0, {})
        subject.seen = reply.get("seen", [])
        if reply.get("left") == "unusable":
            raise UsageError(reply["error"])
        if reply.get("left") == "unimportable":
            where = "".join(f"\n    {frame}" for frame in reply["stack"])
            raise UsageError(f"{spec.given} failed to import. Mend or install what this names: {reply['error']}{where}")
        if answer.clean:
            subject.declared, subject.backend = Declaration(**reply["declared"]), reply["backend"]
        else:
            subject.crash = f"while it was imported, {breakdown(answer)}"

    def obstacle(self, world: int, geometry: Geometry, device: str) -> str | None:
        order = {"op": "obstacle", "device": device, "world": world, "geometry": asdict(geometry)}
        answer = self._pool.ask(order, self._seconds)
        if not answer.clean:
            return f"while it checked whether it can run here, {breakdown(answer) or 'it had stopped'}"
        reason: str | None = answer.replies[0]["reason"]
        return reason
