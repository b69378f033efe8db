"""Experts on stacked weights in FP64, and how far from that a sound layer may be, element by element.

A sound layer sums each GEMM in FP32 or better, in any order, and may truncate there as tensor cores do. All else
may be rounded to BF16: products, GEMM results, each step of the activation, routing weights, and the running sums
over a token's slots and over an expert's rows. Routing weights may be applied before or after the down projection,
or where they weigh the input, before or after the first. A bias may be added anywhere in its sum.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from epgate.oracles.activations.formula import Formula
from epgate.oracles.activations.swiglu import swiglu
from epgate.oracles.bounds import growth
from epgate.oracles.interval import SATURATED as SATURATED
from epgate.oracles.interval import Interval
from epgate.oracles.quantised import Freedom, expert_output

# The results, by name: the output, and the gradient of each input.
OUT = "out"
EXPERT_WEIGHTS = ("w_gate_up", "w_down")
BIASES = ("b_gate_up", "b_down")
BY_EXPERT = (*EXPERT_WEIGHTS, *BIASES)
DIFFERENTIABLE = ("x", "weights", *EXPERT_WEIGHTS)

ByToken = Callable[[Tensor], Tensor]  # token numbers [n] -> their rows [n,H]
# Expert ids [n] -> weights [n,2I,H], gate half first, and [n,H,I]; or biases [n,2I] and [n,H]. With no gate, 2I is I.
ExpertWeights = Callable[[Tensor], tuple[Tensor, Tensor]]
_FEWEST_ROWS = 256  # at a time, so that a pass over an expert's weights serves many

WHOLE = 256  # BF16 holds every whole number up to this
SWIGLU = swiglu()

# BF16 roundings that one term can meet, besides those of the sum over slots or rows.
_GEMM = 2  # the product, and the result
_WEIGHT = 2  # narrowing a routing weight, and multiplying by it
_FORWARD = 1 + _WEIGHT + _GEMM  # from the gate curve's result to the output
_BACKWARD = _WEIGHT + _GEMM + 2 + _GEMM + 1  # from the output's gradient, through two products, to gate plus up


def _moved(values: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the device."""
    return values if device.type == "cpu" else values.pin_memory().to(device, non_blocking=True)


def _growth(roundings: Tensor | int) -> Tensor:
    """`growth` in BF16, for a number of roundings that varies by element."""
    return (1 + growth(bf16=1)) ** torch.as_tensor(roundings).double().clamp(max=2**14) - 1


