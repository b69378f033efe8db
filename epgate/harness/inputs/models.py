"""What `--model` names: a preset, a config.json or a folder that holds one."""

import difflib
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from epgate.harness.errors import UsageError
from epgate.harness.inputs import families
from epgate.harness.inputs.files import MIB, decode, parse_json, read_bytes, reading
from epgate.harness.inputs.model_config import language_model, shape_of
from epgate.harness.inputs.model_form import PLAIN, ModelForm, form_of
from epgate.subjects.protocols import Activation, Geometry, RouterForm

# Quantised models list every layer in their config.
MAX_CONFIG_BYTES = 64 * MIB


@dataclass(frozen=True)
class Model:
    name: str
    hidden: int
    experts: int
    top_k: int
    intermediate: int
    form: ModelForm = PLAIN
    # The language model's part of config.json. A preset has none.
    config: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.hidden, self.experts, self.top_k, self.intermediate

    def geometry(self, tokens: int) -> Geometry:
        """In the model's own form."""
        return Geometry(*self.shape, tokens, **vars(self.form))


DEFAULT_MODEL = Model("default", hidden=128, experts=64, top_k=8, intermediate=32)


def _form(router: RouterForm, shared: int = 0, format: str = "bf16") -> ModelForm:
    return ModelForm(format=format, shared_intermediate=shared, router=router)


_DEEPSEEK_V4 = ModelForm(families.CLAMP, False, "mxfp4-fp8", 2048, families.ROUTERS["deepseek_v4"])
_GEMMA_4 = ModelForm(Activation("geglu"), router=families.ROUTERS["gemma4"])
_GPT_OSS = ModelForm(families.OPENAI, bias=True, format="mxfp4", router=families.GPT_OSS)
_GRANITE = _form(families.TOP_K_SOFTMAX)
_KIMI = replace(families.SIGMOID, scale=2.827)
_LLAMA_4 = ModelForm(shared_intermediate=8192, router=families.LLAMA_4, weight_on_input=True)
_NEMOTRON = ModelForm(Activation("relu2"), shared_intermediate=3712, router=replace(families.SIGMOID, scale=2.5))
_QWEN_3_5 = ModelForm(shared_intermediate=512, shared_gate=True)

