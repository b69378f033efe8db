"""The driver for subjects that add weight gradients into an FP32 buffer, and their own gate."""
