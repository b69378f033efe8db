"""Seeded faults, and sound subjects that differ in legal ways, for `selftest`."""
