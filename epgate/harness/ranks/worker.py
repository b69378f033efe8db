"""A rank: the only kind of process that loads a subject. It replies once to each order."""

import contextlib
import faulthandler
import importlib
import os
import sys
import time
import traceback
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.fx.experimental.symbolic_shapes  # the first backward imports this, which takes a second in each rank

from epgate.gates.core.context import Abandoned, NotMeasured, RankContext, SubjectError
from epgate.gates.core.memory import is_out_of_memory
from epgate.harness.errors import UsageError
from epgate.harness.provenance.spec import load
from epgate.harness.provenance.tracer import Tracer
from epgate.harness.ranks import devices
from epgate.harness.ranks import messages as m
from epgate.harness.ranks.channel import Channel, Closed
from epgate.harness.ranks.conformance import declaration_of
from epgate.harness.ranks.stacks import trace_of
from epgate.subjects.declaration import DISTRIBUTED, ROUTERS
from epgate.subjects.drop_in.block import as_block, is_drop_in
from epgate.subjects.protocols import REFUSALS, BadOption

_MOST_MISMATCHES = 3
_ROUND_REPORT_SECONDS = 0.25  # rounds that follow each other more closely are reported as one


class Worker:
    def __init__(self, channel: Channel, rank: int) -> None:
        self.channel, self.rank = channel, rank
        self.tracer = Tracer()
        self.world, self.group, self.device = 1, None, torch.device("cpu")
        self.context: RankContext | None = None
        self.shared_gpu, self._last_round = False, 0.0

    def carry_out(self, order: m.Message) -> m.Reply:
        match order:
            case m.ChooseDevice():
                self.world, self.device = len(order.nodes), devices.choose(order.device, self.rank, order.nodes)
                return m.Placement(node=devices.node_id(), **devices.observe(self.device))
            case m.JoinGroup():
                return self._join(order)
            case m.DescribeMachine():
                return m.Machine(environment=devices.environment(order.device))
            case m.ReportGpuMemory():
                return m.GpuMemory(free=devices.free_gpu_memory())
            case m.LoadSubject():
                return self._load(order)
            case m.CheckAvailable():
                return m.Availability(obstacle=self._obstacle(order))
            case m.Prepare():
                return self._prepare(order)
            case m.RunCase():
                return self._run_case(order)
            case m.Recover():
                return self._recover()
            case m.TearDown():
                return self._tear_down()
        raise TypeError(f"a rank cannot carry out {type(order).__name__}")

    def _join(self, order: m.JoinGroup) -> m.Joined:
        devices.choose_interface(order.rendezvous.supervisor)
        self.shared_gpu = order.shared_gpu
        note = devices.set_up_nccl(self.rank, self.device, order.shared_gpu) if self.device.type == "cuda" else None
        if order.backend:
            self.group = devices.join(order.rendezvous, order.backend, self.rank, self.world, self.device)
        return m.Joined(note=note if order.backend == "nccl" else None)

    def _load(self, order: m.LoadSubject) -> m.SubjectLoaded:
        self.options = order.options
        try:
            self.subject_class: Any = load(order.spec)
            if is_drop_in(self.subject_class):
                self.subject_class = _drop_in(self.subject_class, order.config)
            self.declared = declaration_of(self.subject_class, self.options)
        except UsageError as error:
            return m.SubjectLoaded(interruption=m.Interruption(cause="bad_subject", error=str(error)))
        except BaseException as error:
            interruption = _raised(SubjectError("setup", error))
            if isinstance(error, Exception):
                interruption.cause = "import_error"
            return m.SubjectLoaded(interruption=interruption)
        # Where only the gate uses the group, NCCL would add nothing but kernels that spin on a shared GPU.
        gloo = getattr(self.subject_class, "backend", None) == "gloo" or self.declared.kind not in DISTRIBUTED
        prepares = self.declared.kind in DISTRIBUTED and hasattr(self.subject_class, "prepare_for")
        return m.SubjectLoaded(declared=self.declared, backend="gloo" if gloo else None, prepares=prepares)

    def _prepare(self, order: m.Prepare) -> m.Reply:
        try:
            self.subject_class.prepare_for(self.group, order.geometries, self.device, **self.options)
        except Exception as error:
            return m.Reply(interruption=_raised(SubjectError("setup", error)))
        return m.Reply()

    def _obstacle(self, order: m.CheckAvailable) -> str | None:
        reason = devices.interpreter_problem() if order.device == "cuda" else None
        if not reason and callable(unavailable := getattr(self.subject_class, "unavailable", None)):
            try:
                reason = unavailable(order.device, order.world, order.geometry)
            except Exception as error:
                reason = f"its unavailable() raised {type(error).__name__}: {error}"
        if not reason and order.device == "cuda" and not torch.cuda.is_available():
            reason = f"torch {torch.__version__} finds no CUDA device here"
        if not reason and self.declared.kind in ROUTERS:
            reason = self._refusal(order)
        return str(reason) if reason else None

    def _refusal(self, order: m.CheckAvailable) -> str | None:
        """A constructor says which recipes the subject follows. Any other error of its is left for a gate to find."""
        device, subject = torch.device("cuda:0" if order.device == "cuda" else "cpu"), None
        try:
            subject = self.subject_class(order.geometry, device, **self.options)
        except (Exception, SystemExit) as error:
            if isinstance(error, REFUSALS):
                return f"{m.RECIPE_REFUSED}: {type(error).__name__}: {error}"
        with contextlib.suppress(Exception):
            getattr(subject, "close", lambda: None)()
        return None

    def _run_case(self, order: m.RunCase) -> m.CaseReport:
        gate = importlib.import_module(order.module)
        context = self.context = RankContext(
            order.unpacked(),
            order.seed,
            self.rank,
            self.world,
            self.device,
            self.group,
            self.declared,
            self.subject_class,
            self.options,
            self._round_done,
            self.shared_gpu,
        )
        on_gpu, interruption = self.device.type == "cuda", None
        # For each sort of device that is not in use, torch.manual_seed formats a stack trace and keeps it.
        (torch.manual_seed if on_gpu else torch.default_generator.manual_seed)(order.seed + self.rank)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(self.device)
        try:
            gate.run(context)
            context.settle("combine")
            context.close_all()
        except SubjectError as error:
            interruption = _raised(error)
            if isinstance(error.cause, BadOption) and error.stage == "setup":
                interruption = m.Interruption(cause="bad_subject", error=str(error.cause))
        except Abandoned:
            interruption = m.Interruption(cause="abandoned")
        except NotMeasured as reason:
            interruption = m.Interruption(cause="not_measured", error=str(reason))
        except Exception as error:
            interruption = _gate_crashed(context, error)
        check = context.check
        return m.CaseReport(
            interruption=interruption,
            mismatches=[(found.step, found.stage, found.message) for found in check.findings[:_MOST_MISMATCHES]],
            elements=check.elements,
            comparisons=sorted(check.comparisons),
            digest=check.digest,
            notes=sorted(context.notes),
            facts=context.facts,
            peak_bytes=torch.cuda.max_memory_allocated(self.device) if on_gpu and not interruption else None,
        )

    def _recover(self) -> m.Recovered:
        try:
            if self.context:
                self.context.close_all()
        except SubjectError as error:
            return m.Recovered(interruption=_raised(error))
        return m.Recovered(collectives=self.group._get_sequence_number_for_group() if self.group else 0)

    def _tear_down(self) -> m.Reply:
        try:
            # Buffers go before the process group. Only a subject that imported the registry can have any.
            if lifetime := sys.modules.get("epgate.subjects.lifetime"):
                lifetime.run_cleanups()
            if self.group:
                dist.destroy_process_group()
        except Exception as error:
            return m.Reply(interruption=_raised(SubjectError("close", error)))
        return m.Reply()

    def _round_done(self) -> None:
        if (now := time.monotonic()) - self._last_round >= _ROUND_REPORT_SECONDS:
            self._last_round = now
            self.channel.send(m.RoundDone())


