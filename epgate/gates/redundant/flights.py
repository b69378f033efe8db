"""One batch through a subject that brings its own experts: step by step under inspection, or in one go."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates.batch import Batch
from epgate.gates.core.context import Abandoned, NotMeasured, RankContext
from epgate.gates.flight import NAN, Flight, dirty_free_memory
from epgate.gates.redundant.groups import Groups, audit
from epgate.gates.redundant.loaded import Loaded
from epgate.oracles import gradients
from epgate.oracles.combine import Slots


def forward(subject: Any, layer: Any, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Any:
    """The subject's four steps, and nothing of the gate's between them."""
    rows, _, _, handle = subject.dispatch(layer, x, expert_ids, weights)
    subject.prefetch(handle)
    return subject.combine(subject.compute(rows, handle), handle)


class Whole(Flight):
    """`combine` makes all four calls. The gate does not communicate, so the ranks may drift apart."""

    def __init__(self, loaded: Loaded, batch: Batch, wants: Collection[str] = ()) -> None:
        super().__init__(loaded.trial, loaded.subject, batch, wants)
        self.loaded = loaded
        self.x = self.own(batch.x).to(self.trial.device).requires_grad_("rows" in wants)
        self.weights.requires_grad_("weights" in wants)
        self.expert_ids = torch.from_numpy(self.ids[self.span]).to(self.trial.device, copy=True)

    def foresee(self) -> Slots:
        """Work out the experts' answers now, and not between the subject's calls."""
        return self.slots

    def inputs(self) -> dict[str, Tensor]:
        named = {"x": self.x, "expert_ids": self.expert_ids, "weights": self.weights}
        return {name: self.present(name, tensor) for name, tensor in named.items()}

    def dispatch(self) -> None:
        """Left to `combine`."""

    def combine_call(self) -> tuple[Callable[..., Any], dict[str, Tensor]]:
        return partial(forward, self.subject, self.loaded.layer), self.inputs()

    def _check_row_gradients(self) -> None:
        if (got := self.gradient_of("x", self.x)) is None:
            return
        terms, ids = self.by_slot(self.batch.row_grads), self.slots.ids
        self.check.output(got)
        self.check.near("backward", "the gradient of x", got, *gradients.input_gradient(terms, ids), self.at_token)


class Stepwise(Whole):
    """Call `dispatch`, then `script` or `prefetch` and `compute`, then `combine`."""

    rows: Tensor
    handle: Any
    experts_to_copy: list[int]
    groups: Groups
    outputs: Tensor  # what combine is given

    def dispatch(self) -> None:
        trial, inputs, slots = self.trial, self.inputs(), self.loaded.slots
        self.dirty()
        with trial.unchanged("dispatch", **inputs):
            result = trial.call("dispatch", self.subject.dispatch, self.loaded.layer, *inputs.values())
        if not (isinstance(result, tuple | list) and len(result) == 4):
            self.check.fail("dispatch", "dispatch must return (rows, cu_seqlens, experts_to_copy, handle)")
            raise Abandoned
        self.rows, ends, to_copy, self.handle = result
        count = len(self.rows) if isinstance(self.rows, Tensor) and self.rows.dim() else 0
        if not (
            self.check.tensor("dispatch", "rows", self.rows, (count, trial.geometry.hidden), torch.bfloat16)
            and self.check.tensor("dispatch", "cu_seqlens", ends, (trial.geometry.experts + slots,), torch.int32)
            and self.check.tensor("dispatch", "experts_to_copy", to_copy, (slots,), torch.int32)
        ):
            raise Abandoned
        self.experts_to_copy = to_copy.tolist()
        everyone = np.arange(len(self.ids))
        plan = (part.cpu().long().numpy() for part in (ends, to_copy))
        self.groups = audit(trial, self.batch.routes, self.batch.x(everyone, 0 * everyone), self.rows, *plan)

    def script(self) -> None:
        """In place of the subject's experts: the batch's outputs, and NaN on padding and in the tail."""
        real, due = self._due()
        self.outputs = torch.full(self.rows.shape, NAN, dtype=due.dtype).index_copy_(0, real, due).to(self.trial.device)

    def prefetch(self) -> None:
        self.trial.call("dispatch", self.subject.prefetch, self.handle)
        self.loaded.check_slots(self.experts_to_copy)

    def compute(self) -> Tensor:
        dirty_free_memory(self.trial.device, self.rows.numel())
        with self.trial.unchanged("experts", rows=self.rows):
            outputs: Tensor = self.trial.call("experts", self.subject.compute, self.rows, self.handle)
        if not self.check.tensor("experts", "compute's result", outputs, self.rows.shape, torch.bfloat16):
            raise Abandoned
        self.outputs = outputs
        return outputs

    def check_outputs(self, what: str = "the expert's output", cause: str = "") -> None:
        real, due = self._due()

        def where(at: tuple[int, ...]) -> str:
            row = int(real[at[0]])
            token, slot, group = (int(part[row]) for part in (self.groups.token, self.groups.slot, self.groups.group))
            return f"{self.batch.routes.name(token)}, column {at[1]}, expert {self.ids[token, slot]} in group {group}"

        got = self.outputs.detach().cpu()[real]
        self.check.near("experts", what, got, due.double(), 0.0, where, explain=lambda _: cause)

    def combine_call(self) -> tuple[Callable[..., Any], dict[str, Tensor]]:
        return lambda rows: self.subject.combine(rows, self.handle), {"rows": self.present("rows", self.outputs)}

    def fly(self) -> "Stepwise":
        self.dispatch()
        self.prefetch()
        self.compute()
        self.check_outputs()
        self.combine()
        return self

    def _due(self) -> tuple[Tensor, Tensor]:
        real = np.flatnonzero(self.groups.token >= 0)
        return torch.from_numpy(real), self.by_route(
            self.batch.outputs, self.groups.token[real], self.groups.slot[real]
        )


def require_slot_use(trial: RankContext, flights: Sequence[Stepwise]) -> None:
    """A run in which no slot was used has shown nothing about slots."""
    if any(flight.groups.slots_used for flight in flights):
        return
    geometry = trial.geometry
    for flight in flights:
        busiest = np.bincount(flight.homes[flight.homes >= 0], minlength=1).max()
        if busiest > geometry.max_tokens * geometry.top_k:
            trial.check.fail("dispatch", f"no rank used a slot, although one rank's experts had {busiest} routes")
    if not trial.check.findings:
        raise NotMeasured(
            f"no slot was used: with {geometry.experts} experts, top-{geometry.top_k} and {trial.world} ranks, "
            "no routing overloads a rank"
        )
