# SPDX-License-Identifier: Apache-2.0
"""Say why an engine gets no step graphs, or none for its sampler."""

from vllm.config import VllmConfig
from vllm.model_executor.offloader.base import NoopOffloader, get_offloader
from vllm.overlay import reasons, steps
from vllm.overlay.device import Device, current_device, why_not_device
from vllm.overlay.paths.step_graphs import MOST_REQUESTS
from vllm.overlay.reasons import Checks, Reason, predicate, unless
from vllm.overlay.steps import name_of, unverified
from vllm.overlay.watch import why_altered
from vllm.utils.platform_utils import is_uva_available
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.attention.backends.flash_attn import (
    FlashAttentionMetadataBuilder,
    _get_sliding_window_configs,
)
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.step_graphs.stages import (
    input_stages,
    sampling_stages,
    unknown_stage,
)
from vllm.v1.worker.utils import groups_with_metadata_builders

NO_MODEL_GRAPH = Reason(
    "no decode batch has a FULL graph of the model", reasons.USE_GRAPHS
)
_SAMPLER = "vllm.v1.worker.gpu.sample.sampler.Sampler"
_PROCESSORS = [
    "vllm.v1.worker.gpu.sample.logit_bias.LogitBiasState",
    "vllm.v1.worker.gpu.sample.penalties.PenaltiesState",
    "vllm.v1.worker.gpu.sample.bad_words.BadWordsState",
]


@predicate
def why_not_config(config: VllmConfig, device: Device) -> Checks:
    """What the configuration and the card decide."""
    yield not MOST_REQUESTS.read(), reasons.setting(MOST_REQUESTS.name, "off")
    yield unless(why_not_device(device))
    yield unless(steps.why_not_plain(config))


@predicate
def why_not_steps(runner: GPUModelRunner) -> Checks:
    """Adds what only the loaded model and its backends tell."""
    yield unless(steps.why_not_runner(runner))
    yield unless(why_not_config(runner.vllm_config, current_device()))
    yield not is_uva_available(), "the GPU cannot read pinned host memory"
    yield type(get_offloader()) is not NoopOffloader, reasons.OFFLOADED
    yield runner.batch_sharder is not None, "sampling is sharded by batch"
    yield runner.req_states.num_reqs, "the engine already holds requests"
    mode = runner.cudagraph_manager.cudagraph_mode
    yield not mode.has_full_cudagraphs(), NO_MODEL_GRAPH
    for groups in () if steps.replays_metadata(runner) else runner.attn_groups:
        for group in groups_with_metadata_builders(groups):
            advice = steps.to_get_default_backend(
                runner.vllm_config, group.kv_cache_spec
            )
            builder = steps.for_text(group.get_metadata_builder())
            if not steps.plans_on_host(builder):
                yield unless(_why_not_builder(builder, advice))
    yield unless(why_altered(input_stages(runner)))
    yield unless(unknown_stage())


@predicate
def _why_not_builder(
    builder: AttentionMetadataBuilder, advice: str | None = None
) -> Checks:
    yield name_of(builder) not in steps.BUILDERS, Reason(unverified(builder), advice)
    yield getattr(builder, "is_nvfp4", False), "its NVFP4 cache is planned on the host"
    # In these cases, FlashAttention 3's schedule depends on the longest sequence.
    yield (
        getattr(builder, "max_num_splits", None) == 0
        and getattr(builder, "aot_schedule", True),
        "FlashAttention chooses its splits on the host",
    )
    if isinstance(builder, FlashAttentionMetadataBuilder):
        # The builder itself finds this out only in its first call.
        windows = list(_get_sliding_window_configs(builder.vllm_config))
        yield (
            builder.aot_schedule
            and len(windows) == 1
            and windows[0] not in (None, (-1, -1)),
            "FlashAttention schedules a sliding window on the host",
        )
        yield builder.use_doc_segments, "attention is split by document"


@predicate
def why_not_sampling(runner: GPUModelRunner) -> Checks:
    """The input graphs serve all the same. A request can add a reason of its own."""
    sampler = runner.sampler
    yield name_of(sampler) != _SAMPLER, unverified(sampler)
    yield (
        list(map(name_of, sampler.logits_processors)) != _PROCESSORS,
        "the engine has a custom logits processor",
    )
    yield sampler.trace_replay_state is not None, "trace replay is on"
    yield sampler.return_sampling_mask, "sampling masks are returned"
    yield (
        runner.speculator and runner.speculator.draft_logits is not None,
        "verification reads the drafter's logits",
    )
    yield (
        not topk_topp_triton.is_supported(runner.vocab_size),
        "vLLM's top-k kernel does not take this vocabulary",
    )
    yield unless(why_altered(sampling_stages(runner)))
