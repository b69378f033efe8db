"""Is unusual input either right or refused? A wrong answer, a hang or a crash fails."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates.common.shapes import require_refusal, require_usable
from epgate.gates.core.call import Call
from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance, batch_of, driver_of, run_case
from epgate.gates.inputs import rows
from epgate.gates.inputs.batch import Batch
from epgate.gates.inputs.routing import routes_of
from epgate.gates.inputs.scripted import junk_weights
from epgate.gates.inputs.views import VIEWS


def cases(builder: CaseBuilder) -> Iterator[Case]:
    driver, limits = driver_of(builder.declared.kind), builder.declared.limits
    sizes = {**builder.geometry.sizes, **driver.sizes("right-or-refused", builder)}
    trains = limits.backward and bool(driver.differentiable)

    def case(label: str, odd: str, name: str = "", wants: bool = True, **params: Any) -> Case:
        return builder.case(label, sizes=params.pop("sizes", sizes), odd=odd, name=name, wants=wants, **params)

    for name, role in {**driver.arguments_of(builder.geometry), **({"grad": "rows"} if trains else {})}.items():
        for view in VIEWS:
            if role in ("stack", "accumulator") or "innermost" not in view:
                yield case(f"{name} {view}", "view", name, view=view)
        if role in ("ids", "offsets"):
            yield case(f"{name} as {'int32' if role == 'ids' else 'int64'}", "other integer", name)
        if role == "weights" or name == "grad":
            yield case(f"{name} broadcast from one row", "broadcast", name)
    if trains:
        yield case("grad broadcast from one element", "constant", "grad")
    yield from driver.own_cases("right-or-refused", builder)
    for tokens in (sizes["max_tokens"] + 1, 8 * sizes["max_tokens"]):
        yield case(f"{tokens} tokens, with max_tokens {sizes['max_tokens']}", "many", tokens=tokens)

    ids = next((name for name, role in driver.arguments.items() if role == "ids"), None)
    if ids and sizes["top_k"] > 1:
        yield case("repeated ids", "repeated", wants=False, values="repeated ids")
        if trains and builder.declared.kind != "combine":
            yield case("repeated ids, backward", "repeated", values="repeated ids")
        # Some kernels sort differently past a few hundred tokens.
        many = {**sizes, "max_tokens": builder.tokens(300), "hidden": builder.width(16)}
        yield case("repeated ids among many tokens", "repeated", wants=False, values="repeated ids", sizes=many)
    # Last, since on a GPU a stray index ends the process.
    if ids and limits.inactive_slots:
        yield case("NaN and infinite weights on inactive slots", "junk", wants=False)
    if ids and (limits.inactive_slots or driver.has_experts):
        for value in (-2, -sizes["experts"] - 1):
            yield case(f"an id of {value}", "negative", ids, value=value)
    for label, beyond in (("just past the last", 0), ("a little past the last", 3), ("that wraps in 32 bits", 2**32)):
        if ids:
            yield case(f"an id {label}", "past", ids, beyond=beyond)


def _batch(spec: InputSpec, stray_is_inactive: bool) -> Batch:
    odd, name = spec.case.params["odd"], spec.case.params["name"]
    routes = routes_of(spec.resized(max_tokens=spec.case.params["tokens"]) if odd == "many" else spec)
    if odd == "repeated":
        routes.ids[::2, -1] = routes.ids[::2, 0]
        routes.ids[1::4] = routes.ids[1::4, :1]
    elif odd in ("negative", "junk") or (odd == "past" and stray_is_inactive):
        routes.ids[1::3, -1] = routes.ids[routes.counts.cumsum() - 1, 0] = -1  # each rank has one
    batch = batch_of(spec, routes=routes)
    if odd == "junk":
        return replace(batch, weights=junk_weights(batch, torch.from_numpy(routes.ids < 0)))
    if odd == "broadcast" and name == "weights":
        return replace(batch, weights=batch.weights[:1].expand_as(batch.weights).contiguous())
    if odd == "broadcast":
        return replace(batch, grad=rows.renumbered(batch.grad, np.zeros(len(routes.ids), np.int64)))
    return batch.with_constant_gradient(spec.geometry.hidden) if odd == "constant" else batch


def _odd(call: Call[Any], tensor: Tensor) -> Tensor:
    params = call.context.params
    match params["odd"]:
        case "view":
            return VIEWS[params["view"]](tensor)
        case "broadcast":
            return tensor[:1].clone().expand_as(tensor).detach()
        case "constant":
            return tensor[:1, :1].clone().expand_as(tensor)
        case "other integer":
            return tensor.int() if tensor.dtype == torch.int64 else tensor.long()
        case "negative":  # right means inactive
            return tensor.masked_fill(tensor < 0, params["value"])
    wraps = params["beyond"] == 2**32
    stray = params["beyond"] + (1 if wraps else call.first_stray_id)
    if call.instance.driver.skips_stray_ids:
        return tensor.masked_fill(tensor < 0, stray)
    tensor[-1, -1] = tensor[-1, -1] + 2**32 if wraps else stray
    return tensor


def batches(spec: InputSpec) -> Iterator[Batch]:
    if "odd" in spec.case.params:
        yield _batch(spec, driver_of(spec.declared.kind).skips_stray_ids)


def run(context: RankContext) -> None:
    if "odd" in context.params:
        run_on(context, next(batches(context.spec)))
    else:
        run_case(context)


def run_on(context: RankContext, batch: Batch) -> None:
    instance, params = Instance(context), context.params
    driver, call = instance.driver, instance.call(batch, params.get("wants", False))
    call.present = lambda name, tensor: _odd(call, tensor) if name == params["name"] else tensor
    call.inspect = False
    if params["odd"] == "past" and not driver.skips_stray_ids:  # no answer is right
        require_refusal(call, params["name"])
    elif params["name"] == "grad" and driver.takes_any_gradient:
        call.run()
    else:
        with context.right_or_refused(context.case.label) as refusals:
            call.run()
        if refusals and refusals[0].stage != "backward":
            require_usable(instance, refusals[0])
        elif not refusals and params["odd"] == "view":  # what it prepared for that layout must not serve another
            context.check.step += 1
            instance.call(call.offered, params.get("wants", False)).run()
