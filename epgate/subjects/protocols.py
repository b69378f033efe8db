"""What a subject is called with. A subject is a plain class and need not import any of this.

T tokens on a rank, H hidden, I expert intermediate, K top-k, E experts, R ranks, N received rows.
Activations and expert weights are BF16, routing weights FP32, ids int64, and id -1 is an inactive slot.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import Tensor

REFUSALS = (ValueError, TypeError, NotImplementedError)


class BadOption(ValueError):
    """From a constructor, for options with which it can run at no size. That is bad usage, and no failure."""


ACTIVATIONS = ("swiglu", "swiglu-clamp", "swiglu-clamp-after", "swiglu-oai", "situ", "geglu", "relu2")
FORMATS = ("bf16", "fp8-block", "fp8-channel", "mxfp8", "mxfp4", "mxfp4-fp8", "int4", "nvfp4")
GROUPS = {"mxfp8": 32, "mxfp4": 32, "mxfp4-fp8": 32, "int4": 32, "nvfp4": 16}  # these formats have no ragged one
SCORINGS = ("softmax", "topk-softmax", "sigmoid", "topk-sigmoid", "sqrtsoftplus")
SIZES = ("hidden", "experts", "top_k", "intermediate", "max_tokens")


@dataclass(frozen=True)
class Activation:
    """What an expert does between its two products. A constant that the formula does not use is None."""

    name: str = "swiglu"  # one of ACTIVATIONS; in a model that epgate cannot read, "unknown" and why
    limit: float | None = None  # of the clamps
    alpha: float | None = None  # swiglu-oai: the sigmoid's slope
    beta: float | None = None  # situ: the gate's soft limit
    linear_beta: float | None = None  # situ: up's soft limit, if it has one

    @property
    def gated(self) -> bool:
        """Whether `w_gate_up` is [E,2I,H]. Otherwise it is [E,I,H]."""
        return self.name != "relu2"


@dataclass(frozen=True)
class RouterForm:
    """How a router turns logits into ids and weights."""

    scoring: str = "softmax"  # one of SCORINGS; in a model that epgate cannot read, "unknown" and why
    bias: bool = False  # it steers the choice, and never enters a weight
    renormalise: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_score: str = "max"  # or "top2"
    linear_bias: bool = False  # a block adds one to the logits, as in gpt-oss
    expert_scale: bool = False  # a block multiplies each weight by its expert's own factor, as in Gemma 4


@dataclass(frozen=True)
class Geometry:
    """The sizes and the form of a layer. With sizes alone, it is plain SwiGLU in BF16."""

    hidden: int
    experts: int
    top_k: int
    intermediate: int
    max_tokens: int  # the most on one rank
    activation: Activation = Activation()
    bias: bool = False  # the experts have `b_gate_up` and `b_down`
    format: str = "bf16"  # of the expert weights
    shared_intermediate: int = 0  # the shared expert's width
    router: RouterForm = RouterForm()
    shared_gate: bool = False  # the shared expert is multiplied by a sigmoid of the token
    weight_on_input: bool = False  # a routing weight multiplies the expert's input and not its output, as in Llama 4

    @property
    def sizes(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in SIZES}


class Transport(Protocol):
    """Built as `cls(group, geometry, device)`."""

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Any]:
        """[T,H], [T,K], [T,K] -> rows [N,H] in any order, their global experts [N] (-1 on padding), a handle."""

    def combine(self, rows: Tensor, handle: Any) -> Tensor:
        """Unweighted expert outputs [N,H], in dispatch's order -> [T,H], weights applied."""

    def dropped(self, handle: Any) -> int | Tensor:
        """Only with a declared capacity, after combine: how many routes it dropped, or which, as a mask [T,K]."""


class TokenRowsTransport(Protocol):
    """A transport with the feature "token-rows": DeepEP's layout, of one row for each token and rank."""

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor, Any]:
        """-> rows [N,H] in any order; local ids [N,K], -1 in another rank's slots; their weights [N,K]; a handle."""

    def combine(self, rows: Tensor, handle: Any) -> Tensor:
        """Each row's weighted sum over this rank's experts [N,H] -> their sum over the ranks [T,H]."""


