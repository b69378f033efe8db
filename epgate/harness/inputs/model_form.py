"""What a model's MoE layer computes, from its config.json. What epgate does not know is named as unknown."""

import math
import re
from dataclasses import dataclass, replace

from epgate.harness.errors import UsageError
from epgate.harness.inputs import families
from epgate.harness.inputs.files import not_a_number, shown
from epgate.harness.inputs.model_config import Fields, family_of, language_model, size_in
from epgate.harness.inputs.model_format import format_of
from epgate.subjects.protocols import SCORINGS, Activation, Geometry, RouterForm, unknown_form

_ACTIVATION_KEYS = (
    *("mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function", "ffn_act_fn", "dense_act_fn"),
    "activation",
)
_BY_LIBRARY_NAME = {
    **dict.fromkeys(("silu", "swish", "swiglu"), "swiglu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_tanh"), "geglu"),
}
_LIMITS = ("swiglu_limit", "swiglu_limits", "expert_swiglu_limit_list")
_CONSTANTS = re.compile(r"swiglu_|(^|_)situ_|glu_(limit|alpha|clamp)|(act|activation)_(limit|clamp|clip)")
_BIASES = ("mlp_bias", "moe_bias", "expert_mlp_bias")
_SHARED_WIDTH = (
    *("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"),
    "share_expert_dim",
)
_SHARED_COUNT = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")


@dataclass(frozen=True)
class ModelForm:
    """The fields of a `Geometry` that are no sizes."""

    activation: Activation = Geometry.activation
    bias: bool = False
    format: str = "bf16"
    shared_intermediate: int = 0
    router: RouterForm = Geometry.router
    shared_gate: bool = False
    weight_on_input: bool = False


PLAIN = ModelForm()


def form_of(config: Fields, experts: int, intermediate: int) -> ModelForm:
    fields = language_model(config)
    family = family_of(fields, config).removesuffix("_text")
    activation, has_bias = _activation(fields, family), family in families.BIASED
    if not has_bias and (key := next((key for key in _BIASES if _flag(fields, key, False)), None)):
        activation = Activation(unknown_form(f"{key} is true, and may or may not concern the experts"))
    shared = _shared(fields, family, intermediate)
    return ModelForm(
        activation,
        has_bias,
        format_of(config, fields, family),
        shared,
        _router(fields, family, experts),
        shared_gate=shared > 0 and family in families.GATED_SHARED,
        weight_on_input=family == "llama4",
    )


def _activation(fields: Fields, family: str) -> Activation:
    key = next((key for key in _ACTIVATION_KEYS if fields.get(key) is not None), None)
    stated = fields[key] if key else families.OTHER_DEFAULT.get(family, "silu")
    stated = stated.get("name") if isinstance(stated, dict) else stated
    if not isinstance(stated, str):
        raise UsageError(f"{key} must be the name of an activation, not {shown(stated)}")
    stated = stated.strip().lower()
    if stated == "situ" or fields.get("activation_situ_beta") is not None:
        beta, linear = (_number(fields, f"activation_situ_{name}", None) for name in ("beta", "linear_beta"))
        if beta is None:
            return Activation(unknown_form("situ without activation_situ_beta"))
        return Activation("situ", beta=beta, linear_beta=linear)
    name = _BY_LIBRARY_NAME.get(stated)
    # The library's name leaves open whether there is a gate.
    if family == "nemotron_h":
        name = stated if stated == "relu2" else None
    if clamped := families.CLAMPED.get(family):
        if name == "swiglu" or stated.replace("_", "") == "swigluoai":
            return _clamped(fields, clamped)
        name = None
    if name is None:
        return Activation(unknown_form(f"{key} is {shown(stated)}"))
    if family and family not in families.UNCLAMPED:
        return Activation(unknown_form(f"the experts of model_type {shown(family)}"))
    if constant := next((key for key, value in fields.items() if value and _CONSTANTS.search(key)), None):
        return Activation(unknown_form(f"{shown(constant)} in model_type {shown(family or None)}"))
    return Activation(name)


