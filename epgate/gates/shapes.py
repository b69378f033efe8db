"""Are transposed and otherwise wrong shapes and dtypes refused, with the inputs unchanged?"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from epgate.gates.batch import sharp_batch
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import Abandoned, RankContext
from epgate.gates.round_trip import fly, new_flight
from epgate.gates.transport_flight import TransportFlight

WRONGS: dict[str, Callable[[Tensor], Tensor]] = {
    # A square matrix has no wrong transpose, and how many rows a rank receives is not ours to choose.
    "transposed": lambda t: t.T.contiguous() if t.shape[0] != t.shape[1] else t.flatten(),
    "flattened": lambda t: t.flatten(),
    "with a third axis": lambda t: t[:, :, None],
    "one row too long": lambda t: torch.cat([t, t.new_zeros(1, t.shape[1])]),
    "one row short": lambda t: t[:-1].clone(),
    "twice as wide": lambda t: t.repeat(1, 2),
    "one column short": lambda t: t[:, :-1].contiguous(),
    "as FP32": lambda t: t.float(),
    "as FP16": lambda t: t.half(),
    "as BF16": lambda t: t.bfloat16(),
    "as FP64": lambda t: t.double(),
}
_OF_IDS = ("transposed", "flattened", "one row short", "one column short", "as FP32")
_OF_WEIGHTS = ("transposed", "flattened", "one row short", "one column short", "as BF16", "as FP64")
_OF_ROWS = ("transposed", "flattened", "twice as wide", "one column short", "as FP32", "as FP16")
_ASKED = {
    "transport": {
        "x": (*_OF_ROWS, "with a third axis", "one row short"),
        "expert_ids": _OF_IDS,
        "weights": _OF_WEIGHTS,
        "expert_ids and weights": ("transposed",),
        "rows": ("transposed", "one row too long", "twice as wide", "as FP32"),
    },
    "combine": {"rows": (*_OF_ROWS, "with a third axis"), "slot_to_row": _OF_IDS, "weights": _OF_WEIGHTS},
}


def cases(setting: CaseBuilder) -> Iterator[Case]:
    geometry = setting.geometry
    sizes = {"max_tokens": next(n for n in (5, 6, 7) if n not in (geometry.hidden, geometry.top_k))}
    for names, wrongs in _ASKED[setting.declared.kind].items():
        for wrong in wrongs:
            yield setting.case(f"{names} {wrong}", sizes=sizes, names=names.split(" and "), wrong=wrong)


def run(trial: RankContext) -> None:
    names, wrong = trial.params["names"], trial.params["wrong"]
    subject, batch = trial.open(), sharp_batch(trial.scene)
    flight = new_flight(trial, subject, batch)
    flight.present = lambda name, tensor: WRONGS[wrong](tensor) if name in names else tensor
    if isinstance(flight, TransportFlight) and "rows" not in names:
        if not trial.refuses("dispatch", trial.case.label, subject.dispatch, **flight.dispatch_inputs()):
            raise Abandoned
        if wrong == "transposed":  # and a refusal leaves the instance fit for use
            fly(new_flight(trial, subject, batch))
        return
    flight.dispatch()
    function, inputs = flight.combine_call()
    if not trial.refuses("combine", trial.case.label, function, **inputs):
        raise Abandoned
