"""The routed experts' shape, from a Hugging Face config.json. What cannot be read with certainty is refused."""

import re
from typing import Any

from epgate.harness.errors import UsageError
from epgate.harness.inputs.files import not_a_number, shown, whole

Fields = dict[str, Any]

# Each size under the names that model families give it. A bare `top_k` is a sampling setting, so it is not here.
EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", "num_moe_experts")
TOP_K = (
    *("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "moe_top_k", "moe_topk", "moe_k"),
    *("top_k_experts", "n_activated_experts", "moe_router_topk", "num_selected_experts"),
)
_HIDDEN = ("hidden_size", "d_model", "n_embd", "dim")
_LATENT = ("moe_latent_size", "routed_expert_hidden_size")
_EXPERT_WIDTH = (
    *("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size", "moe_ffn_hidden_size"),
    *("moe_inter_dim", "expert_hidden_dim"),
)
_ANY_WIDTH = ("intermediate_size", "ffn_hidden_size", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim", "hidden_dim")

# Sections that hold the language model, and sections that hold only its feed-forward part.
_LANGUAGE = ("thinker_config", "text_config", "llm_config", "language_config", "language_model", "lm_config")
_FEED_FORWARD = ("ffn_config", "moe_config", "moe")

# Families by the start of `model_type`. In the first the plain width is the experts'; in the second it never is.
_PLAIN_WIDTH_FAMILIES = (
    *("arctic", "aria", "cohere2_moe", "dbrx", "flex_olmo", "gpt_oss", "granitemoe", "hunyuan_v1_moe", "jamba"),
    *("jetmoe", "llama4", "minimax", "mixtral", "nllb", "olmoe", "openai_privacy", "phimoe", "switch_transformers"),
)
_OWN_WIDTH_FAMILIES = (
    *("afmoe", "bailing", "deepseek", "diffusion_gemma", "doge", "dots", "ernie", "exaone", "gemma", "glm", "hy_"),
    *("kimi", "laguna", "lfm2", "longcat", "mellum", "muse_spark", "nemotron", "qwen", "step"),
)
_FIXED_TOP_K = {"switch_transformers": 1, "nllb-moe": 2}

# Signs that a model of an unknown family has feed-forward layers other than its routed experts, or a second width.
_OTHER_WIDTHS = re.compile(
    r"dense|mlp_only|mlp_layer_types|sparse_step|moe_layer|expert_layer|n_routed_experts|shared_expert"
    r"|intermediate|(moe|expert|ffn).*(size|dim|width)"
)
_UNKNOWN_LATENT = re.compile(r"(moe|expert).*latent_(size|dim)|latent.*(moe|expert).*(size|dim)|^moe_hidden_size$")
_LARGEST = 1 << 24


def shape_of(config: object) -> tuple[int, int, int, int]:
    """(H, E, K, I). H is the width of the rows that the experts receive, which is latent in some models."""
    if not isinstance(config, dict):
        raise UsageError(f"a model config is a JSON object, not {shown(config)}")
    own = ("hidden", "experts", "top_k", "intermediate")
    if "hidden" in config and "experts" in config:
        hidden, experts, top_k, intermediate = (_required(config, (name,), name) for name in own)
        top_k_name = "top_k"
    else:
        fields = language_model(config)
        family = family_of(fields, config)
        experts = _experts(fields)
        top_k = size_in(fields, TOP_K) or _FIXED_TOP_K.get(family) or _required(fields, TOP_K, "experts for each token")
        top_k_name = next((name for name in TOP_K if name in fields), "top-k")
        hidden, intermediate = _hidden(fields, family), _intermediate(fields, family)
    if top_k > experts:
        raise UsageError(f"{top_k_name} is {top_k}, but the model has only {experts} experts")
    return hidden, experts, top_k, intermediate


def is_latent(fields: Fields) -> bool:
    """Whether the experts work in another width than the router and the shared expert."""
    return any(fields.get(name) not in (None, 0, fields.get("hidden_size")) for name in _LATENT)


def family_of(fields: Fields, config: Fields) -> str:
    return str(fields.get("model_type") or config.get("model_type") or "").strip().lower()


def language_model(config: Fields) -> Fields:
    """The language model's fields, with those of its feed-forward section."""
    if re.match("ernie4_5.*_vl", str(config.get("model_type"))):
        # Its lists are [text, vision], not one entry a layer.
        config = {k: v[:1] if k.startswith("moe_") and isinstance(v, list) else v for k, v in config.items()}
    nested = [name for name in _LANGUAGE if isinstance(config.get(name), dict)]
    if nested:
        inner = [language_model(config[name]) for name in nested]
        fields = next((found for found in inner if _has(found, EXPERTS)), None)
        if fields is not None:
            for other in (config, *inner):
                for names in (EXPERTS, TOP_K, _EXPERT_WIDTH):
                    here, there = size_in(fields, names), size_in(other, names)
                    if here and there and here != there:
                        name = next(name for name in names if name in other)
                        raise UsageError(f"{name} is {there} in one section of the config, and {here} in another")
            return fields
        if not _has(config, EXPERTS):
            return inner[0]
    fields = dict(config)
    for section in _FEED_FORWARD:
        if isinstance(config.get(section), dict):
            for name, value in config[section].items():
                if name in EXPERTS + TOP_K + _EXPERT_WIDTH and fields.get(name) not in (None, value):
                    raise UsageError(f"{name} is {shown(fields[name])}, but {section}.{name} is {shown(value)}")
                # DBRX's section is saved with a `hidden_size` that the model ignores.
                if name not in (*_HIDDEN, "model_type"):
                    fields[name] = value
    return fields


def _has(fields: Fields, names: tuple[str, ...]) -> bool:
    return any(fields.get(name) is not None for name in names)


def size_in(fields: Fields, names: tuple[str, ...]) -> int | None:
    """The one value given under any of `names`. Null and 0 mean none, for the model or for a layer in a list."""
    found: dict[int, str] = {}
    for name in names:
        given = fields.get(name)
        for value in given if isinstance(given, list) else [given]:
            if value is None:
                continue
            size = whole(value)
            if size is None or not 0 <= size <= _LARGEST:
                raise UsageError(f"{name} must be a whole number from 1 to {_LARGEST}, not {not_a_number(value)}")
            if size:
                found.setdefault(size, name)
    if len(found) > 1:
        (first, name), (second, other) = list(found.items())[:2]
        if name == other:
            raise UsageError(f"{name} differs between layers ({first} and {second}); give a config with one of them")
        raise UsageError(f"{name} is {first}, but {other} is {second}; remove the wrong one")
    return next(iter(found), None)


def _required(fields: Fields, names: tuple[str, ...], what: str) -> int:
    size = size_in(fields, names)
    if size is None:
        raise UsageError(f"cannot read the {what}: {_absent(fields, names)}")
    return size


def _absent(fields: Fields, names: tuple[str, ...]) -> str:
    for name in names:
        if name in fields:
            return f"{name} is {'null' if fields[name] is None else shown(fields[name])}"
    return f"the field {names[0]} is missing" + (f" (also looked for {', '.join(names[1:])})" if names[1:] else "")


def _experts(fields: Fields) -> int:
    dense = "this is a dense model, or its experts cannot be read"
    for switch in ("enable_moe_block", "is_moe", "use_moe"):
        if fields.get(switch) is False:
            raise UsageError(f"this is a dense model: {switch} is false, so num_experts does not apply")
    experts = size_in(fields, EXPERTS)
    if experts is None:
        raise UsageError(f"{dense}: {_absent(fields, EXPERTS)}")
    for name in EXPERTS:
        if whole(fields.get(name)) in (0, 1):
            raise UsageError(f"{dense}: {name} is {fields[name]}")
    return experts


def _hidden(fields: Fields, family: str) -> int:
    latent = size_in(fields, (*_LATENT, "moe_hidden_size") if family.startswith("muse_spark") else _LATENT)
    if latent is not None:
        return latent
    for name, value in fields.items():
        if value and _UNKNOWN_LATENT.search(name):
            raise UsageError(
                f"cannot tell whether {shown(name)} is the width of the experts' input; if it is, name it "
                "moe_latent_size, and otherwise remove it"
            )
    return _required(fields, _HIDDEN, "hidden size")


def _intermediate(fields: Fields, family: str) -> int:
    width = size_in(fields, _EXPERT_WIDTH)
    if width is not None:
        return width
    plain = next((name for name in _ANY_WIDTH if name in fields), None)
    if plain is None:
        return _required(fields, _EXPERT_WIDTH + _ANY_WIDTH, "experts' intermediate size")
    if not family.startswith(_PLAIN_WIDTH_FAMILIES) and not _has(fields, ("dense_intermediate_size",)):
        signs = [name for name, value in fields.items() if value and name != plain and _OTHER_WIDTHS.search(name)]
        if signs or family.startswith(_OWN_WIDTH_FAMILIES) or any(name in fields for name in _EXPERT_WIDTH):
            raise UsageError(
                f"cannot read the experts' intermediate size: {_absent(fields, _EXPERT_WIDTH[:1])}, and in this "
                f"model {plain} may be the dense MLP's; add moe_intermediate_size"
            )
    return _required(fields, _ANY_WIDTH, "experts' intermediate size")
