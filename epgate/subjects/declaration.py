"""What a subject says of itself in class attributes: its kind, its arithmetic and its limits."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationInfo, field_validator, model_validator

from epgate.subjects.protocols import ACTIVATIONS, FORMATS, GROUPS, Geometry

Kind = Literal["transport", "combine", "experts", "wgrad", "layer", "redundant", "router", "block"]
Reduction = Literal[
    "any_order",
    "canonical_v1",
    "fp32_products",
    "rank_partials",
    "rounded_products",
    "bf16_by_expert",
    "rank_partials_v2",
    "rounded_partials_v2",
    "rounded_products_v2",
]
BY_RANK = ("rank_partials", "rank_partials_v2", "rounded_partials_v2")  # their bits depend on where experts live

DISTRIBUTED: tuple[Kind, ...] = ("transport", "layer", "redundant")
ROUTERS: tuple[Kind, ...] = ("router", "block")  # the kinds that choose experts, and so follow a recipe
FORMED = ("experts", "layer", "block")  # the kinds that declare `activations` and `formats`
BIAS, WEIGHT_ON_INPUT = "bias", "weight-on-input"  # the features that such a kind needs for those forms
LOGIT_BIAS, EXPERT_SCALE = "logit-bias", "expert-scale"  # features: a block takes these parts of a router
QUANTISED = "quantised"  # the feature that a quantised format implies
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


class Limits(BaseModel):
    """The `limits` dict. Everything is tested unless it is ruled out here."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    backward: bool = True
    inactive_slots: bool = True
    deterministic: bool = True
    batch_invariant: bool = True
    world_invariant: bool = True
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
    promotion_interval: Annotated[int, Field(gt=0, le=1024, multiple_of=32)] | Literal[False] = 128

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
    reduction: Reduction = "any_order"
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
        implied = {"world_invariant": False} if stated.get("reduction") in BY_RANK else {}
        return {**stated, "limits": {**implied, **_with_implied(limits)}}


def _with_implied(limits: dict[str, Any]) -> dict[str, Any]:
    if limits.get("batch_invariant") is False:
        return {"world_invariant": False, **limits}
    if limits.get("deterministic") is False:
        return {"batch_invariant": False, "world_invariant": False, **limits}
    return limits
