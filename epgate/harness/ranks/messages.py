"""Every message between the supervisor, the hosts and the ranks. They travel as JSON, tagged with their class."""

import base64
import functools
import json
import operator
import zlib
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Discriminator, Tag, TypeAdapter

from epgate.gates.core.case import Case
from epgate.harness.provenance.spec import SubjectSpec
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry

_CLASSES: list[type["Message"]] = []


class Payload(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Message(Payload):
    def __init_subclass__(cls) -> None:
        _CLASSES.append(cls)


# From the supervisor to a host, each followed by the host's answer.


class StartRanks(Message):
    ranks: list[int]
    preload: list[str]  # modules to import before the fork


class StopRanks(Message):
    pass


class Done(Message):
    pass


class DescribeHost(Message):
    pass


class HostInfo(Message):
    node: str
    software: dict[str, str]  # must be the same on every host


class ReportActivity(Message):
    pass


class Activity(Message):
    cpu_seconds: float  # of all processes below the host
    compiling: bool


class DumpStacks(Message):
    ranks: list[int]


class RankDump(Payload):
    stack: str = ""  # as faulthandler writes it
    log: str = ""  # the end of the rank's output


class Stacks(Message):
    dumps: dict[int, RankDump]


class Shutdown(Message):
    code: int


# From a rank, by way of its host, which fills in `rank`.


class RankEvent(Message):
    rank: int = 0


class RoundDone(RankEvent):
    """A rank has finished one part of a long case, which restarts the deadline."""


class Exited(RankEvent):
    code: int


class Interruption(Payload):
    """Why a rank did not carry an order out to its end."""

    cause: Literal["raised", "import_error", "bad_subject", "abandoned", "not_measured", "gate_crashed"]
    error: str = ""
    stage: str | None = None  # set where the subject raised
    stack: list[str] = []
    out_of_memory: bool = False  # what the subject raised says so


class Reply(RankEvent):
    interruption: Interruption | None = None
    seen: list[Any] = []  # what the tracer has noted since the last reply


# From the supervisor to every rank. Each order is followed by its reply, if that says more than `Reply`.


class Order(Message):
    pass


class ChooseDevice(Order):
    device: str
    nodes: list[str]  # of each rank


class Placement(Reply):
    node: str
    gpu: str | None
    gpu_id: str | None


class Rendezvous(Payload):
    """Where a new set of ranks meets: in a file on one host, or else under a prefix in torchrun's store."""

    file: str | None = None
    prefix: str = ""
    supervisor: str = "127.0.0.1"  # its address, whose route picks the network interface


class JoinGroup(Order):
    backend: str | None  # None: a single process, with no group
    rendezvous: Rendezvous
    shared_gpu: bool


class Joined(Reply):
    note: str | None  # for the receipt


class DescribeMachine(Order):
    device: str


class Machine(Reply):
    environment: dict[str, Any]


class ReportGpuMemory(Order):
    pass


class GpuMemory(Reply):
    free: list[int]  # bytes, for each GPU


class LoadSubject(Order):
    spec: SubjectSpec
    options: dict[str, Any]
    config: dict[str, Any] | None = None  # that a drop-in module is built from; None: the run has no model


class SubjectLoaded(Reply):
    declared: Declaration | None = None
    backend: str | None = None  # None: the device's own
    prepares: bool = False


class Prepare(Order):
    geometries: list[Geometry]  # of the cases to come


class CheckAvailable(Order):
    device: str
    world: int
    geometry: Geometry


RECIPE_REFUSED = "its constructor refuses this recipe"  # the start of an obstacle


class Availability(Reply):
    obstacle: str | None


class RunCase(Order):
    module: str
    case: Case
    seed: int
    trace: str | None = None  # the case's expert ids, compressed: as JSON they would be megabytes

    @classmethod
    def packed(cls, module: str, case: Case, seed: int) -> Self:
        if not case.draw.ids:
            return cls(module=module, case=case, seed=seed)
        ids = np.asarray(case.draw.ids, dtype="<i4").reshape(-1, 1)
        # Byte planes, because the upper ones are nearly constant.
        trace = base64.b64encode(zlib.compress(ids.view(np.uint8).T.tobytes(), 1)).decode()
        first_row = replace(case.draw, ids=case.draw.ids[:1])
        return cls(module=module, case=replace(case, draw=first_row), seed=seed, trace=trace)

    def unpacked(self) -> Case:
        if self.trace is None or not self.case.draw.ids:
            return self.case
        planes = np.frombuffer(zlib.decompress(base64.b64decode(self.trace)), np.uint8).reshape(4, -1)
        ids = planes.T.copy().view("<i4").reshape(-1, len(self.case.draw.ids[0]))
        return replace(self.case, draw=replace(self.case.draw, ids=ids.tolist()))


class CaseReport(Reply):
    mismatches: list[tuple[int, str, str]] = []  # round, stage and message
    elements: int = 0
    comparisons: list[str] = []
    digest: str = ""
    notes: list[str] = []
    facts: dict[str, str] = {}
    peak_bytes: int | None = None  # of device memory; None on the CPU


class Recover(Order):
    """Closes what an interrupted case left open."""


class Recovered(Reply):
    collectives: int = 0  # so far: ranks that agree on it are still in step


class TearDown(Order):
    pass


def _tagged_union() -> TypeAdapter[Message]:
    members: Any = [Annotated[cls, Tag(cls.__name__)] for cls in _CLASSES]
    tag = Discriminator(lambda data: data.pop("type", None) if isinstance(data, dict) else None)
    union: Any = Annotated[functools.reduce(operator.or_, members), tag]
    return TypeAdapter(union)


_ANY_MESSAGE = _tagged_union()


# The json module, unlike pydantic's, carries lone surrogates, which a path or an exception's text may hold.
def encode(message: Message) -> bytes:
    return json.dumps({"type": type(message).__name__, **message.model_dump()}).encode()


def decode(line: bytes) -> Message:
    return _ANY_MESSAGE.validate_python(json.loads(line))
