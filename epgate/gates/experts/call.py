"""One call of a subject that runs real experts, forward and backward."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core import drops
from epgate.gates.core.call import Call
from epgate.gates.core.check import Bounded
from epgate.gates.core.chunks import CHUNK, CPU, Ints, chunks, experts_a_chunk, rows_a_chunk
from epgate.gates.core.driver import Instance
from epgate.gates.experts.batch import ExpertBatch
from epgate.gates.experts.form import formula
from epgate.gates.experts.lost_routes import explain_lost_routes
from epgate.gates.experts.reference import Reference
from epgate.gates.inputs.rows import rows_at
from epgate.gates.quantised.stacks import freedom_of, stack_types, weights_as_given
from epgate.oracles.experts import BIASES, BY_EXPERT, EXPERT_WEIGHTS, OUT

MAIN_GRAD = "main-grad"
_BY_TOKEN = {OUT: "the output", "x": "the gradient of x", "weights": "the gradient of the routing weights"}
# The oracle makes every weight once for each chunk of tokens, so these chunks are large.
_TOKEN_CHUNKS = {"cpu": 8, "cuda": 2}


def set_main_grad(weight: Tensor, accumulator: Tensor) -> None:
    weight.main_grad = accumulator  # type: ignore[attr-defined]


def make_stacks(call: Call[Any], batch: ExpertBatch, experts: Ints) -> dict[str, Tensor]:
    """These experts' weights, scales and biases, each between guard bands."""
    geometry, device = call.geometry, call.device
    stacks = {
        name: call.guarded(name, (len(experts), *shape), dtype)
        for name, (shape, dtype) in stack_types(geometry).items()
    }
    for part in chunks(len(experts), experts_a_chunk(3 * geometry.hidden * geometry.intermediate, device)):
        for name, values in weights_as_given(batch, geometry, experts[part], device).items():
            stacks[name][part] = values
    if geometry.bias:
        stacks["b_gate_up"][:], stacks["b_down"][:] = batch.biases(experts, device) if batch.biases else (0.0, 0.0)
    return stacks


