"""Decides whether a Mixture-of-Experts kernel or transport may be used."""

__version__ = "0.1.0"
