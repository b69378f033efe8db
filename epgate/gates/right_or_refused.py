"""Is unusual input either right or refused? A wrong answer, a hang or a crash fails."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from epgate.gates import fields
from epgate.gates.batch import exact_batch, routes_of, sharp_batch
from epgate.gates.combine_flight import CombineFlight
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import Abandoned, RankContext
from epgate.gates.flight import Flight
from epgate.gates.round_trip import fly_unless_refused, gradients_if_any, new_flight
from epgate.gates.transport_flight import TransportFlight

TOKENS = 9  # enough that every rank sends and receives several rows, so that all see the same oddity


def _inside(tensor: Tensor, shape: tuple[int, ...], pick: Callable[[Tensor], Tensor]) -> Tensor:
    """The same values as a view of a larger tensor, whose other elements would be plausible but wrong."""
    view = pick(tensor.new_full(shape, 1 if tensor.is_floating_point() else 0))
    return view.copy_(tensor)


VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "column-major": lambda t: t.T.contiguous().T,
    "a slice of a wider tensor": lambda t: _inside(t, (len(t), t.shape[1] + 8), lambda b: b[:, 8:]),
    "at an odd offset in its storage": lambda t: _inside(t, (t.numel() + 1,), lambda b: b[1:].view(t.shape)),
}


def cases(setting: CaseBuilder) -> Iterator[Case]:
    transport, limits, geometry = setting.declared.kind == "transport", setting.declared.limits, setting.geometry
    ids = "expert_ids" if transport else "slot_to_row"
    sizes = {"max_tokens": TOKENS}
    for name in (*["x"] * transport, ids, "weights", "rows", *["grad"] * limits.backward):
        for view in VIEWS:
            yield setting.case(f"{name} {view}", sizes=sizes, odd="view", name=name, view=view)
    if limits.backward:
        yield setting.case("grad broadcast from one row", sizes=sizes, odd="broadcast", name="grad")
    yield setting.case(f"{ids} as int32", sizes=sizes, odd="int32", name=ids)
    if geometry.top_k > 1:
        yield setting.case("repeated ids", sizes=sizes, odd="repeated", name=ids)
        if transport and limits.backward:
            yield setting.case("repeated ids, backward", sizes=sizes, odd="repeated", name=ids, backward=True)
        many = {"max_tokens": setting.tokens(257), "hidden": setting.width(16)}
        yield setting.case("repeated ids among many tokens", sizes=many, odd="repeated", name=ids)
    if limits.inactive_slots:
        for value in (-2, -geometry.experts - 1):
            yield setting.case(f"an id of {value}", sizes=sizes, odd="negative", name=ids, value=value)
    for label, beyond in (("just past the last", 0), ("that wraps in 32 bits", 2**32)):
        yield setting.case(f"an id {label}", sizes=sizes, odd="past", name=ids, beyond=beyond)
    for tokens in (TOKENS + 1, 8 * TOKENS):
        yield setting.case(
            f"{tokens} tokens, with max_tokens {TOKENS}", sizes=sizes, odd="many", name="", tokens=tokens
        )


def run(trial: RankContext) -> None:
    odd, scene = trial.params["odd"], trial.scene
    if odd == "many":
        larger = replace(trial.geometry, max_tokens=trial.params["tokens"])
        scene = replace(scene, case=replace(scene.case, geometry=larger))
    routes = routes_of(scene)
    if odd == "repeated":
        routes.ids[::2, -1] = routes.ids[::2, 0]
        routes.ids[1::4] = routes.ids[1::4, :1]
    elif odd == "negative":
        routes.ids[::2, 0] = -1
    # A repeated id's rows hold the same values, which would turn a lone term into several.
    free = odd == "repeated" and trial.declared.reduction == "any_order"
    batch = (exact_batch if free else sharp_batch)(scene, routes)
    if trial.params.get("backward"):  # an expert cannot tell those rows apart, so they must be due the same gradient
        batch = replace(batch, weights=batch.weights[:, :1].expand_as(batch.weights).contiguous())
    if odd == "broadcast":
        batch = replace(batch, grad=fields.table(batch.grad(routes.counts[:1], routes.counts[:1])[:, None]))
    wants = gradients_if_any(trial) if odd in ("view", "broadcast", "int32") or trial.params.get("backward") else ()
    flight = new_flight(trial, trial.open(), batch, wants)
    flight.present = lambda name, tensor: _odd(flight, tensor) if name == trial.params["name"] else tensor
    if odd != "past":
        fly_unless_refused(flight)
    elif isinstance(flight, TransportFlight):  # no answer is right
        if not trial.refuses("dispatch", trial.case.label, flight.subject.dispatch, **flight.dispatch_inputs()):
            raise Abandoned
    else:
        flight.dispatch()
        function, inputs = flight.combine_call()
        trial.refuses("combine", trial.case.label, function, **inputs)


def _odd(flight: Flight, tensor: Tensor) -> Tensor:
    params = flight.trial.params
    match params["odd"]:
        case "view":
            return VIEWS[params["view"]](tensor)
        case "broadcast":
            return tensor[:1].expand_as(tensor)
        case "int32":
            return tensor.int()
        case "negative":  # right means inactive
            return tensor.masked_fill(tensor < 0, params["value"])
        case "past":
            end = len(flight.rows) if isinstance(flight, CombineFlight) else flight.trial.geometry.experts
            tensor = tensor.clone()
            tensor[-1, -1] = tensor[-1, -1] + params["beyond"] if params["beyond"] else end
        case "repeated" if isinstance(flight, CombineFlight):  # one row serves two slots
            tensor = torch.cat([tensor[:, :-1], tensor[:, -1:].where(_last_differs(flight), tensor[:, :1])], dim=1)
            flight.slot_to_row = tensor
    return tensor


def _last_differs(flight: Flight) -> Tensor:
    return torch.from_numpy(flight.ids[:, -1:] != flight.ids[:, :1]).to(flight.trial.device)
