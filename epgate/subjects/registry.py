"""The built-in subjects by name. Nothing here imports one."""

_FAMILIES = {
    "qwen3": "Qwen3",
    "qwen3.5": "Qwen35",
    "deepseek-v3": "DeepSeekV3",
    "deepseek-v4": "DeepSeekV4",
    "gpt-oss": "GptOss",
    "nemotron": "Nemotron",
    "gemma-4": "Gemma4",
    "llama-4": "Llama4",
}

BUILT_IN = {
    "canonical-combine": "epgate.subjects.kernels.subject:CanonicalCombine",
    "all-to-all": "epgate.subjects.transports.all_to_all:AllToAll",
    "bridge": "epgate.subjects.bridge.subject:BridgeExperts",
    "bridge-wgrad-beta": "epgate.subjects.bridge.subject:WgradBeta",
    "bridge-wgrad-add": "epgate.subjects.bridge.subject:WgradAdd",
    "deepep-bridge": "epgate.subjects.bridge.deepep:DeepEPBridge",
    "grouped-mm": "epgate.subjects.adapters.grouped_mm:GroupedMM",
    "grouped-mm-wgrad": "epgate.subjects.adapters.grouped_mm:GroupedMMWgrad",
    "sonic-moe": "epgate.subjects.adapters.sonic_moe:SonicMoe",
    "redundant-experts": "epgate.subjects.redundant.subject:RedundantExperts",
    "moonep": "epgate.subjects.adapters.moonep:MoonEP",
    "sglang-ep-gather": "epgate.subjects.adapters.sglang:EpGather",
    "deepep-normal": "epgate.subjects.adapters.deepep.normal:Normal",
    "deepep-normal-fp8": "epgate.subjects.adapters.deepep.normal:NormalFP8",
    "deepep-normal-ue8m0": "epgate.subjects.adapters.deepep.normal:NormalUE8M0",
    "deepep-canonical": "epgate.subjects.adapters.deepep.canonical:Canonical",
    "deepep-low-latency": "epgate.subjects.adapters.deepep.low_latency:LowLatency",
    "deepep-low-latency-fp8": "epgate.subjects.adapters.deepep.low_latency:LowLatencyFP8",
    "deepep-low-latency-pow2": "epgate.subjects.adapters.deepep.low_latency:LowLatencyPow2",
    "deepep-low-latency-ue8m0": "epgate.subjects.adapters.deepep.low_latency:LowLatencyUE8M0",
    "deepep-low-latency-logfmt": "epgate.subjects.adapters.deepep.low_latency:LowLatencyLogFMT",
    "transformers-eager": "epgate.subjects.adapters.transformers_moe:Eager",
    "transformers-batched-mm": "epgate.subjects.adapters.transformers_moe:BatchedMM",
    "transformers-grouped-mm": "epgate.subjects.adapters.transformers_moe:GroupedMM",
    "transformers-ep": "epgate.subjects.adapters.transformers_moe:ExpertParallel",
    "transformers-qwen3.5-experts": "epgate.subjects.adapters.transformers_experts:Qwen35",
    "transformers-deepseek-v3-experts": "epgate.subjects.adapters.transformers_experts:DeepSeekV3",
    "transformers-deepseek-v4-experts": "epgate.subjects.adapters.transformers_experts:DeepSeekV4",
    "transformers-gpt-oss-experts": "epgate.subjects.adapters.transformers_experts:GptOss",
    "transformers-nemotron-experts": "epgate.subjects.adapters.transformers_experts:Nemotron",
    "transformers-gemma-4-experts": "epgate.subjects.adapters.transformers_experts:Gemma4",
    "transformers-llama-4-experts": "epgate.subjects.adapters.transformers_experts:Llama4",
    "torchtitan": "epgate.subjects.adapters.torchtitan_dispatcher:TorchTitan",
    "megatron": "epgate.subjects.adapters.megatron_dispatcher:Megatron",
    "megatron-router": "epgate.subjects.adapters.megatron_router:MegatronRouter",
    "vllm": "epgate.subjects.adapters.vllm.experts:FusedExperts",
    "vllm-router": "epgate.subjects.adapters.vllm.router:Router",
    "vllm-mxfp4": "epgate.subjects.adapters.vllm.mxfp4:Mxfp4",
    "vllm-modular": "epgate.subjects.adapters.vllm.modular:Modular",
    "deepgemm": "epgate.subjects.adapters.deepgemm:DeepGemm",
    "torchao-mxfp8": "epgate.subjects.adapters.torchao_mxfp8:EmulatedMxfp8",
    "liger": "epgate.subjects.adapters.liger:Liger",
    **{
        f"transformers-{family}-{kind}": f"epgate.subjects.adapters.transformers_{kind}s:{name}"
        for family, name in _FAMILIES.items()
        for kind in ("router", "block")
    },
}

# What `run` measures when no subject is named.
DEFAULT = [
    "canonical-combine",
    "all-to-all",
    "redundant-experts",
    "grouped-mm",
    "grouped-mm-wgrad",
    "bridge",
    "bridge-wgrad-beta",
    "bridge-wgrad-add",
]
