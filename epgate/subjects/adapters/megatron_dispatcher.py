"""Megatron-Core's all-to-all token dispatcher, without tensor parallelism or fused permutation."""

from importlib.metadata import version
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from epgate.subjects.adapters.megatron_core import TRITON_PARTS, moe_module
from epgate.subjects.adapters.outside import ARGUMENTS_NOTE, import_problem, triton_notes
from epgate.subjects.kernels.arguments import require, resolved
from epgate.subjects.protocols import Geometry
from epgate.subjects.transports.routes import check_dispatch

_PATCHES = (
    "patch: the class's cuda_dtoh_stream is preset, so that no CUDA stream is made",
    "patch: _maybe_dtoh_and_synchronize only turns the split sizes into lists",
    'patch: torch.cuda.current_device returns "cpu"',
)


def _load() -> Any:
    return moe_module("token_dispatcher")


def _splits_to_lists(dispatcher: Any, point: str, tokens_per_expert: Tensor) -> Tensor:
    for name in ("input_splits", "output_splits"):
        if isinstance(splits := getattr(dispatcher, name), Tensor):
            setattr(dispatcher, name, splits.tolist())
    return tokens_per_expert


def _patched_for_cpu(dispatcher: Any) -> Any:
    """For the rest of the process: instances overlap, and a backward pass may outlive its instance."""
    torch.cuda.current_device = lambda: "cpu"  # type: ignore[assignment, return-value]
    dispatcher.cuda_dtoh_stream = "unused"
    dispatcher._maybe_dtoh_and_synchronize = _splits_to_lists
    return dispatcher


class Megatron:
    kind = "transport"
    # The sum is torch's scatter_add_, whose CUDA kernel is another program.
    reduction = "rounded_products"
    limits: dict[str, Any] = {"devices": ["cpu"]}

    @staticmethod
    def unavailable(device: str, world: int, geometry: Geometry) -> str | None:
        return import_problem(_load, "megatron")

    def __init__(self, group: dist.ProcessGroup, geometry: Geometry, device: torch.device) -> None:
        self.geometry, self.device = geometry, resolved(device)
        if self.device.type != "cpu":
            raise NotImplementedError("this adapter patches Megatron for the CPU")
        self.local_experts = torch.arange(geometry.experts, device=device).view(group.size(), -1)[group.rank()]
        library = _load()
        config = library.TransformerConfig(
            num_layers=1,
            num_attention_heads=1,
            hidden_size=geometry.hidden,
            num_moe_experts=geometry.experts,
            moe_ffn_hidden_size=geometry.intermediate,
            moe_router_topk=geometry.top_k,
            moe_router_pre_softmax=True,  # only the router reads it, but top-1 is refused without it
            moe_token_dispatcher_type="alltoall",
            cuda_graph_scope=[],
        )
        groups = SimpleNamespace(ep=group, tp_ep=group, expt_tp=None)
        dispatcher = _patched_for_cpu(library.MoEAlltoAllTokenDispatcher)
        self.dispatcher = dispatcher(len(self.local_experts), self.local_experts.tolist(), config, groups)

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Any]:
        check_dispatch(self.geometry, self.device, x, expert_ids, weights)
        # The library takes dense [T,E] maps. Inactive slots go to a spare column, which is cut off.
        experts = self.geometry.experts
        columns = expert_ids.masked_fill(expert_ids < 0, experts)
        probs = weights.new_zeros(len(x), experts + 1).scatter(1, columns, weights)[:, :experts]
        chosen = x.new_zeros(len(x), experts + 1, dtype=torch.bool).scatter(1, columns, True)[:, :experts]
        if chosen.sum() != (expert_ids >= 0).sum():
            raise NotImplementedError("Megatron's routing map cannot hold one expert twice for a token")
        return self.send(x, expert_ids, chosen, probs)

    def send(self, x: Tensor, expert_ids: Tensor, chosen: Tensor, probs: Tensor) -> tuple[Tensor, Tensor, Any]:
        # Without a capacity factor it counts on K routes for every token. It is the router that would apply the factor.
        self.dispatcher.config.moe_expert_capacity_factor = 1.0 if chosen.sum() < expert_ids.numel() else None
        sent = self.dispatcher.dispatch_preprocess(x.contiguous(), chosen, probs)
        rows, received, row_weights = self.dispatcher.dispatch_postprocess(*self.dispatcher.token_dispatch(*sent))
        return rows, self.local_experts.repeat_interleave(received), row_weights

    def combine(self, rows: Tensor, handle: Any) -> Tensor:
        require("rows", rows, torch.bfloat16, (len(handle), self.geometry.hidden), self.device)
        # Megatron leaves the weights to its experts, which multiply in FP32 and round to BF16 in the same way.
        weighted = (rows * handle[:, None]).to(rows.dtype)
        returned = self.dispatcher.token_combine(self.dispatcher.combine_preprocess(weighted))
        return cast(Tensor, self.dispatcher.combine_postprocess(returned))

    def receipt_notes(self) -> list[str]:
        return [
            f"megatron-core {version('megatron-core')}: MoEAlltoAllTokenDispatcher",
            "the adapter applies the routing weights on the experts' rank, in place of Megatron's expert MLP",
            "a batch with inactive slots is dispatched as one from which the router dropped tokens",
            ARGUMENTS_NOTE,
            *_PATCHES,
            *triton_notes(*TRITON_PARTS),
        ]


class MegatronCapacity(Megatron):
    """With BF16 routing weights, and behind the router's own dropping of tokens by position."""

    factor = 1.25
    # That policy is a top-k among equal numbers, which need not be the first ones.
    capacity = {"per": "sender-expert", "keeps": "any", "factor": factor}
    limits = {**Megatron.limits, "fp32_routing_weights": False, "capacity": capacity}

    def send(self, x: Tensor, expert_ids: Tensor, chosen: Tensor, probs: Tensor) -> tuple[Tensor, Tensor, Any]:
        drop = moe_module("moe_utils").apply_router_token_dropping
        probs, kept = drop(probs.bfloat16(), chosen, self.geometry.top_k, self.factor, drop_policy="position")
        rows, experts, row_weights = super().send(x, expert_ids, kept, probs)
        return rows, experts, (row_weights, (expert_ids >= 0) & ~kept.gather(1, expert_ids.clamp(min=0)))

    def combine(self, rows: Tensor, handle: Any) -> Tensor:
        return super().combine(rows, handle[0])

    def dropped(self, handle: Any) -> Tensor:
        return cast(Tensor, handle[1])

    def receipt_notes(self) -> list[str]:
        return [*super().receipt_notes(), f"apply_router_token_dropping by position, with the factor {self.factor}"]
