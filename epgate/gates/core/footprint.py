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


# Each pair is without and with a backward pass. The rows' figures are those of the built-in transport.
_COPIES_OF_ROWS = 6.5, 9.0
_BYTES_A_WEIGHT = {"wgrad": (4 / 3, 4 / 3), "redundant": (6, 18)}  # otherwise BF16, and an FP32 gradient
_ORACLE_BYTES_A_WEIGHT = 20, 30  # of the experts that it works on at once
_ORACLE_BYTES_A_CODE = 48
_ORACLE_WEIGHTS = {"cpu": 2**20, "cuda": 2**27}


def footprint(kind: Kind, geometry: Geometry, world: int, device: str, backward: bool) -> Footprint:
    routes = geometry.max_tokens * geometry.top_k
    tensors = 2 * routes * geometry.hidden * _COPIES_OF_ROWS[backward]
    if kind == "router":  # its rows are logits
        tensors = 4 * geometry.max_tokens * geometry.experts * _COPIES_OF_ROWS[backward]
    if kind in (*HOLDS_WEIGHTS, "block"):
        each = 3 * geometry.hidden * geometry.intermediate
        size, working = _BYTES_A_WEIGHT.get(kind, (2, 6))[backward], _ORACLE_BYTES_A_WEIGHT[backward]
        if geometry.format != "bf16":  # codes, and at most a byte of scale for every 16
            size, working = (0.5 if "4" in geometry.format else 1) + 1 / 16, _ORACLE_BYTES_A_CODE
        tensors += geometry.experts // world * each * size
        tensors += min(geometry.experts * each, max(each, _ORACLE_WEIGHTS[device])) * working
    return Footprint(int(tensors), 64 * world * routes)  # every rank holds the whole world's routing
