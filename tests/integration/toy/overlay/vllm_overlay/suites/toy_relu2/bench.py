# SPDX-License-Identifier: Apache-2.0
"""`bench toy`: the kernel's twin on the CPU, against torch."""

from functools import partial
from pathlib import Path
from timeit import timeit

from vllm_overlay.core import launch
from vllm_overlay.harness import results


def bench(calls: int, output: Path | None) -> None:
    launch.enable("toy-relu2")
    import torch

    from vllm.model_executor.kernels.toy_relu2 import Relu2
    from vllm_overlay.harness.cpu_cuda import kernels_on

    x, arms = torch.ones(1, 64).bfloat16(), (lambda x: x.relu() ** 2, Relu2(64))
    with kernels_on("cpu"):
        assert torch.equal(arms[0](x), arms[1](x))
        stock, ours = (timeit(partial(n, x), number=calls) * 1e6 for n in arms)
    results.save(output, [results.Row("toy", {"calls": calls}, None, stock, ours)])
