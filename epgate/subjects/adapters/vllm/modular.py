"""vLLM's modular kernel, with the transport and the experts that its server would build from the same two names."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from epgate.subjects.adapters.expert_arguments import CHECKS_NOTE, require_experts, require_tokens
from epgate.subjects.adapters.outside import cuda_import_problem, imported
from epgate.subjects.adapters.vllm.library import BLOCK, FP8_LIMITS, moe, moe_config, release, start_workspace
from epgate.subjects.kernels.arguments import require_even_share, resolved
from epgate.subjects.protocols import BadOption, Geometry

_REJECTIONS = ValueError, NotImplementedError
_USUAL_SIZES: dict[str, Any] = {"hidden": 7168, "intermediate": 2048, "top_k": 8, "max_tokens": 128}  # DeepSeek-V3's


def _current(config: Any) -> AbstractContextManager[None]:
    current: AbstractContextManager[None] = imported("vllm.config").set_current_vllm_config(config)
    return current


@cache
def _started(transport: str, device: torch.device) -> Any:
    """A worker's configuration and groups, with every rank data-parallel. vLLM keeps them for the process."""
    config, state = imported("vllm.config").VllmConfig(), imported("vllm.distributed.parallel_state")
    # Set afterwards, since its constructor would look for ports to start a process group that exists already.
    vars(config.parallel_config).update(
        distributed_executor_backend="external_launcher",
        data_parallel_size=dist.get_world_size(),
        data_parallel_rank=dist.get_rank(),
        enable_expert_parallel=True,
        all2all_backend=transport,
    )
    with _current(config):
        state.init_distributed_environment(dist.get_world_size(), dist.get_rank(), local_rank=device.index)
        state.initialize_model_parallel()
    start_workspace(device)
    return config


class Modular:
    """`transport` is a value of vLLM's `--all2all-backend`, and `experts` one of its `--moe-backend`."""

    kind = "layer"
    formats = ("bf16", "fp8-block", "fp8-channel")
    limits = {
        "devices": ("cuda",),
        "backward": False,
        "batch_invariant": False,
        "inactive_slots": False,
        "max_experts": 992,
        "subgroups": False,
    }
    format_limits = FP8_LIMITS

    @staticmethod
    def unavailable(device: str, world: int, geometry: Geometry) -> str | None:
        if world == 1:
            return "on one rank vLLM uses no transport"
        return cuda_import_problem(device, moe)

    def __init__(
        self,
        group: dist.ProcessGroup,
        geometry: Geometry,
        device: torch.device,
        transport: str = "allgather_reducescatter",
        experts: str = "triton",
    ) -> None:
        self.group, self.geometry, self.device = group, geometry, resolved(device)
        require_even_share(geometry.experts, group.size())
        try:
            self.worker = _started(transport, self.device)
        except ValueError as error:
            if transport not in str(error):
                raise
            raise BadOption(f"vLLM rejects transport={transport}: {error}") from error
        with _current(self.worker):
            try:
                self.config = self._configured(geometry, experts)
                self.backend, self.experts = self._selected(self.config)
            except _REJECTIONS:
                self._require_a_pair(transport, experts)
                raise
        local = torch.arange(geometry.experts, device=self.device) - group.rank() * self.config.num_local_experts
        self.expert_map = torch.where((local >= 0) & (local < self.config.num_local_experts), local, -1).int()
        self.notes = {CHECKS_NOTE}

    def _configured(self, geometry: Geometry, experts: str) -> Any:
        parallel = moe().FusedMoEParallelConfig.make(1, 1, self.group.size(), 1, self.worker.parallel_config)
        return moe_config(
            geometry, self.device, "silu", parallel, moe_backend=experts, max_num_tokens=geometry.max_tokens
        )

    def _require_a_pair(self, transport: str, experts: str) -> None:
        """vLLM rejects sizes with the same errors, so it is asked again at sizes that any kernel takes."""
        usual = replace(self.geometry, experts=8 * self.group.size(), **_USUAL_SIZES)
        try:
            self._selected(self._configured(usual, experts))
        except _REJECTIONS as error:
            pair = f"transport={transport} with experts={experts}"
            raise BadOption(f"vLLM rejects {pair} in the format {usual.format}: {error}") from error

    def _selected(self, config: Any) -> Any:
        if self.geometry.format == "bf16":
            return moe("oracle.unquantized").select_unquantized_moe_backend(config)
        keys = imported("vllm.model_executor.layers.quantization.utils.quant_utils")
        weights, activations = {
            "fp8-block": (keys.kFp8Static128BlockSym, keys.kFp8Dynamic128Sym),
            "fp8-channel": (keys.kFp8StaticChannelSym, keys.kFp8DynamicTokenSym),
        }[self.geometry.format]
        return moe("oracle.fp8").select_fp8_moe_backend(config, weights, activations, allow_vllm_cutlass=True)

    def _loaded(self, held: dict[str, Tensor]) -> tuple[Any, Tensor, Tensor]:
        """What vLLM does once, after it has read a checkpoint into tensors of its own."""
        layer, own = torch.nn.Module(), [held[name].clone() for name in ("w_gate_up", "w_down")]
        if self.geometry.format == "bf16":
            convert = moe("oracle.unquantized").convert_to_unquantized_kernel_format
            w1, w2 = convert(self.backend, self.config, *own, layer)
            quant = moe("config").FUSED_MOE_UNQUANTIZED_CONFIG
        else:
            oracle, block = moe("oracle.fp8"), BLOCK if self.geometry.format == "fp8-block" else None
            vars(layer).update(weight_block_size=block, moe_config=self.config, activation=self.config.activation)
            scales = held["s_gate_up"].clone(), held["s_down"].clone()
            w1, w2, s1, s2 = oracle.convert_to_fp8_moe_kernel_format(self.experts, layer, *own, *scales, None, None)
            by_row = {"per_act_token_quant": not block, "per_out_ch_quant": not block}
            quant = oracle.make_fp8_moe_quant_config(self.backend, s1, s2, None, None, block_shape=block, **by_row)
        return moe("oracle.base").make_moe_kernel(quant, self.config, self.experts), w1, w2

    def forward(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor, **more: Tensor
    ) -> Tensor:
        geometry, held = self.geometry, {"w_gate_up": w_gate_up, "w_down": w_down, **more}
        require_tokens(geometry, self.device, x, expert_ids, weights, range(geometry.experts))
        require_experts(geometry, self.device, self.config.num_local_experts, **held)
        # vLLM's scheduler tells every rank the others' numbers of tokens.
        counts = expert_ids.new_empty(self.group.size())
        dist.all_gather_into_tensor(counts, expert_ids.new_tensor([len(x)]), group=self.group)
        if counts.max() > geometry.max_tokens:
            raise ValueError(f"a rank has {int(counts.max())} tokens, and max_tokens is {geometry.max_tokens}")
        context = imported("vllm.forward_context")
        with (
            _current(self.worker),
            context.set_forward_context(None, self.worker, len(x), counts.int().cpu()),
            context.get_forward_context().dp_metadata.sp_local_sizes(1, use_ep=True),
        ):
            kernel, w1, w2 = self._loaded(held)
            self.notes.add(f"{release()}: {type(kernel.prepare_finalize).__name__} and {self.experts.__name__}")
            ids = expert_ids.to(kernel.prepare_finalize.topk_indices_dtype() or torch.int32)
            out: Tensor = kernel.apply(
                x, w1, w2, weights, ids, self.config.activation, geometry.experts, self.expert_map, False
            )
        return out

    def receipt_notes(self) -> list[str]:
        return sorted(self.notes)