def _clamped(fields: Fields, usual: Activation) -> Activation:
    key = next((key for key in _LIMITS if key in fields), _LIMITS[0])
    given = fields.get(key, usual.limit)
    # Null and 0 mean no clamp, for the model or for a layer in a list.
    limits = {_positive(key, value) if value else None for value in (given if isinstance(given, list) else [given])}
    if len(limits) > 1:
        return Activation(unknown_form(f"{key} differs between layers; give a config with one of them"))
    limit = next(iter(limits), None)
    if usual.alpha is None:
        return replace(usual, limit=limit) if limit else Activation()
    if limit is None:
        return Activation(unknown_form(f"{usual.name} without a limit"))
    return replace(usual, limit=limit, alpha=_number(fields, "swiglu_alpha", usual.alpha))


def _shared(fields: Fields, family: str, intermediate: int) -> int:
    if any(fields.get(key) is not None for key in _SHARED_WIDTH):
        return size_in(fields, _SHARED_WIDTH) or 0
    if any(key in fields for key in _SHARED_COUNT):
        return (size_in(fields, _SHARED_COUNT) or 0) * intermediate
    return families.SHARED_COUNT.get(family, 0) * intermediate


def _router(fields: Fields, family: str, experts: int) -> RouterForm:
    usual = families.ROUTERS.get(family)
    if usual is None:
        return RouterForm(unknown_form(f"the router of model_type {shown(family)}")) if family else RouterForm()
    if fields.get("zero_expert_num"):
        return RouterForm(unknown_form("zero_expert_num adds experts that return their input"))
    if fields.get("moe_normalize_expert_weights", 1) != 1:
        return RouterForm(unknown_form("moe_normalize_expert_weights is not 1"))
    if family not in families.CONFIGURED_ROUTERS:
        renormalise = usual.renormalise
        if family in families.OPTIONAL_RENORMALISING:
            renormalise = _flag(fields, "norm_topk_prob", renormalise)
        scale = _number(fields, "routed_scaling_factor", None) if usual.scale != 1 else None
        return replace(usual, renormalise=renormalise, scale=scale or usual.scale)
    scoring, method = fields.get("scoring_func") or usual.scoring, fields.get("topk_method")
    if scoring not in SCORINGS:
        return RouterForm(unknown_form(f"scoring_func is {shown(scoring)}"))
    if method not in (None, "greedy", "group_limited_greedy", "noaux_tc"):
        return RouterForm(unknown_form(f"topk_method is {shown(method)}"))
    bias = method == "noaux_tc" if method else usual.bias
    groups, top_groups = (
        size_in(fields, (key,)) or 1 if key in fields else default
        for key, default in (("n_group", usual.groups), ("topk_group", usual.top_groups))
    )
    if groups in (1, top_groups) or not (bias or method == "group_limited_greedy"):
        groups = top_groups = 1
    if top_groups > groups or experts % groups:
        return RouterForm(unknown_form(f"{experts} experts in {groups} groups, of which {top_groups} are kept"))
    return RouterForm(
        scoring,
        bias,
        _flag(fields, "norm_topk_prob", usual.renormalise),
        _number(fields, "routed_scaling_factor", None) or usual.scale,
        groups,
        top_groups,
        "top2" if bias and groups > 1 else "max",
    )


def _flag(fields: Fields, key: str, default: bool) -> bool:
    value = fields.get(key, default)
    if value not in (None, True, False):
        raise UsageError(f"{key} must be true or false, not {shown(value)}")
    return bool(value)


def _number(fields: Fields, key: str, default: float | None) -> float | None:
    return default if fields.get(key) is None else _positive(key, fields[key])


def _positive(key: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 2**-10 <= value <= 2**16:
        finite = isinstance(value, float) and math.isfinite(value)
        raise UsageError(f"{key} must be a number from 0.001 to 65536, not {value if finite else not_a_number(value)}")
    return float(value)
