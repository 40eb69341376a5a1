# SPDX-License-Identifier: Apache-2.0
"""Run calls as a CUDA graph, or as the CPU twin's, with the fusions on."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch

from vllm.model_executor.kernels.fusions import ops
from vllm.model_executor.kernels.fusions.launch import Small
from vllm.model_executor.kernels.jit import fusing
from vllm_overlay.harness.cpu_cuda import capturing, kernels_on

DTYPES = torch.bfloat16, torch.float16


@contextmanager
def installed(device):
    """Yields the counts of the fusions."""
    counts = Counter()
    with (
        kernels_on(device) as card,
        mock.patch.dict(ops.kernels, {n: Small(n, card.has_fp8) for n in DTYPES}),
        mock.patch.object(fusing, "count", lambda name: counts.update([name])),
    ):
        yield counts


def in_a_graph(call, device):
    """What it returns after a replay."""
    if device == "cpu":
        with capturing():
            return call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = call()
    graph.replay()
    torch.cuda.synchronize()
    return outputs
