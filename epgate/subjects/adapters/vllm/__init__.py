"""vLLM's expert kernels, routers and modular kernel."""
