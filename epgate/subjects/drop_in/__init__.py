"""Lets a module that stands in for transformers' MoE block be measured as a `block`, with no wrapper."""
