# SPDX-License-Identifier: Apache-2.0
"""What every patch that replays part of a step asks of the engine."""

from typing import TYPE_CHECKING, Any

from vllm.config import VllmConfig
from vllm.model_executor.models.interfaces import supports_realtime
from vllm.overlay import reasons
from vllm.overlay.device import OTHER_GPUS
from vllm.overlay.reasons import Checks, Reason, predicate
from vllm.overlay.watch import full_name
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.attention.backends import composite
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_RUNNER = "vllm.v1.worker.gpu.model_runner.GPUModelRunner"
_MANAGER = "vllm.v1.worker.gpu.cudagraph_utils.ModelCudaGraphManager"
_MODEL_STATES = (
    "vllm.v1.worker.gpu.model_states.default.DefaultModelState",
    "vllm.v1.worker.gpu.model_states.mamba_hybrid.MambaHybridModelState",
    "vllm.models.qwen4_exp.nvidia.model_state.Qwen4ExpModelState",
    "vllm.models.kimi_k3.nvidia.model_state.KimiK3ModelState",
)
# These have graphs of their own for a decode's attention metadata, on several streams.
_REPLAYING_STATES = (
    (
        "vllm.models.deepseek_v41.nvidia.specialized_decode.runtime.model_state"
        ".DeepseekV41MetadataGraphModelState"
    ),
)
# For a batch of decodes, what these launch depends on its shape alone, and reads the
# lengths on the GPU. None sizes a buffer, or takes a branch, by vLLM's largest prefill
# graph. They are named, not imported, since most are another model's.
BUILDERS = (
    "vllm.v1.attention.backends.flash_attn.FlashAttentionMetadataBuilder",
    "vllm.v1.attention.backends.gdn_attn.GDNAttentionMetadataBuilder",
    "vllm.v1.attention.backends.mamba2_attn.Mamba2AttentionMetadataBuilder",
    "vllm.v1.attention.backends.short_conv_attn.PleShortConvAttentionMetadataBuilder",
    "vllm.v1.attention.backends.triton_attn.TritonAttentionMetadataBuilder",
    "vllm.v1.attention.backends.mla.flashmla_sparse.FlashMLASparseMetadataBuilder",
    (
        "vllm.v1.attention.backends.mla.flashattn_mla_sparse"
        ".FlashAttnMLASparseMetadataBuilder"
    ),
    "vllm.models.kimi_k3.nvidia.kda_metadata.KimiK3KDAMetadataBuilder",
    "vllm.models.qwen4_exp.common.qsa_indexer.QSAIndexerMetadataBuilder",
    "vllm.models.qwen4_exp.nvidia.qsa.Qwen4ExpQSANvidiaMetadataBuilder",
    "vllm.v1.attention.backends.mla.flashattn_mla.FlashAttnMLAMetadataBuilder",
    "vllm.v1.attention.backends.mla.indexer.DeepseekV32IndexerMetadataBuilder",
    "vllm.models.deepseek_v4.compressor.CompressorMetadataBuilder",
    "vllm.models.deepseek_v4.sparse_mla.DeepseekV4FlashMLAMetadataBuilder",
    "vllm.models.deepseek_v4.nvidia.flashmla.DeepseekSparseSWAFlashMLAMetadataBuilder",
)
# These plan each step on the host, as on stock. Nor do they depend on a prefill graph.
_PLANNERS = ("vllm.v1.attention.backends.flashinfer.FlashInferMetadataBuilder",)
_DRAFTERS = (
    "vllm.v1.worker.gpu.spec_decode.mtp.speculator.MTPSpeculator",
    "vllm.v1.worker.gpu.spec_decode.eagle.speculator.EagleSpeculator",
    "vllm.v1.worker.gpu.spec_decode.dflash.speculator.DFlashSpeculator",
    "vllm.v1.worker.gpu.spec_decode.dspark.speculator.DSparkSpeculator",
    "vllm.v1.worker.gpu.spec_decode.gemma4.speculator.Gemma4Speculator",
    "vllm.v1.worker.gpu.spec_decode.ngram.speculator.NgramGPUSpeculator",
    "vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator.StandaloneARSpeculator",
)
_ADVICE = {
    f"{kind} parallelism": reasons.use_tensor_parallelism(kind)
    for kind in ("pipeline", "context")
} | {
    "microbatching": reasons.MICROBATCHING.advice,
    "expert load balancing": reasons.EPLB.advice,
    "LoRA": reasons.LORA.advice,
    "adaptive verification": "Leave out enable_adaptive_verification.",
}


