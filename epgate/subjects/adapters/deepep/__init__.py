"""Subjects on the `deep_ep` package: V1 here, and V2 under `v2`. They import without it."""
