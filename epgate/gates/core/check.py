"""Comparisons, on the device that holds the result. Each counts what it compared, and records a mismatch.

Nothing is raised: a rank that stopped at its first mismatch would leave its peers waiting in the next collective.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.chunks import CPU, Ints, chunks, pick, rows_a_chunk
from epgate.gates.core.diagnosis import explain_values
from epgate.gates.core.snapshot import Snapshot, raw

Where = Callable[[tuple[int, ...]], str]  # names an index
Explain = Callable[[Ints, Tensor, Tensor], str]  # (row numbers, their values, which are wrong) -> the likely cause
NAN = float("nan")

_SAMPLE_ROWS = 2
_EXPLAINED_ELEMENTS = 2**18
_FP64_SUMS = 2.0**-26  # of the largest value: below FP32's rounding, and above what another order of FP64 sums changes


class NotMeasured(Exception):
    """The case could not ask its question. The message says why."""


@dataclass(frozen=True)
class Mismatch:
    stage: str
    message: str
    step: int = 0  # the round of a sequence


@dataclass(frozen=True)
class Bounded:
    """An FP64 value, and how far from it a result may be before its last rounding.

    A slack of 0 is for inputs on which every order is exact. One that is dear to work out may be a function, which
    is called only if some element is not the rounded exact value.
    """

    exact: Tensor
    slack: Tensor | float | Callable[[], Tensor | float] = 0.0


Expected = Tensor | Bounded  # a tensor is required bit for bit


def value_of(want: Expected) -> Tensor:
    return want.exact if isinstance(want, Bounded) else want


def show(value: Tensor) -> str:
    """One element as its bits and its value."""
    if not value.is_floating_point():
        return str(value.item())
    digits = 2 * value.element_size()
    return f"0x{int(raw(value.reshape(1))) % 16**digits:0{digits}x} ({float(value):.9g})"


def axes(*names: str) -> Where:
    """Name an index: `axes("token", "column")`."""
    return lambda index: ", ".join(f"{name} {at}" for name, at in zip(names, index, strict=False))


def _limits(exact: Tensor, slack: Tensor | float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if isinstance(slack, Tensor):
        slack = slack.to(exact.device).nan_to_num(0.0, 0.0)
    return (exact - slack).to(dtype), (exact + slack).to(dtype)


class Checker:
    def __init__(self, device: torch.device, tick: Callable[[], None] = lambda: None) -> None:
        self.device, self.tick = device, tick
        self.findings: list[Mismatch] = []
        self.elements = 0
        self.comparisons: set[str] = set()
        self.step = 0
        self._outputs = hashlib.sha256()

    @property
    def digest(self) -> str:
        return self._outputs.hexdigest()

    def output(self, tensor: Tensor) -> None:
        """Add a result to the digest in the receipt. Leave out whatever may come in any order."""
        self._outputs.update(Snapshot(tensor).to_bytes())

    def fail(self, stage: str, message: str) -> None:
        self.findings.append(Mismatch(stage, message, self.step))

    def count(self, comparison: str, elements: int) -> None:
        self.elements += elements
        if elements:
            self.comparisons.add(comparison)

    def that(self, stage: str, holds: bool, otherwise: str, comparison: str = "property") -> bool:
        self.count(comparison, 1)
        if not holds:
            self.fail(stage, otherwise)
        return holds

    def tensor(self, stage: str, what: str, got: object, shape: Sequence[int], dtype: torch.dtype) -> bool:
        """Whether the subject returned a tensor of this shape and dtype, on the device under test."""
        self.count("shape", 1)
        if not isinstance(got, Tensor):
            self.fail(stage, f"{what} is {type(got).__name__}, required a {dtype} tensor {list(shape)}")
            return False
        if got.shape != tuple(shape) or got.dtype != dtype or got.device.type != self.device.type:
            self.fail(
                stage,
                f"{what} is {got.dtype} {list(got.shape)} on {got.device.type}, "
                f"required {dtype} {list(shape)} on {self.device.type}",
            )
            return False
        return True

    def same(self, stage: str, what: str, got: Snapshot, want: Snapshot, advice: str = "") -> bool:
        """Require two snapshots to be of the same bytes."""
        if got.shape != want.shape or got.dtype != want.dtype:
            problem = f"{what} is {got.dtype} {list(got.shape)}, required {want.dtype} {list(want.shape)}"
            return self.that(stage, False, problem, "shape")
        if torch.equal(got.content, want.content):
            self.count("bits" if want.is_copy else "fingerprint", want.content.numel())
            return True
        if want.is_copy:
            values = got.content.view(got.dtype), want.content.view(want.dtype)
            return self.bits(stage, what, *values, explain=lambda _: advice)
        self.count("fingerprint", len(want.content))
        rows = (got.content != want.content).nonzero()
        self.fail(stage, f"{what} differs in row {int(rows[0])}; {len(rows)} rows differ. {advice}".rstrip(". "))
        return False

    def bits(
        self,
        stage: str,
        what: str,
        got: Tensor,
        want: Tensor,
        where: Where | None = None,
        *,
        any_nan: bool = False,
        explain: Callable[[Tensor], str] | None = None,
    ) -> bool:
        """Require the same bytes. `any_nan` is for arithmetic, which leaves a NaN's sign and payload open."""
        if got.shape != want.shape or got.dtype != want.dtype:
            problem = f"{what} is {got.dtype} {list(got.shape)}, required {want.dtype} {list(want.shape)}"
            return self.that(stage, False, problem, "shape")
        self.count("bits", want.numel())
        want = want.to(got.device)
        if torch.equal(raw(got), raw(want)):
            return True
        got, want = got.detach(), want.detach()
        wrong = raw(got) != raw(want)
        if any_nan:
            wrong &= ~(got.isnan() & want.isnan())
        return self._report(stage, what, got, wrong, lambda at: show(want[at]), where, explain)

    def near(
        self,
        stage: str,
        what: str,
        got: Tensor,
        want: Bounded,
        where: Where | None = None,
        *,
        explain: Callable[[Tensor], str] | None = None,
    ) -> bool:
        """Require each element to be the rounding, to `got`'s dtype, of a number within the slack of the exact one.

        Where that is NaN or infinite, the same is required.
        """
        if got.shape != want.exact.shape:
            return self.that(stage, False, f"{what} is {list(got.shape)}, required {list(want.exact.shape)}", "shape")
        got, exact = got.detach(), want.exact.to(got.device)
        if torch.equal(got, exact.to(got.dtype)):
            self.count("exact", exact.numel())
            return True
        slack = want.slack() if callable(want.slack) else want.slack
        self.count("bound" if isinstance(slack, Tensor) or slack else "exact", exact.numel())
        low, high = _limits(exact, slack, got.dtype)
        wrong = ~((got >= low) & (got <= high) | got.isnan() & exact.isnan())

        def required(at: tuple[int, ...]) -> str:
            return f"{show(low[at])} to {show(high[at])}" if low[at] < high[at] else show(low[at])

        return self._report(stage, what, got, wrong, required, where, explain)

    def rows(
        self,
        stage: str,
        what: str,
        got: Tensor,
        expect: Callable[[Ints, torch.device], Expected],
        where: Where,
        *,
        among: Ints | None = None,
        step: int | None = None,
        explain: Explain | None = None,
        lossy: bool = False,
        confirm: bool = True,
        read: Callable[[Ints], Tensor] | None = None,
    ) -> bool:
        """Compare every element of the rows `among`, `step` rows at a time, with `expect(row numbers, device)`.

        `lossy` takes infinities for NaN: a token that is no longer finite is lost, and it does not matter in which
        way. With `confirm`, a GPU's oracle is held to the CPU's on a few rows. `read` gives rows of `got` in the
        oracle's form, where that is another.
        """
        numbers, device = np.arange(len(got)) if among is None else among, got.device
        parts = [numbers[part] for part in chunks(len(numbers), step or rows_a_chunk(got.shape[1:].numel(), device))]
        read = read or partial(pick, got.detach())
        # A GPU is asked for its chunks' verdicts together, at the end.
        queued: list[tuple[Ints, Tensor]] = []
        for at in parts:
            want = expect(at, device)
            if confirm and device.type != "cpu" and at is parts[-1]:
                self.confirm(value_of(want)[-_SAMPLE_ROWS:], value_of(expect(at[-_SAMPLE_ROWS:], CPU)))
            if len(parts) > 1 and device.type != "cpu" and not callable(getattr(want, "slack", None)):
                queued.append((at, self._surely_right(read(at), want)))
            elif not self._chunk(stage, what, at, read(at), want, where, explain, lossy):
                return False
            if len(parts) > 1:
                self.tick()  # the oracle's time is not the subject's
        verdicts = torch.stack([right for _, right in queued]).tolist() if queued else []
        doubtful = (at for (at, _), right in zip(queued, verdicts, strict=True) if not right)
        return all(self._chunk(stage, what, at, read(at), expect(at, device), where, explain, lossy) for at in doubtful)

    def confirm(self, on_device: Tensor, on_cpu: Tensor) -> None:
        """Require an oracle to give the same on both, so that a fault of the device cannot confirm itself."""
        found, due = (values.cpu().double().nan_to_num(0.0, 0.0, 0.0) for values in (on_device, on_cpu))
        room = _FP64_SUMS * float(due.abs().max()) if on_cpu.dtype == torch.float64 and due.numel() else 0.0
        if ((found - due).abs() > room).any() or not torch.equal(on_device.cpu().isfinite(), on_cpu.isfinite()):
            raise NotMeasured(f"the oracle gives other values on {on_device.device} than on the CPU")

    def _surely_right(self, got: Tensor, want: Expected) -> Tensor:
        """A flag on the device. A chunk for which it is False gets the full comparison, which knows of NaN."""
        if isinstance(want, Bounded):
            self.count("bound" if isinstance(want.slack, Tensor) else "exact", got.numel())
            low, high = _limits(want.exact, cast(Tensor | float, want.slack), got.dtype)
            return ((got >= low) & (got <= high)).all()
        self.count("bits", got.numel())
        return (raw(got) == raw(want)).all()

    def _chunk(
        self,
        stage: str,
        what: str,
        at: Ints,
        got: Tensor,
        want: Expected,
        where: Where,
        explain: Explain | None,
        lossy: bool,
    ) -> bool:
        value = value_of(want)
        if lossy:
            got, value = got.nan_to_num(NAN, NAN, NAN), value.nan_to_num(NAN, NAN, NAN)

        def place(index: tuple[int, ...]) -> str:
            return where((int(at[index[0]]), *index[1:]))

        def cause(wrong: Tensor) -> str:
            first = int(wrong.reshape(len(at), -1).any(dim=1).to(torch.uint8).argmax())
            reach = _EXPLAINED_ELEMENTS // got[0].numel()
            close = slice(max(first - reach, 0), first + reach + 1)
            if explain:
                return explain(at[close], got[close].cpu(), wrong[close].cpu())
            return explain_values(got[close].cpu(), value[close].cpu(), wrong[close].cpu(), at[close])

        if isinstance(want, Bounded):
            return self.near(stage, what, got, Bounded(value, want.slack), place, explain=cause)
        return self.bits(stage, what, got, value, place, any_nan=lossy, explain=cause)

    def _report(
        self,
        stage: str,
        what: str,
        got: Tensor,
        wrong: Tensor,
        required: Where,
        where: Where | None,
        explain: Callable[[Tensor], str] | None,
    ) -> bool:
        count = int(wrong.count_nonzero())
        if not count:
            return True
        first = wrong.flatten().to(torch.uint8).argmax()
        at = tuple(int(i) for i in np.unravel_index(int(first), wrong.shape))
        place = where(at) if where else f"index {list(at)}"
        message = (
            f"{what} at {place}: actual {show(got[at])}, expected {required(at)}; {count} of {wrong.numel()} differ"
        )
        # Explaining costs time, and only the first mismatch of a stage can be shown.
        cause = explain(wrong) if explain and all(found.stage != stage for found in self.findings) else ""
        self.fail(stage, f"{message}. {cause}" if cause else message)
        return False
