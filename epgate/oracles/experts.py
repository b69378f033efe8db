"""SwiGLU experts on stacked weights in FP64, and how far from that a sound layer may be, element by element.

A sound layer sums each GEMM in FP32 or better, in any order, and may truncate there as tensor cores do. All else
may be rounded to BF16: products, GEMM results, each step of the activation, routing weights, and the running sums
over a token's slots and over an expert's rows. Routing weights may be applied before or after the down projection.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from epgate.oracles.bounds import growth

# The results, by name: the output, and the gradient of each input.
OUT = "out"
EXPERT_WEIGHTS = ("w_gate_up", "w_down")
DIFFERENTIABLE = ("x", "weights", *EXPERT_WEIGHTS)

ByToken = Callable[[Tensor], Tensor]  # token numbers [n] -> their rows [n,H]
ExpertWeights = Callable[[Tensor], tuple[Tensor, Tensor]]  # expert ids [n] -> [n,2I,H], gate half first, and [n,H,I]
_FEWEST_ROWS = 256  # at a time, so that a pass over an expert's weights serves many

WHOLE = 256  # BF16 holds every whole number up to this
SATURATED = 64.0  # from here on sigmoid is 1 even in FP64, so SiLU is the identity and its slope is 1
FAST_SIGMOID = 2.0**-11  # kernels build sigmoid on the hardware's tanh, whose error is at most this
_STEEPEST, _MOST_CURVED = 1.1, 0.5  # the largest first and second derivatives of SiLU

# BF16 roundings that one term can meet, besides those of the sum over slots or rows.
_GEMM = 2  # the product, and the result
_WEIGHT = 2  # narrowing a routing weight, and multiplying by it
_FORWARD = 1 + _WEIGHT + _GEMM  # from SiLU's result to the output
_BACKWARD = _WEIGHT + _GEMM + 2 + _GEMM + 1  # from the output's gradient, through two products, to gate plus up


def silu(gate: Tensor, spread: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
    """SiLU, and the most that a computed one differs from it when its argument is off by `spread`."""
    value = gate * torch.sigmoid(gate)
    moved = _STEEPEST * spread
    # Exponential, sum, reciprocal, product.
    return value, moved + growth(bf16=4) * (value.abs() + moved) + FAST_SIGMOID * (gate.abs() + spread)


def silu_slope(gate: Tensor, spread: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
    """The same for SiLU's derivative, s + g s (1 - s), whose subtraction magnifies the error of the sigmoid s."""
    sigmoid, largest, reach = torch.sigmoid(gate), torch.sigmoid(gate + spread), gate.abs() + spread
    from_sigmoid = (growth(bf16=3) * largest + FAST_SIGMOID) * (1 + reach)
    from_rest = growth(bf16=6) * largest * (1 + reach * torch.sigmoid(spread - gate))
    return sigmoid * (1 + gate * (1 - sigmoid)), _MOST_CURVED * spread + from_sigmoid + from_rest


def _growth(roundings: Tensor | int) -> Tensor:
    """`growth` in BF16, for a number of roundings that varies by element."""
    return (1 + growth(bf16=1)) ** torch.as_tensor(roundings).double().clamp(max=2**14) - 1


