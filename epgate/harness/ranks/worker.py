"""A rank: the only kind of process that loads a subject. It does as it is told, and replies once to each order."""

import faulthandler
import hashlib
import importlib
import os
import socket
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.fx.experimental.symbolic_shapes  # the first backward imports this, which takes a second in each rank

from epgate.gates.core.case import Case
from epgate.gates.core.context import Abandoned, NotMeasured, RankContext, SubjectError
from epgate.harness.errors import UsageError
from epgate.harness.provenance.spec import SubjectSpec, load
from epgate.harness.provenance.tracer import Tracer
from epgate.harness.ranks import devices
from epgate.harness.ranks.channel import Channel, Closed, Message
from epgate.harness.ranks.conformance import declaration_of
from epgate.harness.ranks.stacks import trace_of
from epgate.subjects.declaration import DISTRIBUTED
from epgate.subjects.protocols import Geometry

_MOST_FINDINGS = 3


def node_id() -> str:
    """The same for all processes of one running machine, whatever they were told."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return hashlib.sha256(boot.read_bytes() if boot.exists() else socket.gethostname().encode()).hexdigest()[:16]


class Worker:
    def __init__(self, channel: Channel, rank: int) -> None:
        self.channel, self.rank = channel, rank
        self.tracer = Tracer()
        self.world, self.group, self.device = 1, None, torch.device("cpu")
        self.trial: RankContext | None = None

    def prepare(self, order: Message) -> Message:
        """Take a device. This comes before the import, because libraries read their settings then."""
        self.world = len(order["nodes"])
        self.device = devices.choose(order["device"], self.rank, order["nodes"], order["rendezvous"]["loopback"])
        if order["backend"]:
            self.group = devices.join(order["rendezvous"], order["backend"], self.rank, self.world, self.device)
        return {"node": node_id(), "backend": self.group and dist.get_backend(), **devices.observe(self.device)}

    def load(self, order: Message) -> Message:
        self.options = order["options"]
        try:
            self.subject_class: Any = load(SubjectSpec(**order["spec"]))
            self.declared = declaration_of(self.subject_class, self.options)
        except UsageError as error:
            return {"left": "unusable", "error": str(error)}
        except BaseException as error:
            raised = _raised(SubjectError("setup", error))
            return {**raised, "left": "unimportable"} if isinstance(error, Exception) else raised
        # Where only the gate uses the group, NCCL would add nothing but kernels that spin on a shared GPU.
        gloo = getattr(self.subject_class, "backend", None) == "gloo" or self.declared.kind not in DISTRIBUTED
        return {
            "declared": self.declared.model_dump(mode="json", exclude_defaults=True),
            "backend": "gloo" if gloo else None,
        }

    def describe(self, order: Message) -> Message:
        return {"environment": devices.environment(order["device"])}

    def obstacle(self, order: Message) -> Message:
        """Why the subject cannot be measured here in this setting, if it cannot."""
        reason = None
        if callable(unavailable := getattr(self.subject_class, "unavailable", None)):
            try:
                reason = unavailable(order["device"], order["world"], Geometry(**order["geometry"]))
            except Exception as error:
                reason = f"its unavailable() raised {type(error).__name__}: {error}"
        if not reason and order["device"] == "cuda" and not torch.cuda.is_available():
            reason = f"torch {torch.__version__} finds no CUDA device here"
        return {"reason": str(reason) if reason else None}

    def case(self, order: Message) -> Message:
        gate = importlib.import_module(order["module"])
        trial = self.trial = RankContext(
            Case.from_json(order["case"]),
            order["seed"],
            self.rank,
            self.world,
            self.device,
            self.group,
            self.declared,
            self.subject_class,
            self.options,
            self._tick,
        )
        torch.manual_seed(order["seed"] + self.rank)
        ending: Message = {}
        try:
            gate.run(trial)
            trial.settle("combine")
            trial.close_all()
        except SubjectError as error:
            ending = _raised(error)
        except Abandoned:
            ending = {"left": "abandoned"}
        except NotMeasured as reason:
            ending = {"left": "not_measured", "error": str(reason)}
        except Exception:
            ending = _gate_fault(trial)
        check = trial.check
        return {
            "findings": [asdict(finding) for finding in check.findings[:_MOST_FINDINGS]],
            "elements": check.elements,
            "comparisons": sorted(check.comparisons),
            "digest": check.digest,
            "notes": sorted(trial.notes),
            "facts": trial.facts,
            **ending,
        }

    def recover(self, order: Message) -> Message:
        """After a case that every rank left early: close what is open, and say how many collectives there were."""
        try:
            if self.trial:
                self.trial.close_all()
        except SubjectError as error:
            return _raised(error)
        return {"collectives": self.group._get_sequence_number_for_group() if self.group else 0}

    def finish(self, order: Message) -> Message:
        """Buffers go before the process group. Only a subject that imported the registry can have any."""
        try:
            if lifetime := sys.modules.get("epgate.subjects.lifetime"):
                lifetime.run_cleanups()
            if self.group:
                dist.destroy_process_group()
        except Exception as error:
            return _raised(SubjectError("close", error))
        return {}

    def _tick(self) -> None:
        if self.rank == 0:
            self.channel.send({"tick": True})


def _raised(error: SubjectError) -> Message:
    return {"left": "raised", "stage": error.stage, "error": str(error)[:2000], "stack": trace_of(error.cause)}


def _gate_fault(trial: RankContext) -> Message:
    trace = traceback.format_exc()
    try:
        trial.settle("combine")
    except SubjectError as error:  # the subject broke the device, and the gate merely tripped over it
        return _raised(error)
    return {"left": "gate_fault", "error": trace}


def serve(channel: Channel, rank: int, stacks: int) -> None:
    leave = os._exit
    pid = os.getpid()

    def exit_with_stack(status: int) -> NoReturn:
        if os.getpid() == pid:
            faulthandler.dump_traceback(stacks, all_threads=False)
        leave(status)

    os._exit = exit_with_stack
    worker = Worker(channel, rank)
    try:
        while True:
            for order in channel.read():
                reply = getattr(worker, order["op"])(order)
                channel.send({"reply": {**reply, "seen": worker.tracer.drain()}})
    except Closed:
        return
