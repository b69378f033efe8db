"""Modules that stand in for transformers' MoE block."""

import torch
from torch import nn


class Expert(nn.Module):
    def __init__(self, config):
        super().__init__()
        hidden, inner = config.hidden_size, config.moe_intermediate_size
        self.gate_proj, self.up_proj = nn.Linear(hidden, inner, False), nn.Linear(hidden, inner, False)
        self.down_proj = nn.Linear(inner, hidden, False)

    def forward(self, x):
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Module(nn.Module):
    """The older layout, with a module for each expert."""

    bias_dtype = torch.float32

    def __init__(self, config):
        super().__init__()
        self.config, self.gate = config, nn.Linear(config.hidden_size, config.n_routed_experts, False)
        self.gate.register_buffer("e_score_correction_bias", torch.zeros(config.num_experts, dtype=self.bias_dtype))
        self.register_buffer("numbers", torch.arange(config.num_experts), persistent=False)
        self.experts = nn.ModuleList(Expert(config) for _ in range(config.num_experts))

    def forward(self, x):
        scores = self.gate(x).float().sigmoid()
        ids = (scores + self.gate.e_score_correction_bias).topk(self.config.num_experts_per_tok).indices
        shares = scores * (ids[..., None] == self.numbers).any(dim=-2)
        shares = shares / shares.sum(dim=-1, keepdim=True) * self.config.routed_scaling_factor
        outputs = torch.stack([expert(x) for expert in self.experts], dim=-1)
        return (outputs * shares[..., None, :]).sum(dim=-1).to(x.dtype), scores


class NarrowBias(Module):
    bias_dtype = torch.bfloat16
