"""Comparisons. Each one counts what it compared, and a mismatch is recorded, not raised.

A rank that stopped at its first mismatch would leave its peers waiting in the next collective.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import torch
from torch import Tensor

Where = Callable[[tuple[int, ...]], str]
_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Mismatch:
    stage: str
    message: str
    step: int = 0  # the round of a sequence


def raw(tensor: Tensor) -> Tensor:
    """The same bytes as integers on the CPU, so that NaN equals itself and -0 differs from +0."""
    return tensor.detach().cpu().view(_INTEGER[tensor.element_size()])


def show(value: Tensor) -> str:
    """One element as its bits and its value."""
    if not value.is_floating_point():
        return str(value.item())
    digits = 2 * value.element_size()
    return f"0x{int(raw(value.reshape(1))) % 16**digits:0{digits}x} ({float(value):.9g})"


def axes(*names: str) -> Where:
    """Name an index: `axes("token", "column")`."""
    return lambda index: ", ".join(f"{name} {at}" for name, at in zip(names, index, strict=False))


class Checker:
    def __init__(self, device: torch.device) -> None:
        self.device = device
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
        self._outputs.update(raw(tensor).contiguous().numpy().tobytes())

    def fail(self, stage: str, message: str) -> None:
        self.findings.append(Mismatch(stage, message, self.step))

    def that(self, stage: str, holds: bool, otherwise: str, comparison: str = "property") -> bool:
        self.count(comparison, 1)
        if not holds:
            self.fail(stage, otherwise)
        return holds

    def tensor(self, stage: str, what: str, got: object, shape: Sequence[int], dtype: torch.dtype) -> TypeGuard[Tensor]:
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
        if torch.equal(raw(got), raw(want)):
            return True
        got, want = got.detach().cpu(), want.detach().cpu()
        wrong = raw(got) != raw(want)
        if any_nan:
            wrong &= ~(got.isnan() & want.isnan())
        return self._report(stage, what, got, wrong, lambda at: show(want[at]), where, explain)

    def near(
        self,
        stage: str,
        what: str,
        got: Tensor,
        exact: Tensor,
        slack: Tensor | float,
        where: Where | None = None,
        *,
        explain: Callable[[Tensor], str] | None = None,
    ) -> bool:
        """Require each element to be the rounding, to `got`'s dtype, of a number within `slack` of FP64 `exact`.

        `slack` bounds the error before that last rounding; 0 is for inputs on which every order is exact.
        Where `exact` is NaN or infinite, the same is required.
        """
        if got.shape != exact.shape:
            return self.that(stage, False, f"{what} is {list(got.shape)}, required {list(exact.shape)}", "shape")
        self.count("bound" if isinstance(slack, Tensor) or slack else "exact", exact.numel())
        got, exact = got.detach().cpu(), exact.cpu()
        slack = torch.as_tensor(slack, dtype=exact.dtype).cpu().nan_to_num(0.0, 0.0)
        low, high = (exact - slack).to(got.dtype), (exact + slack).to(got.dtype)
        inside = (got >= low) & (got <= high)
        if inside.all():
            return True

        def required(at: tuple[int, ...]) -> str:
            return f"{show(low[at])} to {show(high[at])}" if low[at] < high[at] else show(low[at])

        return self._report(stage, what, got, ~(inside | (got.isnan() & exact.isnan())), required, where, explain)

    def count(self, comparison: str, elements: int) -> None:
        self.elements += elements
        if elements:
            self.comparisons.add(comparison)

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
        count = int(wrong.sum())
        if not count:
            return True
        first = wrong.flatten().to(torch.uint8).argmax()
        at = tuple(int(i) for i in torch.unravel_index(first, wrong.shape)) if wrong.dim() else ()
        place = where(at) if where else f"index {list(at)}"
        message = (
            f"{what} at {place}: actual {show(got[at])}, expected {required(at)}; {count} of {wrong.numel()} differ"
        )
        # Explaining costs time, and only the first finding is shown.
        cause = explain(wrong) if explain and not self.findings else ""
        self.fail(stage, f"{message}. {cause}" if cause else message)
        return False
