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
from epgate.harness.identify.outputs import Outputs
from epgate.harness.identify.results import SubjectResult
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.run.case_runner import CaseRunner
from epgate.harness.run.probe import SubjectInfo
from epgate.subjects.declaration import DISTRIBUTED, Declaration
from epgate.subjects.protocols import Geometry

WITH_GEMMS = ("experts", "layer")


class _Stopped(Exception):
    """The subject could not answer. The reason is in its result."""


class BlackBox:
    def __init__(
        self, info: SubjectInfo, declared: Declaration, entry: SubjectResult, geometry: Geometry, world: int
    ) -> None:
        self.info, self.declared, self.entry, self.geometry = info, declared, entry, geometry
        self.on_ranks = declared.kind in DISTRIBUTED
        self.world = world if self.on_ranks else 1
        self.homes: Tensor
        self.sums: Outputs
        self.dense: dict[str, Outputs] = {}  # by the kind of weights
        self.alone: Outputs

    @property
    def answered(self) -> bool:
        return self.entry.status == "probed"

    def probe(self, cluster: Cluster, tokens: Tokens, dense: bool, format: str) -> None:
        """Dense weights are those that `format` holds."""
        with self._ranks(cluster):
            self.sums = self._ask(sums.__name__, tokens=pack(**vars(tokens)), batch=self.geometry.max_tokens)
            if dense and self.declared.kind in WITH_GEMMS:
                for name, cancelling in (("random weights", False), ("weights that cancel", True)):
                    self.dense[name] = self._ask(experts.__name__, cancelling=cancelling, format=format)

    def confirm(self, cluster: Cluster, tokens: Tokens) -> None:
        """Gives it each token in a call of its own."""
        with self._ranks(cluster):
            self.alone = self._ask(sums.__name__, tokens=pack(**vars(tokens)), batch=1)

    @contextmanager
    def _ranks(self, cluster: Cluster) -> Iterator[None]:
        self._runner = CaseRunner(cluster, self.info, self.world, self.on_ranks, [experts.__name__])
        try:
            yield
        except _Stopped:
            cluster.stop_ranks()
            return
        if problem := self._runner.finish():
            self.entry.status, self.entry.reason = "failed", problem

    def _ask(self, module: str, **params: Any) -> Outputs:
        case = Case("identify", self.geometry, RoutingSample("balanced"), params)
        result = self._runner.run(module, case, self.info.request.seed)
        if result.verdict != "passed":
            self.entry.status = "internal" if result.internal else result.verdict
            self.entry.reason = result.reason
            raise _Stopped
        self.entry.notes = sorted({*self.entry.notes, *result.notes})
        if sums.HOMES in result.facts:
            self.homes = torch.tensor(json.loads(result.facts[sums.HOMES]))
        return Outputs.from_facts(result.facts, self.world)
