"""SwiGLU experts on stacked weights in FP64, and how far from that a sound layer may be, element by element.

A sound layer sums each GEMM in FP32 or better, in any order, and may truncate there as tensor cores do. All else
may be rounded to BF16: products, GEMM results, each step of the activation, routing weights, and the running sums
over a token's slots and over an expert's rows. Routing weights may be applied before or after the down projection.
"""

from functools import cached_property

import torch
from torch import Tensor

from epgate.oracles.bounds import growth

# The results, by name: the output, and the gradient of each input.
OUT = "out"
EXPERT_WEIGHTS = ("w_gate_up", "w_down")
DIFFERENTIABLE = ("x", "weights", *EXPERT_WEIGHTS)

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


class _Blocks:
    """The active routes as B blocks of n, each block for one expert, so that one batched product serves them all."""

    def __init__(self, ids: Tensor, experts: int) -> None:
        self.tokens, self.slots = ids.shape
        flat = ids.flatten()
        routes = flat.argsort(stable=True)[int((flat < 0).sum()) :]
        self.counts = torch.bincount(flat[routes], minlength=experts)
        size = max(1, min(int(self.counts.max()), 2 * len(routes) // max(1, int(self.counts.count_nonzero()))))
        blocks = -(-self.counts // size)
        self.expert = torch.repeat_interleave(blocks)
        shift = (blocks.cumsum(0) - blocks) * size - (self.counts.cumsum(0) - self.counts)
        # Padding names one more token, which is all zeros going in and is dropped coming out.
        self.route = torch.full((len(self.expert), size), len(flat))
        self.route.view(-1)[torch.arange(len(routes)) + shift[flat[routes]]] = routes
        self.token = self.route // self.slots

    def rows(self, by_token: Tensor) -> Tensor:
        return torch.cat([by_token.double(), torch.zeros(1, by_token.shape[1], dtype=torch.float64)])[self.token]

    def shares(self, by_slot: Tensor) -> Tensor:
        return torch.cat([by_slot.flatten().double(), torch.zeros(1, dtype=torch.float64)])[self.route, None]

    def by_token(self, rows: Tensor) -> Tensor:
        total = rows.new_zeros(self.tokens + 1, rows.shape[2])
        return total.index_add_(0, self.token.flatten(), rows.flatten(0, 1))[:-1]

    def by_slot(self, values: Tensor) -> Tensor:
        total = values.new_zeros(self.tokens * self.slots + 1)
        return total.index_add_(0, self.route.flatten(), values.flatten())[:-1].view(self.tokens, self.slots)

    def by_expert(self, matrices: Tensor) -> Tensor:
        return matrices.new_zeros(len(self.counts), *matrices.shape[1:]).index_add_(0, self.expert, matrices)


class SwiGLU:
    """One pass, with gradients written out by hand for the output gradient `grad`. Only what is asked for is computed.

    Each result is linear in one factor that holds all the nonlinearity: the activation, or its two slopes. So the
    same products give a result, the sum of its terms' magnitudes, and a bound on its error.
    """

    def __init__(self, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, grad: Tensor) -> None:
        blocks = self._blocks = _Blocks(ids, len(down))
        self._x, self._share, self._by_token_grad = blocks.rows(x), blocks.shares(weights), grad
        self._gate_up, self._down = (stack.index_select(0, blocks.expert).double() for stack in (gate_up, down))
        self._gate, self._up = (self._x @ self._gate_up.mT).chunk(2, dim=2)

    def exact(self, name: str) -> Tensor:
        return self._linear(name, self._factor(name), signed=True)

    def size(self, name: str) -> Tensor:
        """The same sums over their terms' magnitudes, taking the activations as given."""
        return self._linear(name, self._factor(name).abs(), signed=False)

    def slack(self, name: str) -> Tensor:
        """For any finite input that does not underflow."""
        act, slope, up = self._largest
        largest = torch.cat([slope * up, act], dim=2) if _through_slopes(name) else act * up
        roundings = {"weights": _FORWARD + _GEMM}.get(name, _BACKWARD if _through_slopes(name) else _FORWARD)
        addends = self._addends(name)
        error = _growth(roundings + (addends[self._blocks.expert] if addends.dim() else addends))
        sums = 2 * (sum(self._gate_up.shape[1:]) + int(self._blocks.counts.max()))  # a truncation costs two roundings
        excess = largest * (1 + error) * (1 + growth(fp32=sums)) - self._factor(name).abs()
        return self._linear(name, excess, signed=False)

    def whole_slack(self, name: str, unit: Tensor | float) -> Tensor:
        """Where every term is a whole multiple of `unit`, every gate is 0 or saturated, and no gate or up value is a
        sum of opposite signs. Up to 256 units, nothing needs more than 8 bits, so every program is exact."""
        size = self.size(name)
        # Both projections count here, and one more rounding covers all that FP32 loses in sums this short.
        return size * (size > WHOLE * unit) * _growth(2 * _GEMM + _BACKWARD + self._addends(name) + 1)

    def _addends(self, name: str) -> Tensor:
        """The length of the running sum that a result ends in: over an expert's rows, or over a token's slots."""
        if name in EXPERT_WEIGHTS:
            return self._blocks.counts[:, None, None]
        return torch.tensor(0 if name == "weights" else self._blocks.slots)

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
        return self._blocks.rows(self._by_token_grad)

    @cached_property
    def _largest(self) -> tuple[Tensor, Tensor, Tensor]:
        """The most that a sound layer can make of SiLU, of its slope and of the up value."""
        error = growth(bf16=_GEMM, fp32=2 * self._x.shape[2])
        gate_error, up_error = (self._x.abs() @ self._gate_up.abs().mT * error).chunk(2, dim=2)
        (act, act_error), (slope, slope_error) = silu(self._gate, gate_error), silu_slope(self._gate, gate_error)
        return act.abs() + act_error, slope.abs() + slope_error, self._up.abs() + up_error

    def _linear(self, name: str, factor: Tensor, signed: bool) -> Tensor:
        blocks, f = self._blocks, torch.positive if signed else torch.abs
        if name == OUT:
            return blocks.by_token((factor * f(self._share)) @ f(self._down).mT)
        if name == "w_down":
            return blocks.by_expert(f(self._grad).mT @ (factor * f(self._share)))
        d_act = f(self._grad) @ f(self._down)
        if name == "weights":
            return blocks.by_slot((d_act * factor).sum(dim=2))
        d_pre = (d_act * f(self._share)).repeat(1, 1, 2) * factor
        return blocks.by_token(d_pre @ f(self._gate_up)) if name == "x" else blocks.by_expert(d_pre.mT @ f(self._x))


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
