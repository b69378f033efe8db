"""Judging a subject on the tensors of a real run."""