class ExpertCall(Call[ExpertBatch]):
    """Microbatches share the expert weights of their first call, whose `judge` compares the summed gradients."""

    stage = "experts"

    def __init__(
        self, instance: Instance, batch: ExpertBatch, wants: Collection[str] = (), after: "ExpertCall | None" = None
    ) -> None:
        super().__init__(instance, batch, wants)
        self.first: ExpertCall | None = after and (after.first or after)
        self.summed: list[ExpertBatch] = self.first.summed if self.first else []  # those that went backward
        self.uses_main_grad = MAIN_GRAD in self.context.declared.features
        self.main_grads: dict[str, Tensor] = {}  # a gate may set its own
        self.rigid = False  # weight gradients must be summed in FP32, and so be exact
        self._stacks: dict[str, Tensor] = {}
        self._queues = drops.queues_of(instance, batch.routes, batch.weights)
        self._reports: list[object] = []  # of dropped routes, not yet checked
        if self._queues:
            self.batch = batch.with_ids(np.where(self._queues.kept(), batch.routes.ids, -1))
            self.ids = self.batch.routes.ids[self.span]

    def stages(self) -> list[Callable[[], object]]:
        return [self._forward]

    def stack(self, name: str) -> Tensor:
        """One of this rank's expert weights or biases, as the subject gets it."""
        if self.first:
            stack = self.first.stack(name)
            # The first call sees to it that large ones stay unchanged.
            return self.give(name, lambda: stack, watch=stack.numel() <= CHUNK["cpu"])
        if not self._stacks:
            self._stacks = make_stacks(self, self.batch, self.instance.local)
        is_new, stack = name not in self.given, self.give(name, lambda: self._stacks[name])
        if is_new and self._into_main_grad(name) and name in self.wants:
            if name not in self.main_grads:
                self.main_grads[name] = torch.zeros(stack.shape, dtype=torch.float32, device=self.device)
            set_main_grad(stack, self.main_grads[name])
        return stack

    def keywords(self) -> dict[str, Tensor]:
        """The arguments that only this form has."""
        return {name: self.stack(name) for name in stack_types(self.geometry) if name not in EXPERT_WEIGHTS}

    def result_sizes(self, stage: str) -> list[int]:
        size = len(self.instance.local) * self.geometry.hidden * self.geometry.intermediate
        fresh = stage == "backward" and not self.uses_main_grad
        return [*super().result_sizes(stage), *([2 * size, size] if fresh else [])]

    def after_backward(self) -> None:
        self.summed.append(self.batch)
        for name in self.wants:
            if name not in BY_EXPERT:
                self.collect_gradient(name)

    def judge(self, oracle: bool = True) -> None:
        fresh = [name for name in BY_EXPERT if name in self.wants and name not in self.results]
        found = {name: self.stack_gradient(name) for name in fresh if self.summed and not self.first}
        self.results |= {name: gradient for name, gradient in found.items() if gradient is not None}
        while self._queues and self._reports:
            drops.judge_report(self.check, self._queues, self.instance.rank, self.span, self._reports.pop(), False)
        super().judge(oracle)

    def stack_gradient(self, name: str) -> Tensor | None:
        """None, with a mismatch recorded, if there is none."""
        leaf = self.given[name]
        if self._into_main_grad(name):
            twice = f'{name} got a .grad, though the subject declares "{MAIN_GRAD}"; a trainer would count it twice'
            self.check.that("backward", leaf.grad is None, twice)
            got, what = getattr(leaf, "main_grad", None), f"{name}.main_grad"
            replaced = f"{what} was replaced; the optimizer still holds the old buffer"
            self.check.that("backward", got is self.main_grads[name], replaced)
            return got if self.check.tensor("backward", what, got, leaf.shape, torch.float32) else None
        grad, leaf.grad = leaf.grad, None
        if grad is None:
            self.check.fail("backward", f"{name} got no gradient; experts with no rows must get zeros, not none")
            return None
        return self.keep("backward", f"the gradient of {name}", grad)

    def compare(self) -> None:
        reference = Reference(
            [self.batch], self.geometry, self.device, freedom_of(self.geometry, self.context.declared)
        )
        sound = np.flatnonzero(~np.isin(self.tokens, self.batch.spoilt_tokens))
        names = [name for name in _BY_TOKEN if name in self.results]
        reference.confirm(self.check, names, self.tokens[sound])
        step = _TOKEN_CHUNKS[self.device.type] * rows_a_chunk(self.geometry.hidden, self.device)
        for name in names:
            stage, where = (
                self.stage if name == OUT else "backward",
                self.at_slot if name == "weights" else self.at_token,
            )
            got, expect = self.results[name], partial(self._expect, reference, name, self.tokens, False)
            among = sound if len(sound) < len(self.tokens) else None
            self.check.output(got if among is None else got[sound])
            right = self.check.rows(stage, _BY_TOKEN[name], got, expect, where, among=among, step=step, confirm=False)
            if not right and name == OUT:
                self._explain_lost_routes(self.tokens[sound])
            # Behind a clamp, PyTorch's own gradient for a NaN is zero.
            if among is not None and (name == OUT or (name == "x" and not formula(self.geometry).gate.kinks)):
                self._require_nan(stage, name)
        if len(self.summed) > 1:
            reference = Reference(self.summed, self.geometry, self.device)
        for name in BY_EXPERT:
            if name in self.results:
                self._compare_stack(reference, name)

    def _explain_lost_routes(self, tokens: Ints) -> None:
        """Only a case's first mismatch is shown, and only a layer may declare a capacity."""
        findings, may_declare = self.check.findings, self.context.declared.kind == "layer" and not self._queues
        if may_declare and len(findings) == 1 and (cause := explain_lost_routes(self, tokens)):
            findings[0] = replace(findings[0], message=f"{findings[0].message}. {cause}")

    def _forward(self) -> None:
        arguments = self.routing() | {name: self.stack(name) for name in EXPERT_WEIGHTS}
        more = self.keywords()

        def forward(*given: Tensor) -> object:
            return self.subject.forward(
                *given[: len(arguments)], **dict(zip(more, given[len(arguments) :], strict=True))
            )

        self.set_output(self.invoke("experts", forward, **arguments, **more))
        if self._queues:
            self._reports.append(drops.held(self.context.call("experts", self.subject.dropped)))

    def _into_main_grad(self, name: str) -> bool:
        """Biases keep to `.grad`: trainers fuse only the weights' accumulation into the GEMM."""
        return self.uses_main_grad and name in EXPERT_WEIGHTS

    @staticmethod
    def _expect(reference: Reference, name: str, numbers: Ints, rigid: bool, at: Ints, device: torch.device) -> Bounded:
        return reference.expect(name, numbers[at], rigid)

    def _compare_stack(self, reference: Reference, name: str) -> None:
        local, got = self.instance.local, self.results[name]
        rows = sum(batch.routes.rows_by_expert(self.geometry.experts) for batch in self.summed)

        def where(at: tuple[int, ...]) -> str:
            places = [f"{axis} {index}" for axis, index in zip(("column", "channel"), at[1:], strict=False)][::-1]
            if name.endswith("gate_up"):
                half, channel = divmod(at[1], self.geometry.intermediate)
                part = ("gate ", "up ")[half] if self.geometry.activation.gated else ""
                places = [f"{part}channel {channel}", *(f"column {column}" for column in at[2:])]
            expert = local[at[0]]
            return f"expert {expert} ({np.asarray(rows)[expert]} rows), {', '.join(places)}"

        sound = np.flatnonzero(~np.isin(local, self.batch.spoilt_experts))
        among = sound if len(sound) < len(local) else None
        self.check.output(got if among is None else got[sound])
        what = f"what was added to {name}.main_grad" if self._into_main_grad(name) else f"the gradient of {name}"
        inexact = (*BIASES, *(self.batch.wiring.inexact if self.batch.wiring else ()))
        expect = partial(self._expect, reference, name, local, self.rigid and name not in inexact)
        step = experts_a_chunk(3 * self.geometry.hidden * self.geometry.intermediate, self.device)
        self.check.rows("backward", what, got, expect, where, among=among, step=step, confirm=False)

    def _require_nan(self, stage: str, name: str) -> None:
        """An overflow that is turned back into a number would go unseen by the trainer."""
        routed = rows_at(self.batch.x, self.tokens, CPU)[:, 0].isnan().numpy() & (self.ids >= 0).any(axis=1)
        hidden = int((~self.results[name].detach()[np.flatnonzero(routed)].isnan()).sum())
        self.check.that(
            stage, not hidden, f"for NaN tokens, {_BY_TOKEN[name]} holds {hidden} numbers, expected only NaN"
        )
