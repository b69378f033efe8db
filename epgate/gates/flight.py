"""One batch on its way through a transport or a combine, checked at every stage."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from epgate.gates.batch import Batch
from epgate.gates.core.check import Where, axes
from epgate.gates.core.context import Abandoned, RankContext
from epgate.gates.diagnosis import explain_sum, explain_values
from epgate.gates.fields import Field
from epgate.gates.placement import place
from epgate.gates.routing import Ints
from epgate.oracles import gradients
from epgate.oracles.combine import PROGRAMS, Slots, any_order

BOTH = ("rows", "weights")
NAN = float("nan")


def dirty_free_memory(device: torch.device, *sizes: int) -> None:
    """Leave NaN in blocks of these many BF16 elements, and of twice as many, for the allocator to hand out next."""
    if device.type == "cpu":
        return  # the rank's allocator already hands out nothing but NaN
    blocks = [torch.full((n * size,), -1, dtype=torch.int16, device=device) for size in sizes for n in (1, 1, 2)]
    del blocks


def dirty_beside_weights(device: torch.device, *sizes: int) -> None:
    """Without the largest blocks, for gates whose expert weights already take gigabytes."""
    dirty_free_memory(device, *(size for size in sizes if size < 2**28))


def _blurred(values: Tensor) -> Tensor:
    """Infinities as NaN. A token that is no longer finite is lost, and it does not matter in which way."""
    return values.detach().nan_to_num(NAN, NAN, NAN)


class Flight(ABC):
    """Call `dispatch`, `combine`, then `backward` if gradients are wanted: "rows" for x, and "weights"."""

    def __init__(self, trial: RankContext, subject: Any, batch: Batch, wants: Collection[str] = ()) -> None:
        self.trial, self.check, self.subject, self.batch, self.wants = trial, trial.check, subject, batch, wants
        self.ids, self.homes = place(trial, subject, batch.routes.ids, batch.literal)
        self.span = batch.routes.span(trial.rank)
        self.mine = np.arange(self.span.start, self.span.stop)
        self.weights = batch.weights[self.span].to(trial.device, copy=True)
        self.earlier: Flight | None = None  # the previous call on this instance, to recognise stale data
        # A gate may hand the subject each input in another layout or dtype.
        self.present: Callable[[str, Tensor], Tensor] = lambda name, tensor: tensor
        self.gradients: dict[str, Tensor] = {}
        self._kept: list[tuple[str, str, Tensor, Tensor]] = []
        self.out: Tensor

    @abstractmethod
    def dispatch(self) -> None: ...

    @abstractmethod
    def combine_call(self) -> tuple[Callable[..., Any], dict[str, Tensor]]:
        """The subject's combine, and the tensors that it takes, in order."""

    @abstractmethod
    def _check_row_gradients(self) -> None: ...

    def combine(self) -> Tensor:
        function, inputs = self.combine_call()
        self.dirty()
        with self.trial.unchanged("combine", **inputs):
            out = self.trial.call("combine", function, *inputs.values())
        shape = len(self.mine), self.trial.geometry.hidden
        if not self.check.tensor("combine", "the output", out, shape, torch.bfloat16):
            raise Abandoned
        self.out = cast(Tensor, out)
        self._check_output()
        self.keep("combine", "the output", out)
        self.check.output(out)
        return self.out

    def backward(self, through: Tensor | None = None) -> None:
        """Send the batch's gradient back from the output, or `through` something made from it."""
        top = self.out if through is None else through
        if not self.check.that(
            "backward",
            top.requires_grad,
            "the output is cut off from autograd, so this rank would miss the backward pass; "
            'if there is none, declare limits = {"backward": False}',
        ):
            raise Abandoned
        grad = self.present("grad", self.own(self.batch.grad).to(self.trial.device))
        self.dirty()
        with self.trial.unchanged("backward", grad=grad):
            self.trial.call("backward", torch.autograd.backward, top, grad)
        if "rows" in self.wants:
            self._check_row_gradients()
        if "weights" in self.wants:
            self._check_weight_gradient()

    def recheck(self) -> None:
        """Results stay valid after later calls."""
        for stage, what, result, copy in self._kept:
            self.check.bits(stage, f"{what} of an earlier call, overwritten since,", result, copy)

    def keep(self, stage: str, what: str, result: Tensor) -> None:
        self._kept.append((stage, what, result, result.detach().clone()))

    def dirty(self) -> None:
        geometry = self.trial.geometry
        size = len(self.mine) * geometry.hidden
        dirty_free_memory(self.trial.device, size, size * geometry.top_k, len(self.mine) * geometry.top_k)

    def own(self, field: Field) -> Tensor:
        """[T,H] for this rank's tokens."""
        return field(self.mine, 0 * self.mine)

    def by_slot(self, field: Field) -> Tensor:
        """[T,K,H] for this rank's tokens."""
        k = self.ids.shape[1]
        tokens, slots = np.repeat(self.mine, k), np.tile(np.arange(k), len(self.mine))
        return self.by_route(field, tokens, slots).view(len(self.mine), k, self.trial.geometry.hidden)

    def by_route(self, field: Field, tokens: Ints, slots: Ints) -> Tensor:
        """[n,H]. An expert cannot tell two routes of one token apart, so a repeated id takes its first slot's."""
        return field(tokens, (self.ids[tokens] == self.ids[tokens, slots][:, None]).argmax(axis=1))

    @cached_property
    def slots(self) -> Slots:
        ids, homes = torch.from_numpy(self.ids[self.span]), torch.from_numpy(self.homes[self.span])
        return Slots(self.by_slot(self.batch.outputs), self.batch.weights[self.span], ids, homes)

    @property
    def as_seen(self) -> Slots:
        """The slots, with the ids that the subject can order them by."""
        return self.slots

    def compare(
        self,
        stage: str,
        what: str,
        got: Tensor,
        want: Tensor | tuple[Tensor, Tensor],
        where: Where,
        explain: Callable[[Tensor], str] | None = None,
    ) -> None:
        """Against a program's bits, or against an FP64 value and its slack."""
        value = _blurred(want if isinstance(want, Tensor) else want[0])
        explain = explain or (lambda wrong: explain_values(got, value, wrong))
        if isinstance(want, Tensor):
            self.check.bits(stage, what, _blurred(got), value, where, any_nan=True, explain=explain)
        else:
            slack = 0.0 if self.batch.exact else want[1]
            self.check.near(stage, what, _blurred(got), value, slack, where, explain=explain)

    @property
    def canonical_gradients(self) -> bool:
        return "canonical-gradients" in self.trial.declared.features

    def judge_rows(self, got: Tensor, tokens: Ints, slots: Ints) -> None:
        """The gradients of these routes' expert outputs."""
        grad, weights = self.batch.grad(tokens, 0 * tokens), self.batch.weights[tokens, slots]
        oracle = gradients.canonical_row_gradient if self.canonical_gradients else gradients.row_gradient

        def where(at: tuple[int, ...]) -> str:
            token, slot = tokens[at[0]], slots[at[0]]
            return f"{self.batch.routes.name(token)}, column {at[1]}, expert {self.ids[token, slot]}"

        self.compare("backward", "the gradient of an expert's output", got, oracle(grad, weights), where)

    def gradient_of(self, name: str, leaf: Tensor) -> Tensor | None:
        """A leaf's gradient. Autograd may give none where no route touches it."""
        grad = leaf.grad
        if grad is None and (self.ids[self.span] >= 0).any():
            self.check.fail("backward", f"{name} got no gradient")
            return None
        self.gradients[name] = torch.zeros_like(leaf) if grad is None else grad
        self.keep("backward", f"the gradient of {name}", self.gradients[name])
        return self.gradients[name]

    def at_token(self, at: tuple[int, ...]) -> str:
        return f"{axes('token', 'column')(at)}, experts {self.ids[self.span][at[0]].tolist()}"

    def _check_output(self) -> None:
        out, reduction = self.out, self.trial.declared.reduction

        def explain(wrong: Tensor) -> str:
            return explain_sum(out, wrong, self.slots, self.earlier.out if self.earlier else None)

        want = any_order(self.slots) if reduction == "any_order" else PROGRAMS[reduction](self.as_seen)
        self.compare("combine", f"the {reduction} output", out, want, self.at_token, explain)

    def _check_weight_gradient(self) -> None:
        got = self.gradient_of("weights", self.weights)
        if got is None:
            return
        self.check.output(got)
        oracle = gradients.canonical_weight_gradient if self.canonical_gradients else gradients.weight_gradient
        self.compare(
            "backward",
            "the gradient of the routing weights",
            got,
            oracle(self.slots, self.own(self.batch.grad)),
            lambda at: f"token {at[0]}, slot {at[1]}, expert {int(self.slots.ids[at])}",
        )
