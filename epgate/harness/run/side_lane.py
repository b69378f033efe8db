"""Runs the default subjects that need only one core two at a time.

They never run beside a transport: its ranks move in step, so one busy core would slow them all.
Subjects that are named never run at the same time: they may share a file, a port or a GPU.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import closing

from epgate.harness.ranks import launched
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.run.plan import Job
from epgate.harness.run.session import Session
from epgate.subjects.declaration import DISTRIBUTED


def is_light(job: Job) -> bool:
    return job.subject.declared is not None and job.subject.declared.kind not in DISTRIBUTED


class SideLane:
    def __init__(self, session: Session, jobs: list[Job]) -> None:
        self._session, self._waiting = session, dict.fromkeys(jobs, True)
        self._seconds: dict[Job, float] = {}
        self._error: Exception | None = None
        self._cluster: Cluster | None = None
        request = session.request
        if len(jobs) > 2 and request.device == "cpu" and not (request.subjects or request.model or launched.world()):
            self._cluster = Cluster(session.signing.child_environment())
            self._thread = threading.Thread(target=self._work, args=(jobs[::-1], self._cluster))
            self._thread.start()

    def claim(self, job: Job) -> bool:
        """True for the first lane that asks."""
        return self._waiting.pop(job, False)

    def finished(self) -> Iterator[tuple[Job, float]]:
        """Wait for this lane's jobs, and give each with its seconds."""
        if self._cluster:
            self._thread.join()
        if self._error:
            raise self._error
        return reversed([*self._seconds.items()])

    def close(self) -> None:
        self._waiting.clear()
        if self._cluster:
            self._cluster.abort()
            self._thread.join()

    def _work(self, jobs: list[Job], cluster: Cluster) -> None:
        try:
            with closing(cluster):
                for job in filter(self.claim, jobs):
                    measured, start = self._session.measurements[job], time.monotonic()
                    measured.crew.cluster = cluster
                    for step in job.steps:
                        measured.run(step)
                    measured.finish()
                    measured.crew.cluster, self._seconds[job] = self._session.cluster, time.monotonic() - start
        except Exception as error:
            self._error = error
