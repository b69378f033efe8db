"""Faults in the experts' forward and backward passes."""

import torch
from torch import Tensor
from torch.nn.functional import gelu

from epgate.subjects.faults import fault
from epgate.subjects.faults.experts_sound import Loop, MainGradLoop
from epgate.subjects.faults.hooks import with_gradient


def rounded(values: Tensor) -> Tensor:
    return values.bfloat16().to(values.dtype)


@fault("forward")
class GateAndUpExchanged(Loop):
    """Takes the first half of `w_gate_up` for the up projection."""

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return super().activate(up, gate)


@fault("forward")
class InactiveSlotRunsLastExpert(Loop):
    """Uses the id -1 as an index, so an inactive slot runs the last expert."""

    def routes(self, expert_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return super().routes(expert_ids % self.geometry.experts)


@fault("activation")
class GeluForSilu(Loop):
    """Gates with GELU."""

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return gelu(gate) * up


@fault("arithmetic")
class SplitKInBF16(Loop):
    """Splits each GEMM's sum into tiles of 64, and stores the partial sums as BF16."""

    def gemm(self, rows: Tensor, weight: Tensor) -> Tensor:
        tiles = zip(rows.split(64, dim=1), weight.split(64, dim=1), strict=True)
        return torch.stack([rounded(left @ right.T) for left, right in tiles]).sum(dim=0)


@fault("arithmetic")
class ActivationTruncated(Loop):
    """Narrows the activation to BF16 by dropping bits, not by rounding."""

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        act = super().activate(gate, up)
        kept = (act.detach().float().view(torch.int32) & -(2**16)).view(torch.float32)
        return act + (kept - act.detach())


@fault("gradients")
class IdleExpertGradientUnwritten(Loop):
    """Leaves an idle expert's weight gradient as the allocator handed it out."""

    def gemm(self, rows: Tensor, weight: Tensor) -> Tensor:
        return super().gemm(rows, weight if len(rows) else with_gradient(weight, torch.empty_like))


@fault("gradients")
class SigmoidHeldConstant(Loop):
    """Leaves the sigmoid's own derivative out of SiLU's."""

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return gate * gate.detach().sigmoid() * up


@fault("gradients")
class WeightGradientLosesTail(Loop):
    """Past 128 rows, leaves an expert's ragged last tile out of its weight gradient."""

    def gemm(self, rows: Tensor, weight: Tensor) -> Tensor:
        whole = len(rows) // 128 * 128 or len(rows)
        return torch.cat([super().gemm(rows[:whole], weight), super().gemm(rows[whole:], weight.detach())])


@fault("rerun")
class SplitKInArrivalOrder(Loop):
    """Sums each GEMM in FP32 in an order that changes from call to call, as atomic additions do."""

    dtype = torch.float32

    def gemm(self, rows: Tensor, weight: Tensor) -> Tensor:
        order = torch.randperm(rows.shape[1], device=rows.device)
        return super().gemm(rows[:, order], weight[:, order])


@fault("payload")
class GatherByOneHot(Loop):
    """Gathers rows by multiplying with a one-hot matrix, so one token's NaN reaches all."""

    def gather(self, x: Tensor, token: Tensor) -> Tensor:
        return (token[:, None] == torch.arange(len(x), device=x.device)).to(self.dtype) @ x.to(self.dtype)


@fault("shapes")
class WeightsReshaped(Loop):
    """Reshapes the expert weights where it should check them, so transposed ones are taken."""

    def read(self, name: str, stack: Tensor) -> Tensor:
        return super().read(name, stack.reshape(self.shape_of(name)))


@fault("shapes")
class TokensReshaped(Loop):
    """Reshapes x to [T,H], so a transposed one is taken."""

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        return super().forward(x.reshape(-1, self.geometry.hidden), expert_ids, weights, w_gate_up, w_down)


@fault("shapes")
class IdsReshaped(Loop):
    """Reshapes the ids to [T,K], so transposed ones are taken."""

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        return super().forward(x, expert_ids.reshape(-1, self.geometry.top_k), weights, w_gate_up, w_down)


@fault("shapes")
class RoutingWeightsReadAsFP32(Loop):
    """Reads the bytes of FP64 routing weights as FP32."""

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        if weights.dtype == torch.float64:
            weights = weights.flatten().view(torch.float32)[: weights.numel()].view(weights.shape)
        return super().forward(x, expert_ids, weights, w_gate_up, w_down)


@fault("right-or-refused")
class WeightStridesIgnored(Loop):
    """Reads the expert weights as contiguous, whatever their strides."""

    def read(self, name: str, stack: Tensor) -> Tensor:
        return super().read(name, stack.as_strided(stack.shape, torch.empty(stack.shape, device="meta").stride()))


@fault("right-or-refused")
class LaunchCachedByShape(Loop):
    """Prepares its launch once for each shape, and reads a later x through the first one's strides."""

    _order: list[int] | None = None

    def gather(self, x: Tensor, token: Tensor) -> Tensor:
        order = sorted(range(2), key=x.stride)
        self._order = self._order or order
        return super().gather(x if order == self._order else x.T.reshape(x.shape), token)


@fault("boundaries")
class RowCountInt16(Loop):
    """Counts an expert's rows in 16 bits, and leaves the rest zero."""

    def gemm(self, rows: Tensor, weight: Tensor) -> Tensor:
        count = len(rows) % 2**16
        return torch.cat([super().gemm(rows[:count], weight), rows.new_zeros(len(rows) - count, len(weight))])


@fault("invariance")
class KernelChosenByRowCount(Loop):
    """Past 32 rows for an expert, takes a GEMM that rounds its result."""

    def gemm(self, rows: Tensor, weight: Tensor) -> Tensor:
        result = super().gemm(rows, weight)
        return rounded(result) if len(rows) > 32 else result


@fault("invariance")
class LoneRowInFP32(Loop):
    """Takes a matrix-vector kernel with FP32 results for an expert that has one row."""

    def gemm(self, rows: Tensor, weight: Tensor) -> Tensor:
        result = super().gemm(rows, weight)
        return result.float().double() if len(rows) == 1 else result


@fault("invariance")
class FillerRowsShareAScale(Loop):
    """Rounds the activations on a grid set by the batch's largest, which a filler row moves."""

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        act = super().activate(gate, up)
        shift = 2.0**8 * act.detach().abs().max() if len(act) else 0.0
        return act + shift - shift


@fault("sequence")
class RoutesCachedByAddress(Loop):
    """Keeps the sorted routes for as long as it is given the same id tensor, even if that was refilled."""

    _kept: tuple[Tensor, tuple[Tensor, Tensor, Tensor]] | None = None

    def routes(self, expert_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self._kept is None or self._kept[0] is not expert_ids:
            self._kept = expert_ids, super().routes(expert_ids)
        return self._kept[1]


@fault("microbatches")
class SavedRowsShareAWorkspace(Loop):
    """Saves the gathered rows for backward in a workspace that the next call of that shape overwrites."""

    _workspace = torch.empty(0)

    def gather(self, x: Tensor, token: Tensor) -> Tensor:
        rows = super().gather(x, token)
        if self._workspace.shape != rows.shape:
            self._workspace = torch.empty_like(rows)
        rows.data = self._workspace.copy_(rows.detach())
        return rows


@fault("main-grad")
class MainGradOverwritten(MainGradLoop):
    """Stores each microbatch's gradient in `main_grad`, where it should add it."""

    def accumulate(self, name: str, main_grad: Tensor, grad: Tensor) -> None:
        main_grad.copy_(grad)


@fault("main-grad")
class MainGradAddendRounded(MainGradLoop):
    """Rounds each microbatch's gradient to BF16 before adding it to `main_grad`."""

    def accumulate(self, name: str, main_grad: Tensor, grad: Tensor) -> None:
        main_grad += grad.bfloat16()


@fault("main-grad")
class MainGradOfAnyShape(MainGradLoop):
    """Writes into a `main_grad` of the transposed shape, where it should refuse it."""

    def check_main_grad(self, name: str, main_grad: Tensor) -> None:
        pass

    def accumulate(self, name: str, main_grad: Tensor, grad: Tensor) -> None:
        main_grad += grad.reshape(main_grad.shape)


@fault("training")
class DownGradientTransposed(MainGradLoop):
    """Writes the [E,H,I] down-projection gradient through an [E,I,H] view of `main_grad`."""

    def accumulate(self, name: str, main_grad: Tensor, grad: Tensor) -> None:
        super().accumulate(name, main_grad, grad.mT.reshape(grad.shape) if name == "w_down" else grad)