def _drop_in(module: type, config: dict[str, Any] | None) -> type:
    if config is None:
        raise UsageError(
            f"{module.__name__} is a module with no `kind`. If it stands in for transformers' MoE block, "
            'give `run` the --model to build it for. Otherwise add a kind, as in kind = "experts".'
        )
    return as_block(module, config)


def _raised(error: SubjectError) -> m.Interruption:
    return m.Interruption(
        cause="raised",
        stage=error.stage,
        error=str(error)[:2000],
        stack=trace_of(error.cause),
        out_of_memory=is_out_of_memory(error.cause),
    )


def _gate_crashed(context: RankContext, crash: Exception) -> m.Interruption:
    trace = traceback.format_exc()
    try:
        context.settle("combine")
    except SubjectError as error:  # the subject broke the device, and the gate merely tripped over it
        return _raised(error)
    if is_out_of_memory(crash):
        reason = f"too little memory was free on {context.device} for the gate's own work: {crash!r}"
        return m.Interruption(cause="not_measured", error=reason[:2000])
    return m.Interruption(cause="gate_crashed", error=trace)


def serve(channel: Channel, rank: int, stacks: int) -> None:
    leave, pid = os._exit, os.getpid()

    def exit_with_stack(status: int) -> NoReturn:
        if os.getpid() == pid:
            faulthandler.dump_traceback(stacks, all_threads=False)
        leave(status)

    os._exit = exit_with_stack
    worker = Worker(channel, rank)
    with contextlib.suppress(Closed):
        while True:
            for order in channel.read():
                reply = worker.carry_out(order)
                reply.seen = worker.tracer.drain()
                channel.send(reply)
