"""What a geometry's format means for the tensors that a subject is given, and for the oracle."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.chunks import CHUNK, Ints, moved
from epgate.gates.core.driver import Role
from epgate.gates.experts.batch import ExpertBatch
from epgate.gates.experts.form import halves, shapes
from epgate.gates.quantised.encoding import Encoding, Values
from epgate.oracles.experts import EXPERT_WEIGHTS
from epgate.oracles.formats import QUANTISED_FORMATS
from epgate.oracles.formats.elements import Element
from epgate.oracles.formats.layout import Stored
from epgate.oracles.quantised import Freedom
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry

OBLONG_GRIDS = 384, 128  # H and I at which no weight and no grid of scales is square, in any format
_KEYWORDS = ("w_gate_up", "s_gate_up", "g_gate_up"), ("w_down", "s_down", "g_down")  # as the fields of `Stored`


def quantises_activations(geometry: Geometry) -> bool:
    return geometry.format != "bf16" and QUANTISED_FORMATS[geometry.format].activation_group is not None


def freedom_of(geometry: Geometry, declared: Declaration, exact_weights: bool = True) -> Freedom | None:
    if geometry.format == "bf16":
        return None
    group = QUANTISED_FORMATS[geometry.format].activation_group
    return Freedom(group, declared.limits.promotion_interval or None, exact_weights)


def stack_types(geometry: Geometry) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of one expert's weights, biases and scales."""
    found = {name: (shape, torch.bfloat16) for name, shape in shapes(geometry).items()}
    if format := QUANTISED_FORMATS.get(geometry.format):
        scale = format.scale.dtype if isinstance(format.scale, Element) else format.scale
        for (codes, scales, global_scales), parts in zip(_KEYWORDS, ((halves(geometry),), ()), strict=True):
            rows, columns = found[codes][0]
            found[codes] = (rows, columns // format.element.per_word), format.element.dtype
            found[scales] = format.grid(rows, columns), scale
            if format.global_scale:
                found[global_scales] = parts, torch.float32
    return found


def scale_roles(geometry: Geometry) -> dict[str, Role]:
    roles: dict[str, Role] = {"s_gate_up": "scales", "s_down": "scales", "g_gate_up": "bias", "g_down": "bias"}
    return {name: role for name, role in roles.items() if name in stack_types(geometry)}


def _stored(batch: ExpertBatch, geometry: Geometry, some: Ints, device: torch.device) -> list[Stored]:
    if 3 * geometry.experts * geometry.hidden * geometry.intermediate > CHUNK["cpu"]:
        return list(batch.encoding(batch.experts, geometry, some, device))
    at = moved(some, device)
    return [
        Stored(codes.index_select(0, at), scales.index_select(0, at), None if factors is None else factors[at])
        for codes, scales, factors in _all_stored(batch.encoding, batch.experts, geometry, device)
    ]


@lru_cache(2)
def _all_stored(encoding: Encoding, values: Values, geometry: Geometry, device: torch.device) -> tuple[Stored, Stored]:
    """A small model is stored once for its call, its oracle and the calls that follow on the same weights."""
    return encoding(values, geometry, np.arange(geometry.experts), device)


def weights_as_given(batch: ExpertBatch, geometry: Geometry, some: Ints, device: torch.device) -> dict[str, Tensor]:
    """These experts' weights, with their scales if they have any, by the names of the subject's arguments."""
    if geometry.format == "bf16":
        return dict(zip(EXPERT_WEIGHTS, batch.experts(some, device), strict=True))
    return {
        name: tensor
        for names, stored in zip(_KEYWORDS, _stored(batch, geometry, some, device), strict=True)
        for name, tensor in zip(names, stored, strict=True)
        if tensor is not None
    }


def decoded(batch: ExpertBatch, geometry: Geometry, some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
    """The FP64 values of these experts' weights as they are stored."""
    format, (gate_up, down) = QUANTISED_FORMATS[geometry.format], _stored(batch, geometry, some, device)
    return format.decode(gate_up), format.decode(down)
