"""One case on one rank, and the gate's only way to call the subject."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from epgate.gates.core.case import Case, InputSpec
from epgate.gates.core.check import Checker
from epgate.gates.core.check import NotMeasured as NotMeasured
from epgate.gates.core.memory import release_cached_memory
from epgate.gates.core.snapshot import Snapshot
from epgate.subjects.declaration import DISTRIBUTED, Declaration
from epgate.subjects.protocols import REFUSALS, Geometry

T = TypeVar("T")
A_REFUSAL = "a refusal: ValueError, TypeError or NotImplementedError"


class SubjectError(Exception):
    """The subject raised. Any other exception that leaves a gate is a fault in epgate."""

    def __init__(self, stage: str, cause: BaseException) -> None:
        super().__init__(f"{type(cause).__name__}: {cause}")
        self.stage = stage
        self.cause = cause

    @property
    def is_refusal(self) -> bool:
        return isinstance(self.cause, REFUSALS)


class Abandoned(Exception):
    """A mismatch has been recorded, and the case cannot go on after it."""


@dataclass
class RankContext:
    case: Case
    seed: int  # the same on every rank; inputs come from it and from position, never from communication
    rank: int
    world: int
    device: torch.device
    group: Any  # None in a single process
    declared: Declaration
    subject_class: Any
    options: Mapping[str, Any]
    # Restarts the deadline. A gate that runs many rounds calls it after each.
    tick: Callable[[], None]
    shared_gpu: bool = False
    check: Checker = field(init=False)
    # For the receipt: which path ran, sizes that the gate scaled down.
    notes: set[str] = field(default_factory=set)
    # Ranks that report the same key must report the same value; the supervisor compares them.
    facts: dict[str, str] = field(default_factory=dict)
    _open: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.declared = self.declared.in_format(self.geometry.format)
        self.check = Checker(self.device, self.tick)

    @property
    def geometry(self) -> Geometry:
        return self.case.geometry

    @property
    def spec(self) -> InputSpec:
        return InputSpec(self.case, self.world, self.seed, self.declared)

    scene = spec  # its name in released gates

    @property
    def params(self) -> dict[str, Any]:
        return self.case.params

    def call(self, stage: str, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Run the subject's code, backward passes included, so that what it raises is laid at its door."""
        try:
            return function(*args, **kwargs)
        except (SubjectError, Abandoned, NotMeasured):
            raise
        except BaseException as error:
            raise SubjectError(stage, error) from error

    def settle(self, stage: str) -> None:
        """Wait for the GPU, so that a kernel's fault surfaces here and not in some later call."""
        if self.device.type == "cuda":
            self.call(stage, torch.cuda.synchronize, self.device)

    def open(self, geometry: Geometry | None = None, **options: Any) -> Any:
        """A new instance of the subject. It is closed after the case unless the gate closes it first."""
        group = (self.group,) if self.declared.kind in DISTRIBUTED else ()
        build = partial(
            self.subject_class, *group, geometry or self.geometry, self.device, **{**self.options, **options}
        )
        subject = self.call("setup", build)
        self._open.append(subject)
        return subject

    def close(self, subject: Any) -> None:
        self._open[:] = [other for other in self._open if other is not subject]
        if callable(notes := getattr(subject, "receipt_notes", None)):
            self.notes.update(self.call("close", lambda: [str(note) for note in notes()]))
        if hasattr(subject, "close"):
            self.call("close", subject.close)

    def close_all(self) -> None:
        while self._open:
            self.close(self._open[-1])
        release_cached_memory(self.device)

    @contextmanager
    def unchanged(self, stage: str, **inputs: Tensor) -> Iterator[None]:
        """Require these tensors to hold the same bytes after the block, even if it raises."""
        before = {name: Snapshot(tensor) for name, tensor in inputs.items()}
        try:
            yield
        finally:
            self.settle(stage)
            for name, tensor in inputs.items():
                self.check.same(stage, f"the input {name}, changed by the call,", Snapshot(tensor), before[name])

    def refuses(self, stage: str, what: str, function: Callable[..., object], **inputs: Tensor) -> bool:
        """Require `function(*inputs)` to be refused, with the inputs unchanged."""
        problem = None
        with self.unchanged(stage, **inputs):
            try:
                self.call(stage, function, *inputs.values())
                problem = f"{what} was accepted"
            except SubjectError as error:
                if not error.is_refusal:
                    problem = f"{what} raised {error}"
        return self.check.that(stage, problem is None, f"{problem}; required {A_REFUSAL}", "refusal")

    @contextmanager
    def right_or_refused(self, what: str) -> Iterator[list[SubjectError]]:
        """For input that a subject need not take. The list gets the refusal, if there is one.

        Every rank must be given such input, so that all refuse or none does.
        """
        refusals, findings, before = list[SubjectError](), self.check.findings, len(self.check.findings)
        try:
            yield refusals
        except SubjectError as error:
            if not error.is_refusal:
                raise
            refusals.append(error)
            self.check.count("refusal", 1)
            self.notes.add(f"refuses: {what}")
        finally:
            findings[before:] = [replace(one, message=f"given {what}: {one.message}") for one in findings[before:]]
