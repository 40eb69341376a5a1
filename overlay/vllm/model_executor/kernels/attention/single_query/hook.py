# SPDX-License-Identifier: Apache-2.0
"""What every GPU worker calls before it captures graphs. It needs nothing of CUDA's."""

from typing import TYPE_CHECKING

from vllm.config import VllmConfig
from vllm.model_executor.kernels.hopper.requirements import why_not_kernels
from vllm.model_executor.layers.attention import Attention
from vllm.overlay.fast_path import Checks, predicate, unless
from vllm.overlay.measured import on_any_rank
from vllm.overlay.paths.decode_attention import ENABLED, PATH

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker


def prepare_attention_layers(worker: "Worker") -> None:
    """Every rank of a tensor-parallel group has to call this."""
    if modules := candidates(worker.vllm_config):
        from vllm.model_executor.kernels.attention.single_query.start import attach

        attach(modules, worker.device)


def candidates(config: VllmConfig) -> list[Attention]:
    """The layers, a drafter's among them, unless the engine rules all out."""
    # vLLM's own tests of the worker give it a configuration without layers.
    layers = getattr(config.compilation_config, "static_forward_context", {})
    modules = [each for each in layers.values() if isinstance(each, Attention)]
    if modules and (reason := on_any_rank(why_not_engine(config))):
        PATH.report("off", reason)
        return []
    return modules


@predicate
def why_not_engine(config: VllmConfig) -> Checks:
    yield ENABLED.read() != "1", "VLLM_OVERLAY_DECODE_ATTENTION is 0"
    yield unless(why_not_kernels(config))
    yield (
        config.parallel_config.decode_context_parallel_size > 1
        or config.parallel_config.prefill_context_parallel_size > 1,
        "context parallelism is enabled",
    )
