"""Tests of the gates: seeded faults that must fail, and sound subjects that must pass."""
