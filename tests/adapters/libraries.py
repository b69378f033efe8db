"""Imported by the tests' host before it forks, so that no rank imports a library itself."""

from epgate.subjects.adapters import megatron_dispatcher, torchtitan_dispatcher, transformers_moe

for subject in (transformers_moe.ExpertParallel, megatron_dispatcher.Megatron, torchtitan_dispatcher.TorchTitan):
    subject.unavailable("cpu", 1, None)
# Its first config imports a good deal more.
megatron_dispatcher._load().TransformerConfig(num_layers=1, num_attention_heads=1, hidden_size=8)
