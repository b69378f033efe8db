"""Saves a failing case, made as small as a time budget allows."""

import importlib
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from epgate.gates.capture import gate as capture
from epgate.gates.core.case import CaseBuilder, InputSpec
from epgate.gates.core.driver import batch_of
from epgate.gates.inputs.batch import Batch
from epgate.gates.inputs.held import Tensors
from epgate.gates.inputs.own_checks import OWN_CHECKS
from epgate.gates.inputs.routing import dealt
from epgate.gates.inputs.saved import params_of, write_out, written_bytes
from epgate.harness.run.case_runner import CaseRunner
from epgate.harness.run.cutter import Cutter, alike, named_token, seconds_a_try
from epgate.harness.run.measurement import FailedCase, Measurement
from epgate.harness.run.saved_case import MAX_BYTES, Header, write_case
from epgate.subjects.declaration import Declaration

_QUICK_BYTES = 8 << 20  # above this, a case is first tried at fewer ranks and tokens, which needs no file
_SMALL_BYTES = 32 << 20  # above this, expert weights that the seed gives again are not written out
_SUMS = ("transport", "combine")
# Their cases are the driver's batch for the case's values, sent once or several times.
_OF_ONE_BATCH = ("forward", "choice", "gradients", "accumulation", "plan", "slots", "codes")
_OF_THE_RUN = (
    "files",
    "span",
    "slot",
    "seeded",
    "quantise",
)  # a capture's parameters, which its saved case does without


class NotSaved(Exception):
    """The message says why."""


def save_failure(measured: Measurement) -> tuple[Path, Header, int | None]:
    """Save the first failure that can be written out, or else its first. Also gives how many tokens are left."""
    plan, request, declared = measured.plan, measured.request, measured.plan.subject.declared
    if declared is None:
        raise ValueError("a subject that never loaded has no case to save")
    writable = [failure for failure in measured.failures if _is_writable(failure, declared)]
    failure = (writable or [one for one in measured.failures if _own_check(one)] or measured.failures)[0]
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
    if not failure.result.hung and not (writable and _bytes(failure, header, declared) <= _QUICK_BYTES):
        header = (_part_of_capture if plan.capture else _smaller_run)(measured, failure, declared, header)
    most = MAX_BYTES if plan.capture or declared.kind in _SUMS else _SMALL_BYTES
    if writable and _bytes(failure, header, declared) <= most:
        header, tensors = _written_out(measured, failure, declared, header)
    elif not writable and (gate := _own_check(failure)):
        header, tensors = _written_for_own_check(measured, failure, declared, header, gate)
    measured.runner.cluster.stop_ranks()
    if plan.capture and not tensors:
        raise NotSaved(f"no part of the capture that fits {MAX_BYTES >> 20} MiB was found to fail; raise --shrink")
    path = write_case(Path(request.out, "cases"), header, tensors)
    return path, header, len(tensors["ranks"]) if tensors else None


def _is_writable(failure: FailedCase, declared: Declaration) -> bool:
    params, has_batch = failure.case.params, hasattr(importlib.import_module(failure.mode.module), "batch")
    if declared.kind in _SUMS:
        return has_batch
    plain = not params.keys() & {"script", "may_refuse", "calls", "resolution"}
    return plain and (has_batch or failure.mode.gate.name in _OF_ONE_BATCH) and params.get("inputs") != "activation"


def _own_check(failure: FailedCase) -> str | None:
    """The gate that can check this case on saved tensors in its own way, if there is one."""
    gate, params = failure.mode.gate, failure.case.params
    name: str = params.get("inputs", gate.name)  # `gradients` sends other gates' inputs back
    module = OWN_CHECKS.get(name)
    is_its_own = module and ("inputs" in params or module.__name__ == failure.mode.module)
    return name if is_its_own and not params.keys() & {"script", "family"} else None


def _spec(header: Header, declared: Declaration) -> InputSpec:
    return InputSpec(header.case, header.world, header.seed, declared.in_format(header.case.geometry.format))


def _batch(failure: FailedCase, header: Header, declared: Declaration) -> Batch:
    make = getattr(importlib.import_module(failure.mode.module), "batch", batch_of)
    return make(_spec(header, declared))