class ExpertPass:
    """One pass, with gradients written out by hand for the output gradient `grad`.

    Each method gives one result for the tokens `among`, or for a weight's gradient the experts `among`; by default
    all. It works through the routes a few experts at a time, with about `chunks` elements of rows and of
    weights, so neither need exist whole. `ids` and `weights` [G,K] and `among` are on the CPU. With `on_input` a
    routing weight multiplies the expert's input, and not its output. With a `freedom` the weights are the values of
    quantised ones, and only the output has a slack.
    """

    def __init__(
        self,
        x: ByToken,
        ids: Tensor,
        weights: Tensor,
        experts: ExpertWeights,
        grad: ByToken,
        sizes: tuple[int, int, int],
        device: torch.device,
        chunks: tuple[int, int],
        *,
        formula: Formula = SWIGLU,
        biases: ExpertWeights | None = None,
        on_input: bool = False,
        freedom: Freedom | None = None,
    ) -> None:
        self._formula, self._biases, self._on_input, self._freedom = formula, biases, on_input, freedom
        self._x, self._ids, self._weights, self._experts, self._grad = x, ids, weights, experts, grad
        (self._count, self._hidden, self._inner), self._device, self._chunks = sizes, device, chunks
        self._last: tuple[Tensor, _Routes] | None = None

    @classmethod
    def of(
        cls,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        grad: Tensor,
        *,
        formula: Formula = SWIGLU,
        biases: Sequence[Tensor] = (),
        on_input: bool = False,
    ) -> "ExpertPass":
        """For whole tensors on the CPU."""
        experts, hidden, inner = down.shape
        return cls(
            x.__getitem__,
            ids,
            weights,
            lambda some: (gate_up[some], down[some]),
            grad.__getitem__,
            (experts, hidden, inner),
            x.device,
            (2**20, 2**20),
            formula=formula,
            biases=(lambda some: (biases[0][some], biases[1][some])) if biases else None,
            on_input=on_input,
        )

    def exact(self, name: str, among: Tensor | None = None) -> Tensor:
        return self._total(name, among, lambda routes: routes.exact(name))

    def size(self, name: str, among: Tensor | None = None) -> Tensor:
        """The same sums over their terms' magnitudes, taking the activations as given."""
        return self._total(name, among, lambda routes: routes.size(name))

    def slack(self, name: str, among: Tensor | None = None, rows: Tensor | None = None) -> Tensor:
        """For any finite input that does not underflow. `rows` [E] counts each expert's over all microbatches."""
        if self._freedom:
            return self._total(OUT, among, partial(self._quantised_slack, self._freedom))
        counts = self.rows if rows is None else rows
        return self._total(name, among, lambda routes: routes.slack(name, self._ids.shape[1], counts))

    @cached_property
    def rows(self) -> Tensor:
        return torch.bincount(self._ids[self._ids >= 0], minlength=self._count)

    @cached_property
    def _additions(self) -> Tensor:
        """[G+1]: the roundings in each token's sum over slots. An expert's bias outlives a zero on its input."""
        live = (self._ids >= 0) & ((self._weights != 0) | (self._on_input and self._biases is not None))
        return torch.nn.functional.pad((live.sum(dim=1) - 1).clamp(min=0), (0, 1))

    def _quantised_slack(self, freedom: Freedom, routes: "_Routes") -> Tensor:
        weights = routes.gate_up, routes.down
        out = expert_output(routes.x, routes.share, weights, routes.biases, self._formula, self._on_input, freedom)
        additions = self._additions[routes.route // self._ids.shape[1]]
        return out.slack + out.largest * _moved(_growth(additions), self._device)[:, :, None]

    def _total(self, name: str, among: Tensor | None, measure: Callable[["_Routes"], Tensor]) -> Tensor:
        (tokens, slots), by_expert, device = self._ids.shape, name in BY_EXPERT, self._device
        among = torch.arange(self._count if by_expert else tokens) if among is None else among
        # One more entry takes the padding.
        place = torch.full(((self._count if by_expert else tokens) + 1,), len(among))
        place[among] = torch.arange(len(among))
        if by_expert:
            chosen = (place[self._ids.flatten()] < len(among)).nonzero().flatten()
            first = self._inner * (2 if self._formula.up else 1)
            shape: tuple[int, ...] = (self._hidden, self._inner) if name.endswith("down") else (first, self._hidden)
            shape = shape[: 1 if name in BIASES else 2]
            total = torch.zeros(len(among), *shape, dtype=torch.float64, device=device)
        else:
            chosen = (among[:, None] * slots + torch.arange(slots))[self._ids[among] >= 0]
            width = slots if name == "weights" else self._hidden
            total = torch.zeros(len(among) + 1, width, dtype=torch.float64, device=device)
        for routes in self._pieces(chosen):
            values = measure(routes)
            if by_expert:
                total.index_add_(0, _moved(place[routes.expert], device), values)
            elif name == "weights":
                at = place[routes.route // slots] * slots + routes.route % slots
                total.view(-1).index_add_(0, _moved(at.flatten(), device), values.flatten())
            else:
                total.index_add_(0, _moved(place[routes.route.flatten() // slots], device), values.flatten(0, 1))
        return total[: len(among)]

    def _pieces(self, chosen: Tensor) -> Iterator["_Routes"]:
        experts, order = self._ids.flatten()[chosen].sort(stable=True)
        busy, counts = experts.unique_consecutive(return_counts=True)
        together = max(1, self._chunks[1] // (3 * self._hidden * self._inner))
        most = max(_FEWEST_ROWS, self._chunks[0] // max(self._hidden, 2 * self._inner))
        groups = chosen[order].split([int(part.sum()) for part in counts.split(together)])
        for some, group in zip(busy.split(together), groups, strict=True) if len(chosen) else ():
            stacks = None
            for routes in group.split(most):
                # The results of a small pass share their one piece.
                if self._last is None or not torch.equal(self._last[0], routes):
                    self._last = None
                    stacks = stacks or self._experts(some)
                    self._last = routes, self._blocks(routes, some, *stacks)
                yield self._last[1]

    def _blocks(self, routes: Tensor, some: Tensor, gate_up: Tensor, down: Tensor) -> "_Routes":
        """These routes, sorted by expert, as blocks of one length, so that one batched product serves them all."""
        (tokens, slots), device = self._ids.shape, self._device
        local = torch.searchsorted(some, self._ids.flatten()[routes])
        counts = torch.bincount(local, minlength=len(some))
        length = min(int(counts.max()), 2 * len(routes) // int(counts.count_nonzero()))
        blocks = (counts + length - 1) // length
        owner = torch.repeat_interleave(blocks)
        shift = (blocks.cumsum(0) - blocks) * length - (counts.cumsum(0) - counts)
        # Padding names one more token, which is all zeros going in and is dropped coming out.
        route = torch.full((len(owner), length), tokens * slots)
        route.view(-1)[torch.arange(len(routes)) + shift[local]] = routes
        padding, real = _moved((route == tokens * slots), device)[:, :, None], route % (tokens * slots)
        token = _moved((real // slots).flatten(), device)

        def rows(source: ByToken) -> Tensor:
            return source(token).view(*route.shape, -1).masked_fill(padding, 0.0).double()

        if not (blocks == 1).all():
            gate_up, down = (stack.index_select(0, _moved(owner, device)) for stack in (gate_up, down))
        share = _moved(self._weights.flatten()[real], device).double()[:, :, None].masked_fill(padding, 0.0)
        biases = [bias.double()[_moved(owner, device), None] for bias in self._biases(some)] if self._biases else []
        grad = partial(rows, self._grad)
        return _Routes(
            route,
            some[owner],
            rows(self._x),
            share,
            gate_up.double(),
            down.double(),
            grad,
            self._formula,
            biases,
            self._on_input,
            padding,
        )


@dataclass
class _Routes:
    """B blocks of n routes, each block for one expert. Results are by route, or for a weight's gradient by block.

    Each result is linear in one factor that holds all the nonlinearity: the activation, or its two slopes. So the
    same products give a result, the sum of its terms' magnitudes, and a bound on its error.
    """

    route: Tensor  # [B,n]: token * K + slot
    expert: Tensor  # [B]
    x: Tensor  # [B,n,H]
    share: Tensor  # [B,n,1]
    gate_up: Tensor
    down: Tensor
    make_grad: Callable[[], Tensor]
    formula: Formula
    biases: list[Tensor]  # [B,1,2I] and [B,1,H], or none
    on_input: bool
    padding: Tensor  # [B,n,1]

    def __post_init__(self) -> None:
        first = self._input @ self.gate_up.mT
        self._halves = self._split(first + self.biases[0] if self.biases else first)

    def exact(self, name: str) -> Tensor:
        return self._linear(name, self._factor(name), 1.0, signed=True)

    def size(self, name: str) -> Tensor:
        return self._linear(name, self._factor(name).abs(), 1.0, signed=False)

    def slack(self, name: str, slots: int, rows: Tensor) -> Tensor:
        sloped = name in through_slopes(self.on_input)
        largest = self._product(self._computed, sloped, lambda part: part.largest)
        roundings = (_BACKWARD if sloped else _FORWARD) + _GEMM * (name == "weights") + bool(self.biases)
        error = _moved(_growth(roundings + _addends(name, slots, rows[self.expert])), self.x.device)
        sums = 2 * (sum(self.gate_up.shape[1:]) + int(rows.max()))  # a truncation costs two roundings
        most = (1 + error) * (1 + growth(fp32=sums))
        return self._linear(name, largest * most - self._factor(name).abs(), most - 1, signed=False)

    def _split(self, first: Tensor) -> Sequence[Tensor]:
        return first.chunk(2 if self.formula.up else 1, dim=2)

    def _factor(self, name: str) -> Tensor:
        return self._product(
            [Interval(half) for half in self._halves], name in through_slopes(self.on_input), lambda p: p.value
        )

    def _product(self, halves: Sequence[Interval], sloped: bool, of: Callable[[Interval], Tensor]) -> Tensor:
        """The activation, or its slope in each half."""
        gate, up = self.formula.gate, self.formula.up
        if up is None:
            return of((gate.slope if sloped else gate.value)(halves[0]))
        left, right = of(gate.value(halves[0])), of(up.value(halves[1]))
        if not sloped:
            return left * right
        return torch.cat([of(gate.slope(halves[0])) * right, left * of(up.slope(halves[1]))], dim=2)

    @cached_property
    def _input(self) -> Tensor:
        return self.x * self.share if self.on_input else self.x

    @cached_property
    def _grad(self) -> Tensor:
        return self.make_grad()

    @cached_property
    def _computed(self) -> list[Interval]:
        """The gate and up values, with how far a sound layer's may be from them."""
        size = self._input.abs() @ self.gate_up.abs().mT
        roundings = _GEMM + bool(self.biases) + _WEIGHT * self.on_input
        error = growth(bf16=roundings, fp32=2 * (self.x.shape[2] + bool(self.biases)))
        errors = self._split((size + self.biases[0].abs() if self.biases else size) * error)
        return [Interval(*pair) for pair in zip(self._halves, errors, strict=True)]

    def _linear(self, name: str, factor: Tensor, constant: Tensor | float, signed: bool) -> Tensor:
        """`constant` stands beside the factor as the activation that the down bias is the weight of."""
        f = torch.positive if signed else torch.abs
        # Padding is dropped by its share of 0.
        after = (~self.padding).double() if self.on_input else f(self.share)
        if name == OUT:
            out = (factor * after) @ f(self.down).mT
            return out + f(self.biases[1]) * after * constant if self.biases else out
        if name == "w_down":
            return f(self._grad).mT @ (factor * after)
        if name == "b_down":
            return (f(self._grad) * after * constant).sum(dim=1)
        d_act = f(self._grad) @ f(self.down)
        if name == "weights" and not self.on_input:
            total = (d_act * factor).sum(dim=2)
            return total + (f(self._grad) * f(self.biases[1]) * constant).sum(dim=2) if self.biases else total
        d_pre = (d_act * after).repeat(1, 1, len(self._halves)) * factor
        if name == "b_gate_up":
            return d_pre.sum(dim=1)
        if name == "w_gate_up":
            return d_pre.mT @ f(self._input)
        d_input = d_pre @ f(self.gate_up)
        if name == "weights":
            return (d_input * f(self.x)).sum(dim=2)
        return d_input * f(self.share) if self.on_input else d_input


def through_slopes(on_input: bool) -> tuple[str, ...]:
    """The results that the activation's slopes enter."""
    return ("x", "w_gate_up", "b_gate_up", *(["weights"] if on_input else []))


def whole_slack(name: str, size: Tensor, unit: Tensor | float, slots: int, rows: Tensor, more: int = 0) -> Tensor:
    """For a result of this `size`, whose every term is a whole multiple of `unit`. `rows` counts its experts'.

    Every gate and up value must lie where its curve is exact, and none be a rounded sum of opposite signs. Up to 256
    units nothing then needs more than 8 bits, so every program is exact. `more` are roundings that plain SwiGLU lacks.
    """
    # Both projections count here, and one more rounding covers all that FP32 loses in sums this short.
    error = _growth(2 * _GEMM + _BACKWARD + _addends(name, slots, rows) + 1 + more).to(size.device)
    return size * (size > WHOLE * unit) * (error[..., 0] if name in BIASES else error)


def _addends(name: str, slots: int, rows: Tensor) -> Tensor:
    """The length of the running sum that a result ends in: over an expert's rows, or over a token's slots."""
    return rows[:, None, None] if name in BY_EXPERT else torch.tensor(0 if name == "weights" else slots)


def weighted_sum_slack(products: Tensor, weights: Tensor, more: int = 0) -> Tensor:
    """[T,H], before the last rounding, for exact `products` [T,K,H] of known expert outputs and `weights` [T,K].

    `more` are the roundings that an expert's output may or may not have met.
    """
    narrowed = (weights.bfloat16() != weights).any(dim=1, keepdim=True)
    addends = (products != 0).sum(dim=1)
    # A lone product of two BF16 numbers is rounded once, and that is the last rounding.
    roundings = more + narrowed + torch.where(addends > 1, addends, 0)
    error = (1 + _growth(roundings)) * (1 + growth(fp32=products.shape[1] + 1)) - 1
    return products.abs().sum(dim=1) * error * (roundings > 0)