@predicate
def why_not_plain(config: VllmConfig) -> Checks:
    """Each of these features adds host work of its own to a step."""
    model, parallel = config.model_config, config.parallel_config
    cache, speculation = config.cache_config, config.speculative_config
    features = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "microbatching": parallel.use_ubatching,
        "expert load balancing": parallel.enable_eplb,
        "LoRA": config.lora_config,
        "fault tolerance": parallel.enable_fault_tolerance,
        "an encoder cache connector": config.ec_transfer_config,
        "auxiliary output": config.aux_output_config.enabled,
        "HiSparse": config.attention_config.hisparse_config,
        "pooling": model.runner_type != "generate",
        "prompt embeddings": model.enable_prompt_embeds,
        "a window that spares the prompt": model.rswa_window is not None,
        "fast prefill with shared KV": cache.kv_sharing_fast_prefill,
        "ReplaySSM or RecoverSSM": cache.use_replayssm or cache.use_kda_recoverssm,
        "adaptive verification": speculation
        and speculation.enable_adaptive_verification,
    }
    for feature, is_used in features.items():
        yield is_used, Reason(f"they do not support {feature}", _ADVICE.get(feature))


@predicate
def why_not_runner(runner: "GPUModelRunner") -> Checks:
    manager, state = runner.cudagraph_manager, runner.model_state
    yield name_of(manager) != _MANAGER, unverified(manager)
    yield name_of(runner) != _RUNNER, unverified(runner)
    yield name_of(state) not in _MODEL_STATES + _REPLAYING_STATES, unverified(state)
    yield getattr(state, "host_staged_modules", ()), "embeddings are kept on the host"
    text = getattr(state, "language_model", None)
    yield (
        getattr(text, "specialized_decode", None) is not None,
        "the model has a decode backend of its own",
    )
    yield supports_realtime(runner.get_model()), "media may come with any token"
    yield (
        runner.speculative_config and name_of(runner.speculator) not in _DRAFTERS,
        unverified(runner.speculator),
        "Draft with MTP, EAGLE, DFlash, DSpark, n-grams or a draft model.",
    )


def to_get_default_backend(config: VllmConfig, spec: KVCacheSpec) -> str | None:
    """Advice, if a setting took this layer from the backend that it has by default."""
    model = config.model_config
    if not isinstance(spec, AttentionSpec):
        return None
    if config.attention_config.backend:
        return reasons.USE_DEFAULT_ATTENTION
    if spec.dtype != model.dtype and not model.use_mla:
        return reasons.use_unquantized_cache(model.dtype)
    return None


def plans_on_host(builder: AttentionMetadataBuilder) -> bool:
    """Other GPUs have these by default. No GPU has run them with the graphs."""
    return OTHER_GPUS.read() == "1" and name_of(builder) in _PLANNERS


def replays_metadata(runner: "GPUModelRunner") -> bool:
    """Its model state then prepares each step as on stock, with all of its builders."""
    return name_of(runner.model_state) in _REPLAYING_STATES


def for_text(builder: AttentionMetadataBuilder) -> AttentionMetadataBuilder:
    """vLLM pairs two backends where images attend in both directions."""
    if type(builder).__module__ != composite.__name__:
        return builder
    pair: Any = builder
    return pair._builders[pair.routing.capture_variant]


def name_of(value: object) -> str:
    return full_name(type(value))


def unverified(value: object) -> str:
    return f"{type(value).__name__} has not been verified with them"