def _bytes(failure: FailedCase, header: Header, declared: Declaration) -> int:
    return written_bytes(_batch(failure, header, declared), header.case.geometry)


def describing(header: Header, batch: Batch) -> Header:
    """For the file that holds this batch."""
    params = {name: value for name, value in header.case.params.items() if name not in _OF_THE_RUN}
    params |= params_of(batch) | ({"wants": params.get("wants", True)} if header.gate == "gradients" else {})
    return header.model_copy(update={"case": replace(header.case, params=params)})


def _written_out(
    measured: Measurement, failure: FailedCase, declared: Declaration, header: Header
) -> tuple[Header, Tensors]:
    """With its tensors, cut down; or as it was, if one call on them does not show the fault."""
    batch = _batch(failure, header, declared)
    cutter = Cutter(
        measured, failure.result, declared, describing(header, batch), write_out(batch, header.case.geometry)
    )
    can_try = _can_try(measured, failure)
    if not (declared.kind in _SUMS or measured.plan.capture or (can_try and cutter.reproduces())):
        return header, {}
    if can_try:
        cutter.cut()
    return cutter.header, cutter.tensors


def _written_for_own_check(
    measured: Measurement, failure: FailedCase, declared: Declaration, header: Header, gate: str
) -> tuple[Header, Tensors]:
    """With the first of the case's batches that fails on its own, cut down; or as it was."""
    checked = header.model_copy(update={"case": replace(header.case, params=header.case.params | {"checked_by": gate})})
    geometry, end = header.case.geometry, time.monotonic() + measured.request.shrink
    for batch in OWN_CHECKS[gate].batches(_spec(header, declared)) if _can_try(measured, failure) else ():
        if written_bytes(batch, geometry) > _SMALL_BYTES:
            break
        cutter = Cutter(measured, failure.result, declared, describing(checked, batch), write_out(batch, geometry))
        if cutter.reproduces():
            cutter.cut()
            return cutter.header, cutter.tensors
        if time.monotonic() >= end:
            break
    return header, {}


def _can_try(measured: Measurement, failure: FailedCase) -> bool:
    """Ranks on other nodes cannot read the candidates."""
    return not failure.result.hung and len(set(measured.runner.cluster.nodes)) == 1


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
            result = runner.run(mode.module, case, header.seed, seconds_a_try(request, failure.result))
            if alike(result, failure.result):
                return header.model_copy(update={"world": world, "case": case, "reason": result.reason})
    return header


def _part_of_capture(measured: Measurement, failure: FailedCase, declared: Declaration, header: Header) -> Header:
    """Fewer of a capture's tokens, and one slot if need be, so that the rest is quick to write out."""
    plan, request = measured.plan, measured.request
    runner = CaseRunner(measured.runner.cluster, plan.subject, plan.world, plan.on_ranks, [capture.__name__])
    end, unit = time.monotonic() + request.shrink, 1 if declared.limits.unequal_tokens else plan.world

    def still_fails(**params: object) -> bool:
        nonlocal header
        if time.monotonic() >= end:
            return False
        case = replace(header.case, params=header.case.params | params)
        result = runner.run(capture.__name__, case, header.seed, seconds_a_try(request, failure.result))
        if found := alike(result, failure.result):
            header = header.model_copy(update={"case": case, "reason": result.reason})
        return found

    first, last = header.case.params["span"]
    owners = np.repeat(np.arange(plan.world), dealt(np.arange(first, last), plan.world).counts)
    if (token := named_token(header.reason, owners)) is not None:
        still_fails(span=[start := min(first + token, last - unit), start + unit])
    while _bytes(failure, header, declared) > _QUICK_BYTES:
        first, last = header.case.params["span"]
        middle = first + (last - first) // (2 * unit) * unit
        if middle == first or not (still_fails(span=[first, middle]) or still_fails(span=[middle, last])):
            break
    if declared.limits.inactive_slots and declared.kind != "block" and _bytes(failure, header, declared) > MAX_BYTES:
        any(still_fails(slot=slot) for slot in range(plan.geometry.top_k))
    return header
