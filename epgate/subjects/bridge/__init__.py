"""From a transport's receive buffer to the expert GEMMs, and back. docs/bridge.md is the manual.

N received rows, K slots, L local experts, TK routes, P routes with padding, H hidden, I intermediate.
"""

from epgate.subjects.bridge.layer import Bridge
from epgate.subjects.bridge.metadata import Metadata
from epgate.subjects.bridge.scales import pack_scales, unpack_scales

__all__ = ["Bridge", "Metadata", "pack_scales", "unpack_scales"]
