"""Cuts the tensors of a failing case down to few tokens, ranks and slots, within a time budget."""

import math
import re
import time

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.chunks import Ints
from epgate.gates.inputs.held import Tensors
from epgate.gates.inputs.saved import BY_TOKEN
from epgate.harness.run.case_result import CaseResult
from epgate.harness.run.case_runner import CaseRunner
from epgate.harness.run.measurement import Measurement
from epgate.harness.run.request import Request
from epgate.harness.run.saved_case import MODULE, Header, write_case
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import ceil_div


def alike(result: CaseResult, first: CaseResult) -> bool:
    return result.verdict == "failed" and _manner(result) == _manner(first)


def _manner(result: CaseResult) -> tuple[object, ...]:
    """A wrong value must not turn into an error, as it may with no tokens left, nor one error into another."""
    raised = re.match(r"ranks? [^:]* raised in [^:]*: (\w+)", result.reason or "")
    return result.stage, result.broke_down, raised and raised[1]


def seconds_a_try(request: Request, first: CaseResult) -> float:
    return min(request.timeout or math.inf, max(request.shrink, 2 * first.seconds))


def named_token(reason: str, owners: Ints) -> int | None:
    """The token that a failure names, among those of these ranks. It is only a first guess at what matters."""
    found = re.match(r"\w+, rank (\d+): .*?\btoken (\d+)(?: of rank (\d+))?", reason)
    tokens = np.flatnonzero(owners == int(found[3] or found[1])) if found else ()
    return int(tokens[int(found[2])]) if found and int(found[2]) < len(tokens) else None


class Cutter:
    def __init__(
        self, measured: Measurement, original: CaseResult, declared: Declaration, header: Header, tensors: Tensors
    ) -> None:
        self.measured, self.original, self.limits = measured, original, declared.limits
        self.header, self.tensors = header, tensors
        self.end = time.monotonic() + measured.request.shrink
        self.runner: CaseRunner | None = None

    def reproduces(self) -> bool:
        """Whether the tensors as they are fail in the same way. This is asked however little time there is."""
        return self._keeps(self.header, self.tensors, None)

    def cut(self) -> None:
        checked_by = self.header.case.params.get("checked_by")
        if checked_by == "right-or-refused" and self.header.world > 1:
            return  # a sound subject may refuse an odd input, so every rank must keep one
        if (token := named_token(self.header.reason, self.tensors["ranks"].numpy())) is not None:
            self._keeps_tokens(self._places == self._places[token])
        # A first pass leaves few enough tokens to fit on fewer ranks, where each further try is cheaper.
        self._fewer_tokens(finest=False)
        self._fewer_ranks()
        self._fewer_tokens(finest=True)
        # A gate's own check counts on the slots that it filled.
        if self.limits.inactive_slots and "expert_ids" in self.tensors and not checked_by:
            self._fewer_slots()

    @property
    def _places(self) -> Tensor:
        """For each token, a number from 0 up. Those with the same one go or stay together."""
        ranks = self.tensors["ranks"]
        numbers = torch.arange(len(ranks))
        return numbers if self.limits.unequal_tokens else numbers - torch.searchsorted(ranks, ranks)

    def _fewer_tokens(self, finest: bool) -> None:
        chunk = ceil_div(len(self._places.unique()), 2)
        while chunk and not self._late:
            start, before = 0, len(self._places)
            while (self._places >= start).any() and not self._late:
                if not self._keeps_tokens((self._places < start) | (self._places >= start + chunk)):
                    start += chunk
            if not finest and len(self._places) == before:
                return
            chunk = ceil_div(chunk, 2) if chunk > 1 else 0

    def _fewer_ranks(self) -> None:
        geometry = self.header.case.geometry
        for world in range(1, self.header.world):
            if geometry.experts % world or self.limits.excludes(geometry, world, self.header.device):
                continue
            ranks, order = (self.tensors["ranks"] % world).sort(stable=True)
            moved = {**self._tokens(order), "ranks": ranks}
            if ranks.bincount(minlength=1).max() <= geometry.max_tokens and self._still_fails(moved, world):
                return

    def _fewer_slots(self) -> None:
        for token, slot in (self.tensors["expert_ids"] >= 0).nonzero().tolist():
            ids = self.tensors["expert_ids"].clone()
            ids[token, slot] = -1
            self._still_fails({**self.tensors, "expert_ids": ids})

    def _tokens(self, chosen: Tensor) -> Tensors:
        return {name: tensor[chosen] if name in BY_TOKEN else tensor for name, tensor in self.tensors.items()}

    def _keeps_tokens(self, chosen: Tensor) -> bool:
        return self._still_fails(self._tokens(chosen))

    @property
    def _late(self) -> bool:
        return time.monotonic() >= self.end

    def _still_fails(self, tensors: Tensors, world: int | None = None) -> bool:
        """Try a smaller input, and keep it if it fails in the same way."""
        header = self.header.model_copy(update={"world": world or self.header.world})
        seconds = seconds_a_try(self.measured.request, self.original)
        return not self._late and self._keeps(header, _without_idle_experts(tensors), seconds)

    def _keeps(self, header: Header, tensors: Tensors, seconds: float | None) -> bool:
        cluster = self.measured.runner.cluster
        if self.runner is None or self.runner.world != header.world:
            self.runner = CaseRunner(cluster, self.measured.plan.subject, header.world, header.on_ranks, [MODULE])
        path = write_case(cluster.scratch, header, tensors)
        try:
            result = self.runner.run(MODULE, header.reading(path), header.seed, seconds)
        finally:
            path.unlink()
        if found := alike(result, self.original):
            self.header, self.tensors = header.model_copy(update={"reason": result.reason}), tensors
        return found


def _without_idle_experts(tensors: Tensors) -> Tensors:
    """Where each expert's weights are entries of their own."""
    if "expert_ids" not in tensors:
        return tensors
    busy = {"", *map(str, tensors["expert_ids"].unique().tolist())}
    return {name: tensor for name, tensor in tensors.items() if name.partition(".")[2] in busy}