class Combine(Protocol):
    """Built as `cls(geometry, device)`."""

    def combine(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        """[N,H], [T,K] with -1, [T,K] -> [T,H]."""


class Experts(Protocol):
    """Built as `cls(geometry, device)`."""

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        """With [E,2I,H] (gate half first) and [E,H,I] -> [T,H], in the geometry's form.

        With biases it also gets the keywords `b_gate_up` [E,2I] and `b_down` [E,H]. On a shard, if it declares the
        feature "expert-map", it gets global ids and `expert_map`: int32, each global id's local one or -1.
        In a quantised format the weights are codes, and their scales are the keywords `s_gate_up` and `s_down`; in
        nvfp4 also `g_gate_up` and `g_down`.
        """


class Layer(Protocol):
    """Dispatch, experts and combine in one call. Built as `cls(group, geometry, device)`."""

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        """As `Experts.forward`, with global ids and this rank's E/R experts' weights."""

    def dropped(self) -> int | Tensor:
        """Only with a declared capacity: as `Transport.dropped`, for the latest `forward`."""


class Router(Protocol):
    """Follows `geometry.router`. Built as `cls(geometry, device)`, which refuses a recipe that it cannot follow."""

    def route(self, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """FP32 [T,E], FP32 [E] -> integer ids [T,K] in any order, and FP32 weights [T,K] with the scale applied."""


class Block(Protocol):
    """Router, experts and shared expert in one process. Built as a `Router` is."""

    def forward(self, x: Tensor, w_router: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        """[T,H] and BF16 [E,H], then as `Experts.forward` -> [T,H]. Whatever else the form has comes by keyword."""


class Redundant(Protocol):
    """Copies busy experts into B spare slots on other ranks. Built as `cls(group, geometry, device, slots=None)`.

    Physical group g computes with physical row g: rows below E are the experts, and row E+b is slot b. `buffer` is
    the object whose `destroy()` the subject's `close()` calls.
    """

    def load(self, w_gate_up: Tensor, w_down: Tensor) -> Any:
        """This rank's E/R experts, [L,2I,H] (gate half first) and [L,H,I] -> a layer."""

    def weight_rows(self, layer: Any) -> Sequence[tuple[Tensor, Tensor, Tensor] | None]:
        """E+B views of (gate [I,H], up [I,H], down [H,I]); None for another rank's expert that this one lacks."""

    def grad_rows(self, layer: Any) -> Sequence[tuple[Tensor, Tensor, Tensor] | None]:
        """The same for FP32 gradients. Backward adds to the home rows, replicas included, and leaves the slots zero."""

    def dispatch(
        self, layer: Any, x: Tensor, expert_ids: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Any]:
        """-> rows [N,H] by group, zero on padding; int32 end offsets [E+B]; int32 `experts_to_copy` [B]; a handle."""

    def prefetch(self, handle: Any) -> None:
        """Copy expert `experts_to_copy[b]` into row E+b, unless it is -1."""

    def compute(self, rows: Tensor, handle: Any) -> Tensor:
        """Unweighted SwiGLU, [N,H] -> [N,H]. It may be called again before combine."""

    def combine(self, rows: Tensor, handle: Any) -> Tensor:
        """[N,H] -> [T,H], weights applied."""


class Wgrad(Protocol):
    """Built as `cls(geometry, device)`."""

    def accumulate(self, grad_rows: Tensor, act_rows: Tensor, offsets: Tensor, out: Tensor) -> None:
        """[N,H], [N,I], int32 [E] end offsets; adds into FP32 `out` [E,H,I].

        With the feature "overwrite" it may also get `overwrite=True`, and then replaces all of `out`.
        """


def block_shapes(geometry: Geometry) -> dict[str, tuple[int, ...]]:
    """Every argument of a block in this form but x."""
    experts, hidden, router, shared = geometry.experts, geometry.hidden, geometry.router, geometry.shared_intermediate
    halves = 2 if geometry.activation.gated else 1
    shapes: dict[str, tuple[tuple[int, ...], object]] = {
        "w_router": ((experts, hidden), True),
        "w_gate_up": ((experts, halves * geometry.intermediate, hidden), True),
        "w_down": ((experts, hidden, geometry.intermediate), True),
        "b_gate_up": ((experts, halves * geometry.intermediate), geometry.bias),
        "b_down": ((experts, hidden), geometry.bias),
        "router_bias": ((experts,), router.bias),
        "logit_bias": ((experts,), router.linear_bias),
        "expert_scale": ((experts,), router.expert_scale),
        "shared_gate_up": ((halves * shared, hidden), shared),
        "shared_down": ((hidden, shared), shared),
        "shared_gate": ((1, hidden), shared and geometry.shared_gate),
    }
    return {name: shape for name, (shape, present) in shapes.items() if present}


def unknown_form(why: str) -> str:
    """The name of an activation, format or scoring that epgate cannot read."""
    return f"unknown ({why})"


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
