"""What a subject says of itself in class attributes: its kind, its arithmetic and its limits."""

import math
from collections.abc import Collection
from itertools import product
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    StrictInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from epgate.subjects.protocols import ACTIVATIONS, FORMATS, GROUPS, Geometry

Kind = Literal["transport", "combine", "experts", "wgrad", "layer", "redundant", "router", "block"]
# Any chain of additions can be spelled in three parts. Four have a short name, which a receipt then records.
CHAIN_PARTS = (
    ("fused_products", "fp32_products", "bf16_products"),
    ("fp32_sum", "bf16_sum", "fp64_sum"),
    ("by_slot", "by_slot_reversed", "by_expert", "by_rank"),
)
SHORT_NAMES = {
    "fused_products+fp32_sum+by_slot": "canonical_v1",
    "fp32_products+fp32_sum+by_slot": "fp32_products",
    "bf16_products+fp32_sum+by_expert": "rounded_products",
    "bf16_products+bf16_sum+by_expert": "bf16_by_expert",
}
_PARTIALS = ("rank_partials", "rank_partials_v2", "rounded_partials_v2")
_NAMED = ("any_order", *SHORT_NAMES.values(), *_PARTIALS, "rounded_products_v2")
_SPELLED = tuple(name for name in map("+".join, product(*CHAIN_PARTS)) if name not in SHORT_NAMES)
REDUCTIONS = (*_NAMED, *_SPELLED)
BY_RANK = (*_PARTIALS, *(name for name in _SPELLED if name.endswith("by_rank")))  # their bits go by where experts live

DISTRIBUTED: tuple[Kind, ...] = ("transport", "layer", "redundant")
ROUTERS: tuple[Kind, ...] = ("router", "block")  # the kinds that choose experts, and so follow a recipe
FORMED = ("experts", "layer", "block")  # the kinds that declare `activations` and `formats`
BIAS, WEIGHT_ON_INPUT = "bias", "weight-on-input"  # the features that such a kind needs for those forms
LOGIT_BIAS, EXPERT_SCALE = "logit-bias", "expert-scale"  # features: a block takes these parts of a router
QUANTISED = "quantised"  # the feature that a quantised format implies
TOKEN_ROWS = "token-rows"  # a feature: dispatch gives one row for each token and rank, as DeepEP does
# The limits that only some kinds can be held to.
LIMITED_KINDS: dict[str, tuple[Kind, ...]] = {
    "fp32_routing_weights": ("transport", "combine", "experts", "layer", "redundant"),
    "unequal_tokens": ("transport", "layer"),
    "capacity": ("transport", "layer"),
}
METHODS: dict[Kind, tuple[str, ...]] = {
    "transport": ("dispatch", "combine"),
    "combine": ("combine",),
    "experts": ("forward",),
    "wgrad": ("accumulate",),
    "layer": ("forward",),
    "redundant": ("load", "weight_rows", "dispatch", "prefetch", "compute", "combine"),
    "router": ("route",),
    "block": ("forward",),
}


Per = Literal["sender-expert", "sender-rank", "expert", "rank"]
Keeps = Literal["first", "first-slots", "heaviest", "any"]


