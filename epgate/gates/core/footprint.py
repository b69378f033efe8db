"""How much memory a case takes. No torch, so that a plan can be refused before any rank starts."""

from dataclasses import dataclass

from epgate.subjects.declaration import Kind
from epgate.subjects.protocols import Geometry

# Kinds that are given every expert's weights or gradients, and so can be measured on a share of the experts.
HOLDS_WEIGHTS: tuple[Kind, ...] = ("experts", "layer", "wgrad", "redundant")


@dataclass(frozen=True)
class Footprint:
    """Bytes for each rank, on average, beyond those of an idle process."""

    tensors: int  # on the subject's device
    host: int  # on the host, whatever the device


def footprint(kind: Kind, geometry: Geometry, world: int, device: str, backward: bool) -> Footprint:
    g = geometry
    rows = 2 * g.max_tokens * g.top_k * g.hidden
    weights = 2 * 3 * g.experts // world * g.hidden * g.intermediate if kind in HOLDS_WEIGHTS else 0
    routing = 64 * world * g.max_tokens * g.top_k
    return Footprint(rows * (8 if backward else 5) + weights * (3 if backward else 1), routing)
