# SPDX-License-Identifier: Apache-2.0
"""What `vllm-overlay explain` says of this patch."""

from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm_overlay.harness.outlook import Outlook, only_for

# The builders of attention metadata that call the planner.
_BUILDERS = (
    "vllm.models.minimax_m3.nvidia.indexer_msa.MiniMaxM3IndexerMSAMetadataBuilder",
    "vllm.models.minimax_m3.nvidia.sparse_attention_msa.MiniMaxM3SparseMSAMetadataBuilder",
)


def outlook(runner: GPUModelRunner) -> Outlook:
    groups = (group for groups in runner.attn_groups for group in groups)
    used = (group.backend.get_builder_cls() for group in groups)
    if any(f"{each.__module__}.{each.__name__}" in _BUILDERS for each in used):
        return Outlook(True, ["MSA plans its attention tiles in waves."])
    return only_for("MiniMax-M3 where vLLM runs MSA, as on a B200")
