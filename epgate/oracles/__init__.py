"""What the answer must be: plain single-process PyTorch that shares no code with a subject."""
