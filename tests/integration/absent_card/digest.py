# SPDX-License-Identifier: Apache-2.0
"""For models whose kernels no CPU runs: a forward pass that only digests its inputs.

Its output is seeded by every tensor that the real one could read: its arguments and
the attention metadata. So the tokens change if one byte of those does. Under
`recording`, a model's graph digests the tensors that it was captured with.
"""

import copy
import sys
import zlib
from dataclasses import fields, is_dataclass

import torch

from tests.integration.absent_card import card, libraries, recording
from vllm_overlay.harness.absent import launches

_CANDIDATES = "vllm.models.deepseek_v41.nvidia.ops.candidate_indexer"


def install():
    from vllm.v1.attention.backends.mla import flashattn_mla
    from vllm.v1.attention.ops import shardq
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    # Memory that nothing has written then holds the same in every process.
    torch.use_deterministic_algorithms(True)
    launches.skip_deep_gemm(card.small(90), **libraries.DEEP_GEMM)
    launches.skip_flashinfer(card.small(90))
    flashattn_mla.get_scheduler_metadata = lambda **_: None
    shardq.ShardQWorkspace = lambda *_, **__: None  # It maps the other ranks' memory.
    load_model = GPUModelRunner.load_model

    def load_and_replace(runner, *arguments, **options):
        load_model(runner, *arguments, **options)
        config = runner.model_config
        if kda := sys.modules.get("vllm.models.kimi_k3.nvidia.kda_metadata"):
            kda.current_platform = copy.copy(kda.current_platform)
            kda.current_platform.device_type = "cpu"  # It checks its tensors' device.
        if v41 := sys.modules.get(_CANDIDATES):
            v41._candidate_rows = _candidate_rows
        for model in filter(None, (runner.get_model(), runner.get_draft_model())):
            model.forward = _forward(config.get_hidden_size(), config.dtype)

    GPUModelRunner.load_model = load_and_replace


def _forward(width, dtype):
    from vllm.forward_context import get_forward_context

    def forward(**inputs):
        context = get_forward_context()
        tensors = list(_tensors([inputs, context.attn_metadata, context.slot_mapping]))
        output = torch.empty(inputs["positions"].shape[-1], width, dtype=dtype)
        _digest(output, tensors)
        given = inputs.get("hidden_states", output)
        # A drafter of a model with several residual streams hands them all on.
        copies = given.shape[-1] // width
        return (output, output.repeat(1, copies)) if copies > 1 else output

    return forward


@recording.kernel
def _candidate_rows(starts, lengths, keys, owners, ratio):
    """A CuTe kernel: each query's number of compressed keys, and its request."""
    request = torch.repeat_interleave(starts.diff().long())
    later = starts[1:][request] - 1 - torch.arange(len(request))
    keys[: len(request)] = (lengths[request] - later).clamp(min=0) // ratio
    owners[: len(request)] = request


@recording.kernel
def _digest(output, tensors):
    seed = 0
    for each in tensors:
        seed = zlib.crc32(
            each.new_empty(each.numel())
            .copy_(each.flatten())
            .view(torch.uint8)
            .numpy(),
            seed,
        )
    output.normal_(generator=torch.Generator().manual_seed(seed))


def _tensors(value):
    if torch.is_tensor(value):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)
    elif isinstance(value, dict):
        yield from _tensors([value[name] for name in sorted(value)])
    elif is_dataclass(type(value)):
        yield from _tensors([getattr(value, each.name) for each in fields(value)])
