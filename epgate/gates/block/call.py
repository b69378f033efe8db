"""One call of a whole block, forward and backward."""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import torch
from torch import Tensor

from epgate.gates.block.batch import BlockBatch, Branch
from epgate.gates.block.reference import BlockReference
from epgate.gates.core.call import Call
from epgate.gates.core.check import Bounded, axes
from epgate.gates.core.chunks import Ints, rows_a_chunk
from epgate.gates.core.driver import Instance
from epgate.gates.experts.call import make_stacks
from epgate.gates.inputs.rows import rows_at
from epgate.gates.quantised.stacks import stack_types
from epgate.oracles.experts import BY_EXPERT, EXPERT_WEIGHTS, OUT

# Each argument by its field of `Gating`, and the shared expert's by the routed experts' names for them.
GATING = {"w_router": "weight", "router_bias": "bias", "logit_bias": "logit_bias", "expert_scale": "expert_scale"}
SHARED = {"shared_gate_up": "w_gate_up", "shared_down": "w_down"}
_LEADING = ("x", "w_router", *EXPERT_WEIGHTS)


class BlockCall(Call[BlockBatch]):
    """Each call has leaves of its own. Those of the call `after` lend their memory, where they hold the same."""

    stage = "block"

    def __init__(
        self, instance: Instance, batch: BlockBatch, wants: Collection[str] = (), after: "BlockCall | None" = None
    ) -> None:
        # A block has no peers to keep waiting, so without tokens it need not take part in a backward pass.
        super().__init__(instance, batch, wants if len(batch.weights) else ())
        same = after is not None and after.batch.routed.experts is batch.routed.experts
        self.stacks: dict[str, Tensor] = after.stacks if after and same else {}

    def stages(self) -> list[Callable[[], object]]:
        return [self._forward]

    def compare(self) -> None:
        if not len(self.tokens) or OUT not in self.results:
            return
        reference, geometry = BlockReference(self.batch, self.device, self.context.declared), self.geometry
        step = rows_a_chunk(geometry.top_k * geometry.hidden, self.device) * (8 if self.device.type == "cpu" else 2)
        finite = [rows_at(self.batch.x, part, self.device).isfinite().all(dim=1) for part in self._split(step)]
        sound = np.flatnonzero(torch.cat(finite).cpu().numpy())
        reference.routed.experts.confirm(self.check, [OUT], sound * geometry.top_k)

        def where(at: tuple[int, ...]) -> str:
            return f"{axes('token', 'column')(at)}, whose experts are {reference.routed.ids[at[0]].tolist()}"

        for name, got in self.results.items():
            self.check.output(got if len(sound) == len(self.tokens) else got[sound])
            stage, what = (self.stage, "the output") if name == OUT else ("backward", f"the gradient of {name}")
            if name in (OUT, "x"):
                expect = partial(_by_token, reference, name)
                self.check.rows(stage, what, got, expect, where, among=sound, step=step, confirm=False)
            else:
                self._compare_parameter(reference, name, what, got)

    def _split(self, step: int) -> list[Ints]:
        return np.split(self.tokens, range(step, len(self.tokens), step))

    def _compare_parameter(self, reference: BlockReference, name: str, what: str, got: Tensor) -> None:
        branch = reference.shared if name.startswith("shared_") and reference.shared else reference.routed
        if name in (*BY_EXPERT, *SHARED):

            def expect(experts: Ints, device: torch.device) -> Bounded:
                return branch.experts.expect(SHARED.get(name, name), experts)

            where = axes("expert", "row", "column")
            self.check.rows("backward", what, got[None] if name in SHARED else got, expect, where, confirm=False)
        else:
            due = branch.gating_gradients[GATING.get(name, "weight")]
            self.check.near("backward", what, got.reshape(due.exact.shape), due, axes("expert", "column"))

    def _forward(self) -> None:
        batch, routed = self.batch, self.batch.routed
        makers: dict[str, Callable[[], Tensor]] = {"x": lambda: self.own(batch.x, guard="x")}
        for name, field in GATING.items():
            if (tensor := getattr(routed.gating, field)) is not None:
                makers[name] = partial(tensor.to, self.device, copy=True)
        makers |= {name: partial(self._stack, name) for name in stack_types(self.geometry)}
        if shared := batch.shared:
            makers |= {name: partial(self._shared, shared, at) for at, name in enumerate(SHARED)}
            if shared.gating:
                makers["shared_gate"] = partial(shared.gating.weight.to, self.device, copy=True)
        arguments = {name: self.give(name, makers[name]) for name in dict.fromkeys([*_LEADING, *makers])}
        more = {name: tensor for name, tensor in arguments.items() if name not in _LEADING}
        leading = {name: arguments[name] for name in _LEADING}
        self.set_output(self.invoke(self.stage, partial(self.subject.forward, **more), **leading))

    def invoke(self, stage: str, function: Callable[..., object], **arguments: Tensor) -> object:
        """Every argument goes to the one stage, those that are passed by keyword too."""
        if self.forbidden and stage == self.stage:
            self.forbidden = "x", self.forbidden[1]
        return super().invoke(stage, function, **arguments)

    def _stack(self, name: str) -> Tensor:
        if not self.stacks:
            self.stacks |= make_stacks(self, self.batch.routed.experts, np.arange(self.geometry.experts))
        return self.stacks[name].detach()

    def _shared(self, shared: Branch, which: int) -> Tensor:
        return shared.experts.experts(np.zeros(1, np.int64), self.device)[which][0].clone()


def _by_token(reference: BlockReference, name: str, tokens: Ints, device: torch.device) -> Bounded:
    return reference.by_token(name, tokens)
