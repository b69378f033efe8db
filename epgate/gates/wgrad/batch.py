"""The rows of one microbatch of a weight gradient: one for each route, sorted by expert."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from epgate.gates.core.case import InputSpec
from epgate.gates.core.check import NAN
from epgate.gates.inputs import rows
from epgate.gates.inputs.batch import Batch
from epgate.gates.inputs.routing import Routes, covering_routes
from epgate.gates.wgrad.accumulator import ROOM, START

MICROBATCHES = 3  # that may be added into one buffer exactly
SCALES = {"large values": 2.0**30, "small values": 2.0**-45}  # of each factor: far outside FP16 and FP8


@dataclass(frozen=True, kw_only=True)
class WgradBatch(Batch):
    """By token and slot, `x` gives a route's activations [I] and `grad` the gradient of its output [H]."""

    unit: float = 1.0  # of the buffer's starting values
    exact: bool = True  # every FP32 sum of it is exact, in any order
    tail: tuple[int, float] = (0, NAN)  # rows past the last offset, and their value


def whole_batch(spec: InputSpec, routes: Routes, scale: float = 1.0) -> WgradBatch:
    """Whole numbers times `scale`, none zero, as large as can be added exactly.

    With few rows both factors use all 8 bits. With more, they take turns by seed.
    """
    geometry = spec.geometry
    product = ROOM // (MICROBATCHES * int(routes.rows_by_expert(geometry.experts).max(initial=1)))
    larger = min(max(product, 1), 255)
    of_grad, of_act = [larger, min(max(product // larger, 1), 255)][:: 1 if spec.seed % 2 else -1]
    return WgradBatch(
        routes=routes,
        weights=torch.ones(routes.ids.shape),
        x=rows.integers(2 * spec.seed, geometry.intermediate, of_act, scale),
        grad=rows.integers(2 * spec.seed + 1, geometry.hidden, of_grad, scale),
        unit=scale**2,
    )


def ordinary_batch(spec: InputSpec, routes: Routes) -> WgradBatch:
    """Normal values. Rows differ in scale, so that another order of summation gives other bits."""
    scales = torch.from_numpy(np.exp2(np.random.default_rng([spec.seed, 21]).uniform(-3, 3, (2, 251))))
    widths = spec.geometry.intermediate, spec.geometry.hidden
    x, grad = (rows.scaled(rows.normal(2 * spec.seed + n, widths[n]), scales[n]) for n in range(2))
    # A buffer then starts at about the size of what is added to it.
    return WgradBatch(routes=routes, weights=torch.ones(routes.ids.shape), x=x, grad=grad, unit=1 / START, exact=False)


def sensitive_batch(spec: InputSpec, routes: Routes) -> WgradBatch:
    """Half the rows are one expert's, which is enough for a kernel to split the sum."""
    ids = np.random.default_rng([spec.seed, 22]).geometric(0.5, routes.ids.shape) - 1
    return ordinary_batch(spec, replace(routes, ids=np.minimum(ids, spec.geometry.experts - 1)))


def scaled_where(source: rows.Rows, hit: np.ndarray, factor: float) -> rows.Rows:
    """The rows of the routes that are `hit` [G,K], times `factor`."""
    factors = rows.table(torch.from_numpy(np.where(hit, factor, 1.0))[:, :, None])
    return lambda tokens, slots: source(tokens, slots) * factors(tokens, slots)


def _poisoned(name: str, spec: InputSpec, routes: Routes) -> WgradBatch:
    """Every third expert, the first included: its neighbours' tiles overlap its rows, and padding copies row 0."""
    batch = whole_batch(spec, routes)
    poisoned = scaled_where(getattr(batch, name), routes.ids % 3 == 0, NAN)
    return replace(batch, x=poisoned) if name == "x" else replace(batch, grad=poisoned)


def _padded(spec: InputSpec, routes: Routes) -> WgradBatch:
    """What lies past the last offset is no expert's, whether the last one has rows or not."""
    params, last, ids = spec.case.params, spec.geometry.experts - 1, routes.ids
    ids[::2] = ids[ids == last] = -1
    ids[: params["last_rows"], 0] = last
    return replace(whole_batch(spec, routes), tail=(params["tail"], NAN if params["tail"] > 1 else 1.0))


VALUES: dict[str, Callable[[InputSpec, Routes], WgradBatch]] = {
    "exact": whole_batch,
    "sensitive": sensitive_batch,
    "ordinary": ordinary_batch,
    "every weight": lambda spec, routes: whole_batch(spec, covering_routes(spec)),
    "NaN in grad_rows": partial(_poisoned, "grad"),
    "NaN in act_rows": partial(_poisoned, "x"),
    "padded": _padded,
    **{name: partial(whole_batch, scale=scale) for name, scale in SCALES.items()},
}
