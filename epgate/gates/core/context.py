"""One case on one rank: the gate's only way to the subject."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from epgate.gates.core.case import Case, InputSpec
from epgate.gates.core.check import Checker, raw
from epgate.subjects.declaration import DISTRIBUTED, Declaration
from epgate.subjects.protocols import REFUSALS, Geometry

T = TypeVar("T")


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
    """A finding has been recorded, and the case cannot go on after it."""


class NotMeasured(Exception):
    """The case could not ask its question. The message says why."""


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
    check: Checker = field(init=False)
    # For the receipt: which path ran, sizes that the gate scaled down.
    notes: set[str] = field(default_factory=set)
    # Ranks that report the same key must report the same value; the supervisor compares them.
    facts: dict[str, str] = field(default_factory=dict)
    _open: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.check = Checker(self.device)

    @property
    def geometry(self) -> Geometry:
        return self.case.geometry

    @property
    def scene(self) -> InputSpec:
        return InputSpec(self.case, self.world, self.seed, self.declared)

    @property
    def params(self) -> dict[str, Any]:
        return self.case.params

    def call(self, stage: str, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Run the subject's code, backward passes included, so that what it raises is laid at its door."""
        try:
            return function(*args, **kwargs)
        except (SubjectError, Abandoned):
            raise
        except BaseException as error:
            raise SubjectError(stage, error) from error

    def settle(self, stage: str) -> None:
        """Wait for the GPU, so that a kernel's fault surfaces here and not in some later call."""
        if self.device.type == "cuda":
            self.call(stage, torch.cuda.synchronize, self.device)

    def open(self, geometry: Geometry | None = None) -> Any:
        """A new instance of the subject. It is closed after the case unless the gate closes it first."""
        group = (self.group,) if self.declared.kind in DISTRIBUTED else ()
        subject = self.call("setup", self.subject_class, *group, geometry or self.geometry, self.device, **self.options)
        self._open.append(subject)
        return subject

    def close(self, subject: Any) -> None:
        self._open = [other for other in self._open if other is not subject]
        if callable(notes := getattr(subject, "receipt_notes", None)):
            self.notes.update(self.call("close", lambda: [str(note) for note in notes()]))
        if hasattr(subject, "close"):
            self.call("close", subject.close)

    def close_all(self) -> None:
        while self._open:
            self.close(self._open[-1])

    @contextmanager
    def unchanged(self, stage: str, **inputs: Tensor) -> Iterator[None]:
        """Require these tensors to hold the same bytes after the block, even if it raises."""
        before = {name: (raw(tensor).clone(), tensor.dtype) for name, tensor in inputs.items()}
        try:
            yield
        finally:
            for name, (bits, dtype) in before.items():
                self.call(
                    stage,
                    self.check.bits,
                    stage,
                    f"the input {name}, changed by the call,",
                    inputs[name],
                    bits.view(dtype),
                )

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
        required = "required a refusal: ValueError, TypeError or NotImplementedError"
        return self.check.that(stage, problem is None, f"{problem}; {required}", "refusal")
