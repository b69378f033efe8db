"""Cuts a failing case down to few tokens, ranks and slots within a time budget, and saves it."""

import importlib
import math
import time
from dataclasses import replace
from pathlib import Path

import torch

from epgate.gates.core.case import CaseBuilder, InputSpec
from epgate.gates.inputs.saved import Tensors, write_out
from epgate.harness.run.case_result import CaseResult
from epgate.harness.run.case_runner import CaseRunner
from epgate.harness.run.measurement import FailedCase, Measurement
from epgate.harness.run.saved_case import MAX_BYTES, MODULE, Header, write_case
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import ceil_div

_QUICK_BYTES = 8 << 20  # above this, a case is first tried at fewer ranks and tokens, which needs no file


def save_failure(measured: Measurement) -> tuple[Path, Header, int | None]:
    """Save the first failure that can be cut down, or else its first. Also gives how many tokens are left."""
    plan, request, declared = measured.plan, measured.request, measured.plan.subject.declared
    if declared is None:
        raise ValueError("a subject that never loaded has no case to save")
    itemised = [
        failure for failure in measured.failures if hasattr(importlib.import_module(failure.mode.module), "batch")
    ]
    failure = (itemised or measured.failures)[0]
    header = Header(
        subject=plan.subject.spec.given,
        kind=declared.kind,
        options=dict(request.options),
        device="cuda" if request.device == "cuda" else "cpu",
        world=plan.world,
        on_ranks=plan.on_ranks,
        gate=failure.mode.gate.name,
        seed=failure.mode.case_seed(request.seed, failure.case),
        case=failure.case,
        reason=failure.result.reason or "",
    )
    tensors: Tensors = {}
    # Each try at a hang would cost a deadline.
    can_rerun, scripted = not failure.result.hung, bool(itemised) and declared.kind in ("transport", "combine")
    if can_rerun and not (scripted and _bytes(header) <= _QUICK_BYTES):
        header = _smaller_run(measured, failure, declared, header)
    if scripted and _bytes(header) <= MAX_BYTES:
        batch = importlib.import_module(failure.mode.module).batch(_spec(header, declared))
        params = {**header.case.params, "exact": batch.exact, "literal": batch.literal}
        header = header.model_copy(update={"case": replace(header.case, params=params)})
        shrinker = _Shrinker(measured, failure, declared, header, write_out(batch, header.case.geometry.hidden))
        # Ranks on other nodes cannot read the candidates.
        if can_rerun and len(set(measured.runner.cluster.nodes)) == 1:
            shrinker.shrink()
        header, tensors = shrinker.header, shrinker.tensors
    measured.runner.cluster.stop_ranks()
    path = write_case(Path(request.out, "cases"), header, tensors)
    return path, header, len(tensors["ranks"]) if tensors else None


def _spec(header: Header, declared: Declaration) -> InputSpec:
    return InputSpec(header.case, header.world, header.seed, declared)


def _bytes(header: Header) -> int:
    """The most that its tensors take, written out."""
    geometry = header.case.geometry
    return 4 * header.world * geometry.max_tokens * (geometry.top_k + 1) * geometry.hidden


def _alike(result: CaseResult, first: CaseResult) -> bool:
    return result.verdict == "failed" and (result.stage, result.broke_down) == (first.stage, first.broke_down)


