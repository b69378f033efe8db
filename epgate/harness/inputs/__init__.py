"""Readers for the files that users bring: model configs and routing."""
