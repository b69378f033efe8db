"""Faults in a whole expert-parallel layer."""

from torch import Tensor

from epgate.subjects.faults import fault
from epgate.subjects.faults.experts import (
    MainGradOverwritten,
    RoutesCachedByAddress,
    SplitKInArrivalOrder,
    WeightsReshaped,
    rounded,
)
from epgate.subjects.faults.experts_sound import LoopOnRanks
from epgate.subjects.faults.hooks import with_gradient


@fault("forward")
class LayerCountsDisagreeWithIds(LoopOnRanks):
    """Takes the experts' boundaries from counts that are one row off, so rows run through a neighbour."""

    def local_experts(self, rows: Tensor, experts: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        experts = experts.clone()
        experts[-1:] = 0
        return super().local_experts(rows, experts, w_gate_up, w_down)


@fault("activation")
class LayerClampsTheGate(LoopOnRanks):
    """Clamps the gate from below, as some models do and SwiGLU does not."""

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return super().activate(gate.clamp(min=-3.0), up)


@fault("arithmetic")
class LayerMisdeclaresItsSum(LoopOnRanks):
    """Declares the canonical sum, and adds by ascending expert in FP64."""

    reduction = "canonical_v1"


@fault("gradients")
class LayerAveragesExpertGradients(LoopOnRanks):
    """Divides the experts' gradients by the world size, as though they were replicated."""

    def read(self, name: str, stack: Tensor) -> Tensor:
        return with_gradient(super().read(name, stack), lambda grad: grad / self.group.size())


@fault("gradients")
class LayerSkipsExpertsWhenStarved(LoopOnRanks):
    """Skips the experts on a rank that received nothing, so that their weights get no gradient."""

    def local_experts(self, rows: Tensor, experts: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        return super().local_experts(rows, experts, w_gate_up, w_down) if len(rows) else rows


@fault("invariance")
class LayerDependsOnOtherRanks(LoopOnRanks):
    """Rounds its experts' outputs only when the other ranks have sent it many rows."""

    def local_experts(self, rows: Tensor, experts: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        outputs = super().local_experts(rows, experts, w_gate_up, w_down)
        return rounded(outputs) if len(rows) > 64 else outputs


@fault("boundaries")
class LayerSendsIdsAsBytes(LoopOnRanks):
    """Narrows expert ids to 8 bits."""

    def routes(self, expert_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return super().routes(expert_ids.where(expert_ids < 0, expert_ids % 256))


@fault("payload")
class LayerSendsFP16(LoopOnRanks):
    """Sends rows as FP16, which lacks BF16's range."""

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return super().exchange(rows.half().to(rows.dtype) if rows.is_floating_point() else rows, sent, received)


@fault("shapes")
class LayerWeightsReshaped(LoopOnRanks, WeightsReshaped):
    """Reshapes the expert weights where it should check them, so transposed ones are taken."""


@fault("right-or-refused")
class LayerKeepsOneCopyOfARepeatedId(LoopOnRanks):
    """Sends a token to an expert once, and drops the other slots that name it."""

    def routes(self, expert_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        repeated = (expert_ids[:, :, None] == expert_ids[:, None, :]).tril(-1).any(dim=2)
        return super().routes(expert_ids.masked_fill(repeated, -1))


@fault("rerun")
class LayerSplitKInArrivalOrder(LoopOnRanks, SplitKInArrivalOrder):
    """Its experts sum in an order that changes from call to call."""


@fault("sequence")
class LayerRoutesCachedByAddress(LoopOnRanks, RoutesCachedByAddress):
    """Keeps its routes for as long as it is given the same id tensor."""


@fault("microbatches")
class LayerSavedRowsShareAWorkspace(LoopOnRanks):
    """Saves the received rows for backward in a buffer that the next call overwrites."""

    _buffer: Tensor | None = None

    def local_experts(self, rows: Tensor, experts: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        if self._buffer is None or len(self._buffer) < len(rows):
            self._buffer = rows.new_empty(2 * len(rows), rows.shape[1])
        rows.data = self._buffer[: len(rows)].copy_(rows.detach())
        return super().local_experts(rows, experts, w_gate_up, w_down)


@fault("main-grad")
class LayerMainGradOverwritten(LoopOnRanks, MainGradOverwritten):
    """Stores each microbatch's gradient in `main_grad`, where it should add it."""


@fault("training")
class LayerKeepsItsFirstWeights(LoopOnRanks):
    """Converts each weight tensor once, and misses the optimizer's updates to it."""

    _kept: dict[str, tuple[Tensor, Tensor]] | None = None

    def read(self, name: str, stack: Tensor) -> Tensor:
        now, self._kept = super().read(name, stack), self._kept or {}
        if name not in self._kept or self._kept[name][0] is not stack:
            self._kept[name] = stack, now.detach()
        return now + (self._kept[name][1] - now.detach())