def _smaller_run(measured: Measurement, failure: FailedCase, declared: Declaration, header: Header) -> Header:
    """For a case that its gate makes from a seed: the same case at the least --world and --tokens that still fail."""
    plan, request, mode = measured.plan, measured.request, failure.mode
    cluster, end = measured.runner.cluster, time.monotonic() + request.shrink
    counts = [2**power for power in range((plan.geometry.max_tokens - 1).bit_length())]
    for world in (world for world in range(1, plan.world + 1) if plan.geometry.experts % world == 0):
        runner = CaseRunner(cluster, plan.subject, world, plan.on_ranks, [mode.module])
        tried = [failure.case] if world == plan.world else []
        for tokens in (*counts, plan.geometry.max_tokens):
            geometry = replace(plan.geometry, max_tokens=tokens)
            draw = failure.case.draw
            from_file = (replace(draw, ids=draw.ids and draw.ids[: world * tokens]),) if mode.routing_sha256 else ()
            builder = CaseBuilder(geometry, world, request.device, declared, mode.routing, from_file)
            listed = importlib.import_module(mode.module).cases(builder)
            case = next((case for case in listed if case.label == failure.case.label), None)
            ranks = world if plan.on_ranks else None
            if case is None or case in tried or declared.limits.excludes(case.geometry, ranks, request.device):
                continue
            if time.monotonic() >= end:
                return header
            tried.append(case)
            result = runner.run(mode.module, case, header.seed, min(request.timeout or math.inf, request.shrink))
            if _alike(result, failure.result):
                return header.model_copy(update={"world": world, "case": case, "reason": result.reason})
    return header


class _Shrinker:
    def __init__(
        self, measured: Measurement, failure: FailedCase, declared: Declaration, header: Header, tensors: Tensors
    ) -> None:
        self.measured, self.original, self.limits = measured, failure.result, declared.limits
        self.header, self.tensors = header, tensors
        self.end = time.monotonic() + measured.request.shrink
        self.runner: CaseRunner | None = None

    def shrink(self) -> None:
        # A first pass leaves few enough tokens to fit on fewer ranks, where each further try is cheaper.
        self._fewer_tokens(finest=False)
        self._fewer_ranks()
        self._fewer_tokens(finest=True)
        if self.limits.inactive_slots:
            self._fewer_slots()

    def _fewer_tokens(self, finest: bool) -> None:
        chunk = ceil_div(len(self.tensors["ranks"]), 2)
        while chunk and not self._late:
            start, before = 0, len(self.tensors["ranks"])
            while start < len(self.tensors["ranks"]) and not self._late:
                keep = torch.ones(len(self.tensors["ranks"]), dtype=torch.bool)
                keep[start : start + chunk] = False
                if not self._still_fails({name: tensor[keep] for name, tensor in self.tensors.items()}):
                    start += chunk
            if not finest and len(self.tensors["ranks"]) == before:
                return
            chunk = ceil_div(chunk, 2) if chunk > 1 else 0

    def _fewer_ranks(self) -> None:
        geometry = self.header.case.geometry
        for world in range(1, self.header.world):
            if geometry.experts % world or self.limits.excludes(geometry, world, self.header.device):
                continue
            ranks, order = (self.tensors["ranks"] % world).sort(stable=True)
            moved = {**{name: tensor[order] for name, tensor in self.tensors.items()}, "ranks": ranks}
            if ranks.bincount(minlength=1).max() <= geometry.max_tokens and self._still_fails(moved, world):
                return

    def _fewer_slots(self) -> None:
        for token, slot in (self.tensors["expert_ids"] >= 0).nonzero().tolist():
            ids = self.tensors["expert_ids"].clone()
            ids[token, slot] = -1
            self._still_fails({**self.tensors, "expert_ids": ids})

    @property
    def _late(self) -> bool:
        return time.monotonic() >= self.end

    def _still_fails(self, tensors: Tensors, world: int | None = None) -> bool:
        """Try a smaller input, and keep it if it fails in the same way."""
        if self._late:
            return False
        header = self.header.model_copy(update={"world": world or self.header.world})
        result = self._run(header, tensors)
        if not _alike(result, self.original):
            return False
        self.header, self.tensors = header.model_copy(update={"reason": result.reason}), tensors
        return True

    def _run(self, header: Header, tensors: Tensors) -> CaseResult:
        cluster, request = self.measured.runner.cluster, self.measured.request
        if self.runner is None or self.runner.world != header.world:
            self.runner = CaseRunner(cluster, self.measured.plan.subject, header.world, header.on_ranks, [MODULE])
        path = write_case(cluster.scratch, header, tensors)
        try:
            return self.runner.run(
                MODULE, header.reading(path), header.seed, min(request.timeout or math.inf, request.shrink)
            )
        finally:
            path.unlink()