class SwiGLU:
    """One pass, with gradients written out by hand for the output gradient `grad`.

    Each method gives one result for the tokens `among`, or for a weight's gradient the experts `among`; by default
    all. It works through the routes a few experts at a time, with about `chunks` elements of rows and of
    weights, so neither need exist whole. `ids` and `weights` [G,K] and `among` are on the CPU.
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
    ) -> None:
        self._x, self._ids, self._weights, self._experts, self._grad = x, ids, weights, experts, grad
        (self._count, self._hidden, self._inner), self._device, self._chunks = sizes, device, chunks
        self._last: tuple[Tensor, _Routes] | None = None

    @classmethod
    def of(cls, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, grad: Tensor) -> "SwiGLU":
        """For whole tensors on the CPU."""
        experts, hidden, inner = down.shape
        sizes = experts, hidden, inner
        return cls(
            x.__getitem__,
            ids,
            weights,
            lambda e: (gate_up[e], down[e]),
            grad.__getitem__,
            sizes,
            x.device,
            (2**20, 2**20),
        )

    def exact(self, name: str, among: Tensor | None = None) -> Tensor:
        return self._total(name, among, lambda routes: routes.exact(name))

    def size(self, name: str, among: Tensor | None = None) -> Tensor:
        """The same sums over their terms' magnitudes, taking the activations as given."""
        return self._total(name, among, lambda routes: routes.size(name))

    def slack(self, name: str, among: Tensor | None = None, rows: Tensor | None = None) -> Tensor:
        """For any finite input that does not underflow. `rows` [E] counts each expert's over all microbatches."""
        counts = self.rows if rows is None else rows
        return self._total(name, among, lambda routes: routes.slack(name, self._ids.shape[1], counts))

    @cached_property
    def rows(self) -> Tensor:
        return torch.bincount(self._ids[self._ids >= 0], minlength=self._count)

    def _total(self, name: str, among: Tensor | None, measure: Callable[["_Routes"], Tensor]) -> Tensor:
        (tokens, slots), by_expert, device = self._ids.shape, name in EXPERT_WEIGHTS, self._device
        among = torch.arange(self._count if by_expert else tokens) if among is None else among
        # One more entry takes the padding.
        place = torch.full(((self._count if by_expert else tokens) + 1,), len(among))
        place[among] = torch.arange(len(among))
        if by_expert:
            chosen = (place[self._ids.flatten()] < len(among)).nonzero().flatten()
            shape = (self._hidden, self._inner) if name == "w_down" else (2 * self._inner, self._hidden)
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
                    stacks = stacks or [stack.double() for stack in self._experts(some)]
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
        return _Routes(route, some[owner], rows(self._x), share, gate_up, down, partial(rows, self._grad))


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

    def __post_init__(self) -> None:
        self._gate, self._up = (self.x @ self.gate_up.mT).chunk(2, dim=2)

    def exact(self, name: str) -> Tensor:
        return self._linear(name, self._factor(name), signed=True)

    def size(self, name: str) -> Tensor:
        return self._linear(name, self._factor(name).abs(), signed=False)

    def slack(self, name: str, slots: int, rows: Tensor) -> Tensor:
        act, slope, up = self._largest
        largest = torch.cat([slope * up, act], dim=2) if _through_slopes(name) else act * up
        roundings = {"weights": _FORWARD + _GEMM}.get(name, _BACKWARD if _through_slopes(name) else _FORWARD)
        error = _moved(_growth(roundings + _addends(name, slots, rows[self.expert])), self.x.device)
        sums = 2 * (sum(self.gate_up.shape[1:]) + int(rows.max()))  # a truncation costs two roundings
        excess = largest * (1 + error) * (1 + growth(fp32=sums)) - self._factor(name).abs()
        return self._linear(name, excess, signed=False)

    def _factor(self, name: str) -> Tensor:
        gate, up, sigmoid = self._gate, self._up, self._sigmoid
        if _through_slopes(name):
            return torch.cat([up * sigmoid * (1 + gate * (1 - sigmoid)), gate * sigmoid], dim=2)
        return gate * sigmoid * up

    @cached_property
    def _sigmoid(self) -> Tensor:
        return torch.sigmoid(self._gate)

    @cached_property
    def _grad(self) -> Tensor:
        return self.make_grad()

    @cached_property
    def _largest(self) -> tuple[Tensor, Tensor, Tensor]:
        """The most that a sound layer can make of SiLU, of its slope and of the up value."""
        error = growth(bf16=_GEMM, fp32=2 * self.x.shape[2])
        gate_error, up_error = (self.x.abs() @ self.gate_up.abs().mT * error).chunk(2, dim=2)
        (act, act_error), (slope, slope_error) = silu(self._gate, gate_error), silu_slope(self._gate, gate_error)
        return act.abs() + act_error, slope.abs() + slope_error, self._up.abs() + up_error

    def _linear(self, name: str, factor: Tensor, signed: bool) -> Tensor:
        f = torch.positive if signed else torch.abs
        if name == OUT:
            return (factor * f(self.share)) @ f(self.down).mT
        if name == "w_down":
            return f(self._grad).mT @ (factor * f(self.share))
        d_act = f(self._grad) @ f(self.down)
        if name == "weights":
            return (d_act * factor).sum(dim=2)
        d_pre = (d_act * f(self.share)).repeat(1, 1, 2) * factor
        return d_pre @ f(self.gate_up) if name == "x" else d_pre.mT @ f(self.x)


def whole_slack(name: str, size: Tensor, unit: Tensor | float, slots: int, rows: Tensor) -> Tensor:
    """For a result of this `size`, whose every term is a whole multiple of `unit`. `rows` counts its experts'.

    Every gate must be saturated, and no gate or up value a sum of opposite signs. Up to 256 units nothing then needs
    more than 8 bits, so every program is exact.
    """
    # Both projections count here, and one more rounding covers all that FP32 loses in sums this short.
    error = _growth(2 * _GEMM + _BACKWARD + _addends(name, slots, rows) + 1).to(size.device)
    return size * (size > WHOLE * unit) * error


def _addends(name: str, slots: int, rows: Tensor) -> Tensor:
    """The length of the running sum that a result ends in: over an expert's rows, or over a token's slots."""
    return rows[:, None, None] if name in EXPERT_WEIGHTS else torch.tensor(0 if name == "weights" else slots)


def _moved(values: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the device."""
    return values if device.type == "cpu" else values.pin_memory().to(device, non_blocking=True)


def _through_slopes(name: str) -> bool:
    return name in ("x", "w_gate_up")


def weighted_sum_slack(products: Tensor, weights: Tensor) -> Tensor:
    """[T,H], before the last rounding, for exact `products` [T,K,H] of known expert outputs and `weights` [T,K]."""
    narrowed = (weights.bfloat16() != weights).any(dim=1, keepdim=True)
    addends = (products != 0).sum(dim=1)
    # A lone product of two BF16 numbers is rounded once, and that is the last rounding.
    roundings = narrowed + torch.where(addends > 1, addends, 0)
    error = (1 + _growth(roundings)) * (1 + growth(fp32=products.shape[1] + 1)) - 1
    return products.abs().sum(dim=1) * error * (roundings > 0)
