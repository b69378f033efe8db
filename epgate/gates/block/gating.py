"""Tokens and router weights on which no sound block can be in doubt about the routing.

Each token holds a 1 in one marker column and 0 in the others, and the router's weight there is that token's row of
logits. All other columns come in pairs whose products cancel exactly. So every weight counts, and yet every order of
summation gives the same logits, which BF16 holds.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.case import InputSpec
from epgate.gates.core.check import NotMeasured
from epgate.gates.core.chunks import Ints
from epgate.gates.inputs import rows
from epgate.gates.inputs.routing import Routes
from epgate.gates.quantised.stacks import quantises_activations
from epgate.gates.router.batch import typical_score
from epgate.oracles.router import Precision, Router
from epgate.subjects.protocols import Geometry, RouterForm

IN_BF16 = Precision(bf16=1)  # transformers rounds DeepSeek-V4's scores, and each later step
_STEP = 1 / 8  # of the logits
_ROUNDS, _DRAWS = 8, 6  # the search for logits: rounds, and draws for each marker in a round


@dataclass(frozen=True)
class Gating:
    """What turns a token into experts and weights. All but the FP32 `bias` are BF16."""

    recipe: RouterForm
    weight: Tensor  # [E,H]
    bias: Tensor | None = None  # [E], and so are the rest
    logit_bias: Tensor | None = None
    expert_scale: Tensor | None = None

    def reversed(self) -> "Gating":
        """With the experts in the opposite order, which leaves groups whole and the routing as certain."""
        tensors = {name: value.flip(0) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return Gating(self.recipe, **tensors)


def markers_for(geometry: Geometry) -> int:
    """The most unlike routings that one batch can hold."""
    return max(1, geometry.hidden // 4)


class Columns:
    """Which columns are markers, and which are pairs."""

    def __init__(self, spec: InputSpec, tokens: int) -> None:
        self.hidden, self.rng = spec.geometry.hidden, np.random.default_rng([spec.seed, 31])
        count, order = min(max(tokens, 1), markers_for(spec.geometry)), self.rng.permutation(self.hidden)
        self.markers, pairs = order[:count], (self.hidden - count) // 2
        self._first, self._second = order[count : count + pairs], order[count + pairs : count + 2 * pairs]
        source, number = np.arange(self.hidden), np.full(self.hidden, -1)
        source[self._second], number[self.markers] = self._first, np.arange(count)
        self._source, self._number = (rows.anywhere(torch.from_numpy(table)) for table in (source, number))
        # Powers of two alone are quantised without loss, which keeps the bounds of FP8 experts tight.
        values = (
            [-2, -1, -0.5, 0.5, 1, 2] if quantises_activations(spec.geometry) else [-1.5, -1, -0.5, 0.5, 0.75, 1, 1.5]
        )
        self._values = rows.picked(spec.seed + 5, self.hidden, torch.tensor(values))

    def marks(self, tokens: Tensor, slots: Tensor) -> Tensor:
        return (self._number(tokens.device) == (tokens % len(self.markers))[:, None]).bfloat16()

    def x(self, tokens: Tensor, slots: Tensor) -> Tensor:
        number, marks = self._number(tokens.device), self.marks(tokens, slots)
        return marks.where(number >= 0, self._values(tokens, slots).index_select(1, self._source(tokens.device)))

    def weight(self, logits: Tensor) -> Tensor:
        """[E,H] that gives these logits [markers,E]."""
        weight = torch.zeros(logits.shape[1], self.hidden)
        noise = torch.from_numpy(
            self.rng.choice(np.array([-2, -1, 1, 2], np.float32) * _STEP, (len(weight), len(self._first)))
        )
        weight[:, self._first], weight[:, self._second], weight[:, self.markers] = noise, -noise, logits.T.float()
        return weight.bfloat16()

    def levels(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.from_numpy(self.rng.integers(round(low / _STEP), round(high / _STEP) + 1, shape) * _STEP)


def ordinary_gating(geometry: Geometry, columns: Columns, routes: Routes) -> Gating:
    """Follows the routes as far as the recipe's groups and bias allow."""
    count, experts, bias = len(columns.markers), geometry.experts, None
    targets = routes.ids[:count].clip(0) if len(routes.ids) else np.arange(geometry.top_k)[None]
    if geometry.router.bias:
        bias = (columns.levels(-1, 1, experts) * typical_score(geometry) / 4).float()
    logits, found = torch.zeros(count, experts, dtype=torch.float64), torch.zeros(count, dtype=torch.bool)
    for attempt in range(_ROUNDS):
        markers = (~found).nonzero().flatten().repeat(_DRAWS)
        wanted = targets[markers.numpy()]
        drawn = _draw(columns, wanted, np.unique(targets), experts)
        oracle = Router(geometry.router, drawn, bias, IN_BF16)
        ids = oracle.choice(geometry.top_k)
        good = oracle.is_certain(ids)
        if attempt == 0:
            good &= (ids.sort(dim=1).values == torch.from_numpy(np.sort(wanted))).all(dim=1)
        for draw in good.view(_DRAWS, -1).int().argmax(dim=0) * (len(good) // _DRAWS) + torch.arange(
            len(good) // _DRAWS
        ):
            logits[markers[draw]], found[markers[draw]] = drawn[draw], good[draw]
        if found.all():
            break
    if not found.any():
        raise NotMeasured("no logits were found on which this recipe's choice is beyond doubt")
    logits[~found] = logits[found][0]
    return _gating(geometry, columns, logits, bias)


def _draw(columns: Columns, targets: Ints, busy: Ints, experts: int) -> Tensor:
    """High logits for the targets and low ones for the rest, but for a rival that groups or a bias may let in."""
    logits = columns.levels(-2.5, -0.5, len(targets), experts)
    rivals = torch.from_numpy(columns.rng.choice(busy, (len(targets), 1)))
    logits.scatter_(1, rivals, columns.levels(-0.5, 3, len(targets), 1))
    return logits.scatter_(1, torch.from_numpy(targets), columns.levels(0.25, 2.5, *targets.shape))


def close_biases(geometry: Geometry, columns: Columns, routes: Routes) -> Gating:
    """Biases near 7 that only FP32 tells apart. A token's scores are all equal, however they are rounded."""
    logits = columns.levels(-1, 1, len(columns.markers), 1).expand(-1, geometry.experts)
    for _ in range(_ROUNDS * _DRAWS):
        bias = torch.from_numpy(7 + columns.rng.permutation(geometry.experts) * 2.0**-14).float()
        oracle = Router(geometry.router, logits, bias, Precision())
        if oracle.is_certain(oracle.choice(geometry.top_k)).all():
            return _gating(geometry, columns, logits, bias)
    raise NotMeasured("no close biases were found on which this recipe's choice is beyond doubt")


def shared_gating(columns: Columns) -> Gating:
    """The shared expert's gate is a router with one expert."""
    weight = columns.weight(columns.levels(-2, 2, len(columns.markers), 1))
    return Gating(RouterForm("topk-sigmoid", renormalise=False), weight)


def _gating(geometry: Geometry, columns: Columns, logits: Tensor, bias: Tensor | None) -> Gating:
    recipe = geometry.router
    shift = columns.levels(-1, 1, geometry.experts) * recipe.linear_bias
    gating = Gating(recipe, columns.weight(logits - shift), bias, shift.bfloat16() if recipe.linear_bias else None)
    scale = columns.levels(0.5, 2, geometry.experts).bfloat16()
    return replace(gating, expert_scale=scale) if recipe.expert_scale else gating
