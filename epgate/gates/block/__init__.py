"""Gates for whole blocks: router, experts, shared expert and scale together."""