# Each with its other names. The format is that of the checkpoint that the first name stands for.
_KNOWN = (
    (Model("dbrx", 6144, 16, 4, 10752), ()),
    (Model("deepseek-v2-lite", 2048, 64, 6, 1408, _form(families.UNNORMALISED, 2816)), ()),
    (
        Model("deepseek-v3", 7168, 256, 8, 2048, _form(families.DEEPSEEK_V3, 2048, "fp8-block")),
        ("deepseek-v3.1", "deepseek-v3.2", "deepseek-r1"),
    ),
    (Model("deepseek-v4-flash", 4096, 256, 6, 2048, _DEEPSEEK_V4), ()),
    (Model("gemma-4-26b", 2816, 128, 8, 704, _GEMMA_4), ("gemma-4-26b-a4b",)),
    (Model("glm-4.5", 5120, 160, 8, 1536, _form(replace(families.SIGMOID, scale=2.5), 1536)), ("glm-4.6",)),
    (Model("glm-4.5-air", 4096, 128, 8, 1408, _form(families.SIGMOID, 1408)), ()),
    (Model("gpt-oss-120b", 2880, 128, 4, 2880, _GPT_OSS), ("gpt-oss",)),
    (Model("gpt-oss-20b", 2880, 32, 4, 2880, _GPT_OSS), ()),
    (Model("granite-3.0-1b", 1024, 32, 8, 512, _GRANITE), ("granite-3.0-1b-a400m", "granite-1b", "granite")),
    (
        Model("granite-3.0-3b", 1536, 40, 8, 512, _GRANITE),
        ("granite-3.0-3b-a800m", "powermoe-3b", "granitemoe-powermoe-3b"),
    ),
    (Model("kimi-k2", 7168, 384, 8, 2048, _form(_KIMI, 2048, "fp8-block")), ("kimi",)),
    (Model("kimi-k2-thinking", 7168, 384, 8, 2048, _form(_KIMI, 2048, "int4")), ("kimi-k2.5",)),
    (Model("llama-4-maverick", 5120, 128, 1, 8192, _LLAMA_4), ("llama-4-maverick-17b-128e",)),
    (Model("llama-4-scout", 5120, 16, 1, 8192, _LLAMA_4), ("llama-4-scout-17b-16e",)),
    (Model("minimax-m2", 3072, 256, 8, 1536, _form(families.SIGMOID, 0, "fp8-block")), ()),
    (Model("mixtral-8x22b", 6144, 8, 2, 16384), ("mixtral-8x22b-v0.1",)),
    (Model("mixtral-8x7b", 4096, 8, 2, 14336), ("mixtral-8x7b-v0.1", "mixtral")),
    (Model("nemotron-3-nano", 2688, 128, 6, 1856, _NEMOTRON), ()),
    (
        Model("olmoe-1b-7b", 2048, 64, 8, 1024, _form(families.UNNORMALISED)),
        ("olmoe-1b-7b-0125", "olmoe-1b-7b-0924", "olmoe"),
    ),
    (Model("qwen3-235b", 4096, 128, 8, 1536), ("qwen3-235b-a22b",)),
    (Model("qwen3-30b", 2048, 128, 8, 768), ("qwen3-30b-a3b", "qwen3")),
    (Model("qwen3-next-80b", 2048, 512, 10, 512, _QWEN_3_5), ("qwen3-next-80b-a3b", "qwen3-next")),
    (Model("qwen3.5-35b", 2048, 256, 8, 512, _QWEN_3_5), ("qwen3.5-35b-a3b",)),
    (
        Model("qwen3.5-397b", 4096, 512, 10, 1024, replace(_QWEN_3_5, shared_intermediate=1024)),
        ("qwen3.5-397b-a17b", "qwen3.5"),
    ),
)
PRESETS = {model.name: model for model, _ in _KNOWN}


def _spelling(name: str) -> str:
    """A name without its case, separators and tuning: `Llama4_Scout-Instruct` is `llama-4-scout`."""
    name = name.strip().lower().replace("_", "-").replace("-instruct", "").removesuffix("-base")
    return name.replace("-", "")


_BY_SPELLING = {_spelling(name): model for model, aliases in _KNOWN for name in (model.name, *aliases)}


def read_model(text: str, base: Path | None = None) -> Model:
    """The model that `text` names. A relative path starts from `base`, or from the current folder."""
    path = (base or Path()) / os.path.expanduser(text)
    config = path / "config.json" if os.path.isdir(path) else path
    preset = _BY_SPELLING.get(_spelling(text))
    if preset is None and not (text and os.path.lexists(path)):
        raise UsageError(_unknown(text))
    if preset is not None and not os.path.isfile(config):
        return preset
    with reading(config):
        fields: Any = parse_json(decode(read_bytes(config, MAX_CONFIG_BYTES)))
        hidden, experts, top_k, intermediate = shape_of(fields)
        form = form_of(fields, experts, intermediate)
        model = Model(config.name, hidden, experts, top_k, intermediate, form, language_model(fields))
    if preset is not None and model.shape != preset.shape:
        raise UsageError(f"{text!r} names both a preset and {config}, and their shapes differ; write ./{text} for that")
    return replace(model, name=preset.name) if preset else model


def _unknown(text: str) -> str:
    spelling = _spelling(Path(text).name.removesuffix(".json"))
    close = difflib.get_close_matches(spelling, _BY_SPELLING, n=1, cutoff=0.7)
    hint = f" Did you mean {_BY_SPELLING[close[0]].name}?" if close else ""
    return f"model {text!r} is no preset, and there is no such file.{hint} Presets: {', '.join(PRESETS)}"
