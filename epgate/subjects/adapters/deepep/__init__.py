"""Subjects on the `deep_ep` package's V1 `Buffer` API. They import without it."""
