"""Gates for subjects that add an expert's weight gradient into a persistent FP32 buffer."""
