"""Production kernels."""
