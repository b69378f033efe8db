"""The names that a released gate imports from here."""

from epgate.gates.inputs.routing import routes_of
from epgate.gates.inputs.scripted import sharp_batch

__all__ = ["routes_of", "sharp_batch"]
