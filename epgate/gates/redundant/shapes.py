"""Are transposed and otherwise wrong inputs refused, and left unchanged?"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.redundant.flights import Whole, forward
from epgate.gates.redundant.inputs import sized, wired, wired_batch
from epgate.gates.redundant.loaded import Loaded

SPOILERS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "x transposed": ("x", lambda x: x.T.contiguous()),
    "x of half the width": ("x", lambda x: x[:, : x.shape[1] // 2].contiguous()),
    "x in FP16": ("x", Tensor.half),
    "x one token short": ("x", lambda x: x[1:]),
    "expert_ids transposed": ("expert_ids", lambda ids: ids.T.contiguous()),
    "expert_ids in FP32": ("expert_ids", Tensor.float),
    "weights transposed": ("weights", lambda weights: weights.T.contiguous()),
    "weights in int32": ("weights", lambda weights: weights.to(torch.int32)),
}


def cases(setting: CaseBuilder) -> Iterator[Case]:
    # A square input would hide its transpose.
    geometry = setting.geometry
    tokens = next(count for count in (5, 6, 7) if count not in (geometry.hidden, geometry.top_k))
    yield sized(setting, "wrong inputs", sizes={"max_tokens": tokens})


def run(trial: RankContext) -> None:
    experts = wired(trial.scene)
    loaded = Loaded(trial, trial.open(), experts.weights)
    flight = Whole(loaded, wired_batch(trial.scene, experts))
    for what, (name, spoil) in SPOILERS.items():
        inputs = flight.inputs()
        trial.refuses(
            "dispatch", what, partial(forward, loaded.subject, loaded.layer), **{**inputs, name: spoil(inputs[name])}
        )
    flight.combine()  # a refusal leaves the instance usable
