"""One rank's share of a model, and the other MoE kernels that benchmarks/bridge.py runs on it.

Each rival is given its routing ready-made, outside the time, where the bridge derives its own inside it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

WORLD, TOKENS = 8, 4096
# Rows, columns, and whether two warpgroups take turns. Trying all that the package knows takes many minutes.
SONIC_TILES = ((128, 192, True), (128, 256, False), (256, 128, False), (256, 192, False))

Step = Callable[[], object]


@dataclass(frozen=True)
class Model:
    hidden: int
    intermediate: int
    experts: int
    top_k: int

    @property
    def local(self) -> int:
        return self.experts // WORLD


@dataclass(frozen=True)
class Received:
    x: Tensor
    ids: Tensor
    scores: Tensor
    counts: list[int]


def receive(model: Model) -> Received:
    """What DeepEP gives rank 0 when every token draws its experts evenly."""
    ids = torch.rand(WORLD * TOKENS, model.experts).topk(model.top_k).indices
    ids = ids.masked_fill(ids >= model.local, -1)[(ids < model.local).any(dim=1)]
    x = torch.randn(len(ids), model.hidden, dtype=torch.bfloat16, requires_grad=True)
    scores = (torch.rand(ids.shape) * (ids >= 0)).requires_grad_()
    return Received(x, ids, scores, torch.bincount(ids[ids >= 0], minlength=model.local).tolist())


def weights_of(model: Model) -> tuple[Tensor, Tensor]:
    def drawn(rows: int, columns: int) -> Tensor:
        return torch.randn(model.local, rows, columns, dtype=torch.bfloat16).mul_(columns**-0.5).requires_grad_()

    return drawn(2 * model.intermediate, model.hidden), drawn(model.hidden, model.intermediate)


def with_backward(forward: Callable[[], Tensor], leaves: tuple[Tensor, ...], grad: Tensor) -> Step:
    return lambda: torch.autograd.grad(forward(), leaves, grad)


def _routes(batch: Received) -> tuple[Tensor, Tensor, Tensor]:
    """Each route's row, expert and score, by row."""
    row, slot = (batch.ids >= 0).nonzero(as_tuple=True)
    return row, batch.ids[row, slot], batch.scores.detach()[row, slot]


def plain_pytorch(batch: Received, w_gate_up: Tensor, w_down: Tensor, grad: Tensor) -> Step:
    row, expert, score = _routes(batch)
    order = expert.argsort(stable=True)
    row, score = row[order], score[order, None].bfloat16().requires_grad_()
    ends = torch.tensor(batch.counts, device=row.device).cumsum(0, dtype=torch.int32)

    def forward() -> Tensor:
        gate, up = grouped_mm(batch.x.index_select(0, row), w_gate_up.mT, offs=ends).chunk(2, dim=1)
        outputs = grouped_mm(silu(gate) * up * score, w_down.mT, offs=ends)
        return torch.zeros_like(batch.x).index_add_(0, row, outputs)

    return with_backward(forward, (batch.x, score, w_gate_up, w_down), grad)


def sonic_moe(batch: Received, w_gate_up: Tensor, w_down: Tensor, grad: Tensor) -> Iterator[tuple[str, Step]]:
    """With gate and up rows interleaved, which is the package's own layout. It is measured with each tile in turn."""
    from epgate.subjects.adapters.sonic_moe import _load

    package, gemms, configs = _load(), import_module("quack.gemm_interface"), import_module("quack.gemm_config")
    # The sum over slots tunes itself among the tiles that suit rows with one or two routes.
    sums = import_module("sonicmoe.functional.reduction_over_k_gather")
    tiles = [c for c in sums._get_triton_autotune_configs() if c.kwargs["BLOCK_K"] == 1 and c.num_warps == 4]
    sums.token_gather_sum_kernel.configs = tiles
    row, expert, score = _routes(batch)
    routing = (score.requires_grad_(), row.int(), expert.int())

    def step_with(rows: int, columns: int, turns: bool) -> Step:
        config = configs.GemmConfig(rows, columns, pingpong=turns, is_dynamic_persistent=False)

        def forward() -> Tensor:
            for tuner in (gemms.gemm_tuned, gemms.gemm_gated_tuned, gemms.gemm_dgated_tuned):
                tuner.configs = [type(tuner.configs[0])(config=config)]
            weights = (w_gate_up.permute(1, 2, 0), None, w_down.permute(1, 2, 0), None)
            rest = (len(w_down), torch.cuda.current_stream().cuda_stream, package.enums.ActivationType.SWIGLU)
            out: Tensor = package.moe_general_routing_inputs(batch.x, *routing, *weights, *rest)[0]
            return out

        return with_backward(forward, (batch.x, score, w_gate_up, w_down), grad)

    for tile in SONIC_TILES:
        yield f"sonic-moe, {tile[0]} x {tile[1]}", step_with(*tile)


def liger(batch: Received, w_gate_up: Tensor, w_down: Tensor, grad: Tensor) -> Iterator[tuple[str, Step]]:
    """It has no inactive slots, so each route is a token of its own. Its autotuners keep only their largest tile."""
    function = import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction
    for tuner in vars(import_module("liger_kernel.ops.fused_moe_kernels")).values():
        if configs := getattr(tuner, "configs", None):
            # A route is alone in its token, so a tile of several slots would be mostly empty.
            configs = [
                c for c in configs if c.num_stages <= 4 and ("BLOCK_H" not in c.kwargs or c.kwargs["BLOCK_K"] == 1)
            ]
            tuner.configs = [max(configs, key=lambda c: (*c.kwargs.values(), c.num_stages, -c.num_warps))]
    row, expert, score = _routes(batch)
    x, score = batch.x.detach()[row].requires_grad_(), score[:, None].bfloat16().requires_grad_()
    ids = expert[:, None].int()
    forward = lambda: function.apply(x, w_gate_up, w_down, ids, score)  # noqa: E731
    yield "Liger", with_backward(forward, (x, score, w_gate_up, w_down), grad[row])
