"""One subject under `identify`: its ranks, the questions put to them, and what came back."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from epgate.gates.core.case import Case, RoutingSample
from epgate.gates.identify import experts, sums
from epgate.gates.identify.tokens import Tokens, pack
from epgate.harness.identify.answers import Answers
from epgate.harness.identify.findings import Subject
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.run.crew import Crew
from epgate.harness.run.probe import Probed
from epgate.harness.run.request import Request
from epgate.subjects.declaration import DISTRIBUTED, Declaration
from epgate.subjects.protocols import Geometry

WITH_GEMMS = ("experts", "layer")


class _Stopped(Exception):
    """The subject's entry says why."""


class Examinee:
    def __init__(self, probed: Probed, declared: Declaration, entry: Subject, geometry: Geometry, world: int) -> None:
        self.probed, self.declared, self.entry, self.geometry = probed, declared, entry, geometry
        self.on_ranks = declared.kind in DISTRIBUTED
        self.world = world if self.on_ranks else 1
        self.homes: Tensor
        self.sums: Answers
        self.dense: dict[str, Answers] = {}  # by the kind of weights
        self.alone: Answers

    @property
    def sound(self) -> bool:
        return self.entry.status == "probed"

    def examine(self, cluster: Cluster, request: Request, tokens: Tokens, dense: bool) -> None:
        with self._ranks(cluster, request):
            self.sums = self._ask(sums.__name__, tokens=pack(**vars(tokens)), batch=self.geometry.max_tokens)
            if dense and self.declared.kind in WITH_GEMMS:
                for name, cancelling in (("random weights", False), ("weights that cancel", True)):
                    self.dense[name] = self._ask(experts.__name__, cancelling=cancelling)

    def confirm(self, cluster: Cluster, request: Request, tokens: Tokens) -> None:
        """Give it each token in a call of its own."""
        with self._ranks(cluster, request):
            self.alone = self._ask(sums.__name__, tokens=pack(**vars(tokens)), batch=1)

    @contextmanager
    def _ranks(self, cluster: Cluster, request: Request) -> Iterator[None]:
        self._request = request
        self._crew = Crew(cluster, self.probed, self.world, self.on_ranks, request.device, [experts.__name__])
        try:
            yield
        except _Stopped:
            cluster.stop_ranks()
            return
        if problem := self._crew.finish(request.timeout):
            self.entry.status, self.entry.reason = "failed", problem

    def _ask(self, module: str, **params: Any) -> Answers:
        case = Case("identify", self.geometry, RoutingSample("balanced"), params)
        outcome = self._crew.run(module, case, self._request.seed, self._request.timeout)
        if outcome.verdict != "passed":
            self.entry.status = "internal" if outcome.internal else outcome.verdict
            self.entry.reason = outcome.reason
            raise _Stopped
        self.entry.notes = sorted({*self.entry.notes, *outcome.notes})
        if sums.HOMES in outcome.facts:
            self.homes = torch.tensor(json.loads(outcome.facts[sums.HOMES]))
        return Answers.from_facts(outcome.facts, self.world)