class Capacity(BaseModel):
    """How many routes an expert or a rank takes, from each sender or from all of them. The rest are dropped."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    per: Per
    keeps: Keeps
    factor: Annotated[float, Field(gt=0, le=1024, strict=True)] | None = None  # times an even share, rounded up
    rows: Annotated[int, Field(gt=0, strict=True)] | None = None  # beside a factor, the least
    static: bool = False  # the even share is that of `max_tokens`, and not of the call's tokens

    @model_validator(mode="after")
    def _measurable(self) -> Self:
        if not (self.factor or self.rows):
            raise ValueError('give a "factor", a number of "rows", or both')
        if self.keeps == "any" and not self.per.startswith("sender-"):
            raise ValueError('"keeps": "any" needs a capacity for each sender, which must say what it dropped')
        return self


class Limits(BaseModel):
    """The `limits` dict. Everything is tested unless it is ruled out here."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    backward: bool = True
    inactive_slots: bool = True
    deterministic: bool = True
    batch_invariant: bool = True
    world_invariant: bool = True
    unequal_tokens: bool = True  # the ranks may have different numbers of tokens in one call
    fp32_routing_weights: bool = True  # otherwise each is rounded to BF16 before it is used
    dropless: bool = True  # False is implied by a `capacity`, and is what a policy accepts
    capacity: Capacity | None = None
    subgroups: bool = True  # it takes groups other than the default one
    fewer_slots: bool = True  # redundant experts: the constructor takes `slots`
    buffer: bool = True  # redundant experts: it has a `buffer` to destroy
    devices: tuple[Literal["cpu", "cuda"], ...] | None = None
    worlds: tuple[PositiveInt, ...] | None = None
    widths: tuple[PositiveInt, ...] | None = None
    width_multiple: PositiveInt = 1
    max_width: PositiveInt | None = None
    intermediate_multiple: PositiveInt = 1
    max_top_k: PositiveInt | None = None
    max_experts: PositiveInt | None = None
    max_local_experts: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    # The most FP8 products that are summed before the sum moves to FP32. False: it never does.
    promotion_interval: Literal[False] | StrictInt = 128

    @field_validator("promotion_interval")
    @classmethod
    def _whole_instructions(cls, interval: int) -> int:
        if interval is not False and interval not in range(32, 1025, 32):
            raise ValueError("it must be a multiple of 32 up to 1024, or False")
        return interval

    @model_validator(mode="after")
    def _drops_past_a_capacity(self) -> Self:
        if self.dropless == bool(self.capacity):
            raise ValueError('declare a "capacity" if routes are dropped, and leave "dropless" out')
        return self

    def excludes(self, geometry: Geometry, world: int | None, device: str) -> str | None:
        """The limit that this setting lies past, in words, or None. A single process has no `world`."""
        for name, value, allowed in (
            ("devices", device, self.devices),
            ("worlds", world, self.worlds),
            ("widths", geometry.hidden, self.widths),
        ):
            if allowed is not None and value not in (*allowed, None):
                return f"{value} is not among the declared {name} {list(allowed)}"
        for name, size, step in (
            ("width_multiple", geometry.hidden, self.width_multiple),
            ("intermediate_multiple", geometry.intermediate, self.intermediate_multiple),
        ):
            if size % step:
                return f"{size} is no multiple of the declared {name} {step}"
        for name, size, most in (
            ("max_width", geometry.hidden, self.max_width),
            ("max_top_k", geometry.top_k, self.max_top_k),
            ("max_experts", geometry.experts, self.max_experts),
            ("max_local_experts", geometry.experts // (world or 1), self.max_local_experts),
            ("max_tokens", geometry.max_tokens, self.max_tokens),
        ):
            if most is not None and size > most:
                return f"{size} is above the declared {name} {most}"
        return None


class Declaration(BaseModel):
    """Each field is read from the class attribute of the same name."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: Kind
    reduction: str = "any_order"
    wire: Literal["bf16", "fp8", "fp8_pow2", "fp8_ue8m0"] = "bf16"
    limits: Limits = Limits()
    # What an expert kernel can compute.
    activations: tuple[str, ...] = Field(("swiglu",), min_length=1)
    formats: tuple[str, ...] = Field(("bf16",), min_length=1)
    format_limits: dict[str, dict[str, Any]] = {}  # by format: the limits that hold in it alone
    # Promises beyond the protocol. Each one turns on the gates that test it.
    features: tuple[str, ...] = Field((), validate_default=True)

    def in_format(self, format: str) -> Self:
        """What is declared of one format. Quantised weights have no gradients, and only fit some widths."""
        limits = self.limits.model_dump() | _with_implied(self.format_limits.get(format, {}))
        features = tuple(feature for feature in self.features if feature != QUANTISED)
        if format != "bf16":
            limits["backward"], features = False, (*features, QUANTISED)
            for name in ("width_multiple", "intermediate_multiple"):
                limits[name] = math.lcm(limits.get(name, 1), GROUPS.get(format, 1))
        if "fp8" not in format:
            limits.pop("promotion_interval", None)
        return self.model_validate({**dict(self), "limits": limits, "format_limits": {}, "features": features})

    @field_validator("format_limits")
    @classmethod
    def _of_declared_formats(cls, limits: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        for name, stated in limits.items():
            if name not in info.data.get("formats", limits):
                raise ValueError(f"{name!r} is not among the declared formats")
            Limits.model_validate(stated)
        return limits

    @property
    def sums_in_bf16(self) -> bool:
        return self.reduction == "bf16_by_expert" or "+bf16_sum+" in self.reduction

    @field_validator("reduction")
    @classmethod
    def _named(cls, name: str) -> str:
        if (name := SHORT_NAMES.get(name, name)) not in REDUCTIONS:
            spelled = "+".join(f"({'|'.join(part)})" for part in CHAIN_PARTS)
            raise ValueError(f"choose from {', '.join(_NAMED)}, or spell one as {spelled}")
        return name

    @field_validator("activations", "formats")
    @classmethod
    def _known(cls, names: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        known = ACTIVATIONS if info.field_name == "activations" else FORMATS
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"{unknown[0]!r} is not among {', '.join(known)}")
        return tuple(dict.fromkeys(names))

    @field_validator("features")
    @classmethod
    def _implied(cls, features: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        """An FP8 wire cannot be declared without the gate that tests its scales."""
        implied = info.data.get("wire", "bf16") != "bf16" and "fp8" not in features
        return (*features, "fp8") if implied else features

    @model_validator(mode="before")
    @classmethod
    def _implied_limits(cls, stated: Any) -> Any:
        """Bytes that vary between runs or batches, or that are rounded on each rank, cannot be invariant."""
        limits = stated.get("limits", {}) if isinstance(stated, dict) else None
        if not isinstance(limits, dict):
            return stated
        features = stated.get("features")
        by_rank = stated.get("reduction") in BY_RANK or (isinstance(features, Collection) and TOKEN_ROWS in features)
        implied = {"world_invariant": False} if by_rank else {}
        return {**stated, "limits": {**implied, **_with_implied(limits)}}


def _with_implied(limits: dict[str, Any]) -> dict[str, Any]:
    if limits.get("capacity"):  # a token's neighbours decide whether its routes are kept
        limits = {"dropless": False, "batch_invariant": False, **limits}
    if limits.get("batch_invariant") is False:
        return {"world_invariant": False, **limits}
    if limits.get("deterministic") is False:
        return {"batch_invariant": False, "world_invariant": False, **limits}
    return limits
