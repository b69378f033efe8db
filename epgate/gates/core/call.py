"""One rank's part of one batch on its way through the subject."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.check import Checker, axes
from epgate.gates.core.context import A_REFUSAL, Abandoned, NotMeasured
from epgate.gates.core.driver import Instance
from epgate.gates.core.memory import Guarded, dirty_free_memory
from epgate.gates.core.snapshot import Snapshot
from epgate.gates.inputs.batch import Batch
from epgate.gates.inputs.rows import Rows, fill

B = TypeVar("B", bound=Batch)
Present = Callable[[str, Tensor], Tensor]


def require_history(check: Checker, out: Tensor) -> None:
    detached = (
        "the output is cut off from autograd, so a rank in this state would miss the backward pass and leave its "
        'peers waiting; if there is no backward, declare limits = {"backward": False}'
    )
    if not check.that("backward", out.requires_grad, detached):
        raise Abandoned


class Call(ABC, Generic[B]):
    """Use `run`, or `forward`, `backward` and `judge` in turn.

    Whatever can wait is compared in `judge`, because a comparison waits for the device, and would hide a race.
    """

    stage = "combine"  # that gives the output

    def __init__(self, instance: Instance, batch: B, wants: Collection[str] = ()) -> None:
        if not instance.context.declared.limits.unequal_tokens and np.ptp(batch.routes.counts):
            raise NotMeasured("the ranks have unequal numbers of tokens, and it declares unequal_tokens = False")
        self.instance, self.batch, self.wants = instance, batch, wants
        self.offered = batch  # as the subject gets it. A call may take dropped routes out of `batch` and `ids`
        self.context, self.check, self.subject = instance.context, instance.check, instance.subject
        self.geometry, self.device = instance.geometry, instance.context.device
        self.span = batch.routes.span(instance.rank)
        self.tokens = np.arange(self.span.start, self.span.stop)  # this rank's, by their numbers in the world
        self.ids = batch.routes.ids[self.span]
        self.results: dict[str, Tensor] = {}  # "out", and each gradient by its argument's name
        self.given: dict[str, Tensor] = {}
        self.step = self.check.step

        # A gate may set these before the forward pass.
        self.present: Present = lambda name, tensor: tensor  # gives an argument another layout, dtype or address
        self.earlier: Call[Any] | None = None  # the previous call, to recognise stale data
        self.inspect = True  # False: no check between the stages, where the kind allows
        self.forbidden: tuple[str, str] | None = None  # an argument that must be refused, and its description
        self.any_form = False  # the output may have the shape or dtype of an odd input

        self._inputs: dict[str, Snapshot] = {}
        self._since: list[tuple[str, str, Snapshot, Snapshot]] = []
        self._kept: list[tuple[str, str, Tensor, Snapshot]] = []
        self._guards: dict[str, Guarded] = {}

    @abstractmethod
    def stages(self) -> list[Callable[[], object]]:
        """The steps of the forward pass. The last one sets the output."""

    @abstractmethod
    def compare(self) -> None:
        """Hold each result that there is against the oracle."""

    @property
    def out(self) -> Tensor:
        return self.results["out"]

    @property
    def answer(self) -> Tensor:
        """All that the forward pass says of each token, one row a token."""
        return self.out

    @property
    def intact(self) -> Tensor:
        """The numbers of this rank's tokens that lost no route of any weight to a capacity."""
        lost = torch.from_numpy(self.ids != self.offered.routes.ids[self.span]) & (self.offered.weights[self.span] != 0)
        return (~lost.any(dim=1)).nonzero().flatten()

    @property
    def first_stray_id(self) -> int:
        return self.geometry.experts

    def run(self, oracle: bool = True) -> Self:
        try:
            with torch.set_grad_enabled(bool(self.wants)):  # a server's path may be another than a trainer's
                self.forward()
            if self.wants:
                self.backward()
        finally:  # a later refusal does not excuse what came before it
            self.judge(oracle)
        return self

    def forward(self) -> Self:
        for stage in self.stages():
            stage()
        return self

    def backward(self, through: Tensor | None = None) -> Self:
        """Send the batch's gradient back from the output, or `through` something made from it."""
        top = self.out if through is None else through
        require_history(self.check, top)
        grad = self.give("grad", self.output_gradient)
        self.invoke("backward", lambda grad: torch.autograd.backward(top, grad), grad=grad)
        self.after_backward()
        return self

    def judge(self, oracle: bool = True) -> None:
        """Require that nothing but the results changed, and with `oracle` that they are right."""
        self.context.settle(self.stage)
        now, self.check.step = self.check.step, self.step
        while self._since:
            self.check.same(*self._since.pop(0))
        self.recheck()
        for name, guard in self._guards.items():
            guard.check(self.check, self.stage, name)
        if oracle:
            self.compare()
        self.check.step, self.earlier = now, None

    def recheck(self) -> None:
        """Results stay valid after later calls."""
        for stage, what, result, first in self._kept:
            self.check.same(stage, f"{what}, overwritten by a later call,", Snapshot(result), first)

    # What follows is for drivers.

    def own(self, source: Rows, guard: str | None = None) -> Tensor:
        """[T,H] for this rank's tokens. With `guard`, the tensor lies between guard bands under that name."""
        shape = len(self.tokens), self.geometry.hidden
        rows = self.guarded(guard, shape) if guard else torch.empty(shape, dtype=torch.bfloat16, device=self.device)
        return fill(rows, source, self.tokens)

    def output_gradient(self) -> Tensor:
        return self.own(self.batch.grad)

    def guarded(self, name: str, shape: tuple[int, ...], dtype: torch.dtype = torch.bfloat16) -> Tensor:
        self._guards[name] = Guarded(shape, dtype, self.device)
        return self._guards[name].tensor

    def give(self, name: str, make: Callable[[], Tensor], watch: bool = True) -> Tensor:
        """An argument as the subject gets it. A recompute gets the same tensor."""
        if name not in self.given:
            tensor = self.given[name] = self.present(name, make())
            if tensor.is_leaf and tensor.is_floating_point():
                tensor.requires_grad_(name in self.wants)
            if watch:
                self._inputs[name] = Snapshot(tensor)
        return self.given[name]

    def routing(self) -> dict[str, Tensor]:
        """The three arguments that say where this rank's tokens go."""
        ids = self.offered.routes.ids[self.span]
        return {
            "x": self.give("x", lambda: self.own(self.batch.x, guard="x")),
            "expert_ids": self.give("expert_ids", lambda: torch.tensor(ids, device=self.device)),
            "weights": self.routing_weights(),
        }

    def routing_weights(self) -> Tensor:
        return self.give("weights", lambda: self.batch.weights[self.span].to(self.device, copy=True))

    def result_sizes(self, stage: str) -> list[int]:
        """The elements of the tensors that the subject is likely to allocate."""
        tokens, geometry = len(self.tokens), self.geometry
        return [tokens * geometry.hidden, tokens * geometry.top_k * geometry.hidden, tokens * geometry.top_k]

    def invoke(self, stage: str, function: Callable[..., Any], **arguments: Tensor) -> Any:
        """Call the subject on dirty memory. No argument of this or of an earlier stage may change."""
        dirty_free_memory(self.device, *self.result_sizes(stage))
        try:
            result = self.context.call(stage, function, *arguments.values())
        finally:
            for name, before in self._inputs.items():
                after = self._inputs[name] = self.context.call(stage, Snapshot, self.given[name])
                self._since.append((stage, f"the input {name}, changed by the call,", after, before))
        if self.forbidden and self.forbidden[0] in arguments:
            self.check.that(stage, False, f"{self.forbidden[1]} was accepted; required {A_REFUSAL}", "refusal")
            raise Abandoned
        return result

    def set_output(self, out: Any) -> None:
        """A malformed output ends the case."""
        shape = len(self.tokens), self.geometry.hidden
        if self.any_form and isinstance(out, Tensor) and out.numel() == shape[0] * shape[1]:
            out = out.reshape(shape).bfloat16()
        if not self.check.tensor(self.stage, "the output", out, shape, torch.bfloat16):
            raise Abandoned
        self.results["out"] = self.keep(self.stage, "the output", out)

    def keep(self, stage: str, what: str, result: Tensor) -> Tensor:
        self._kept.append((stage, what, result, Snapshot(result)))
        return result

    def after_backward(self) -> None:
        for name in self.wants:
            self.collect_gradient(name)

    def collect_gradient(self, name: str) -> None:
        """Autograd may give a leaf no gradient where no route touches it."""
        leaf = self.given[name]
        grad, leaf.grad = leaf.grad, None
        if grad is None and (self.ids >= 0).any():
            self.check.fail("backward", f"{name} got no gradient")
        else:
            grad = torch.zeros_like(leaf) if grad is None else grad
            self.results[name] = self.keep("backward", f"the gradient of {name}", grad)

    def at_token(self, at: tuple[int, ...]) -> str:
        return f"{axes('token', 'column')(at)}, experts {self.ids[at[0]].tolist()}"

    def at_slot(self, at: tuple[int, ...]) -> str:
        return f"{axes('token', 'slot')(at)}, expert {self.ids[at]}"
