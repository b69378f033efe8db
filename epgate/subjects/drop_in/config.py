"""The config that a drop-in module is built from: the model's own, at the sizes of the case."""

import inspect
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from epgate.subjects.protocols import Geometry

_LIBRARY_NAMES = {"geglu": "gelu_pytorch_tanh", "relu2": "relu2"}


def config_for(geometry: Geometry, stated: Mapping[str, Any]) -> Any:
    """`stated` is the language model's part of config.json, and is empty for a preset.

    It is of transformers' own class where the subject has imported that library and the library knows the model.
    """
    classes = getattr(sys.modules.get("transformers"), "CONFIG_MAPPING", {})
    known = stated.get("model_type") in classes
    config = classes[stated["model_type"]](**stated) if known else SimpleNamespace(**stated)
    for name, value in _form(geometry).items():
        if not hasattr(config, name):
            setattr(config, name, value)
    for name, size in _sizes(geometry).items():
        setattr(config, name, size)
    config._experts_implementation = getattr(config, "_experts_implementation", None) or "eager"
    return config


def constructor_arguments(module: type, config: Any) -> tuple[Any, ...]:
    """A module that asks for its layer's number gets the last, since the first layers are often of another sort."""
    layer = inspect.signature(module).parameters.get("layer_idx")
    return (config, config.num_hidden_layers - 1) if layer and layer.default is layer.empty else (config,)


def _sizes(geometry: Geometry) -> dict[str, int]:
    """Under each name that a family gives them."""
    shared = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")
    return {
        "hidden_size": geometry.hidden,
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), geometry.experts),
        **dict.fromkeys(("num_experts_per_tok", "experts_per_token", "top_k_experts"), geometry.top_k),
        **dict.fromkeys(("moe_intermediate_size", "intermediate_size"), geometry.intermediate),
        **dict.fromkeys(shared, geometry.shared_intermediate),
        "n_shared_experts": geometry.shared_intermediate // geometry.intermediate,
    }


def _form(geometry: Geometry) -> dict[str, Any]:
    router, activation = geometry.router, geometry.activation
    names = ("hidden_act", "hidden_activation", "mlp_hidden_act")
    return {
        **dict.fromkeys(names, _LIBRARY_NAMES.get(activation.name, "silu")),
        "swiglu_limit": activation.limit,
        "swiglu_alpha": activation.alpha,
        "scoring_func": router.scoring.removeprefix("topk-"),
        "norm_topk_prob": router.renormalise,
        "routed_scaling_factor": router.scale,
        "n_group": router.groups,
        "topk_group": router.top_groups,
        "mlp_bias": False,
        "moe_latent_size": None,
        "router_jitter_noise": 0.0,
        "rms_norm_eps": 1e-6,
        "num_hidden_layers": 1,
        "mlp_layer_types": ["moe"],
    }
