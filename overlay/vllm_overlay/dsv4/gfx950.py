# SPDX-License-Identifier: Apache-2.0
"""Run vLLM's gfx950 code where there is no such GPU. Its kernels are plain Triton."""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

import vllm.v1.attention.ops.rocm_aiter_mla_sparse as ops
from vllm.platforms import current_platform
from vllm_overlay.errors import OverlayError

# Of an MI355X. The number of splits depends on it.
COMPUTE_UNITS = 256


def rocm_attention() -> ModuleType:
    """vLLM's module of DeepSeek-V4's attention on ROCm."""
    # Apart from the rest, which has to see the GPU as it is.
    importlib.import_module("vllm.models.deepseek_v4")
    if not current_platform.is_rocm():
        gpu = SimpleNamespace(gcnArchName="gfx950")
        with mock.patch("torch.cuda.get_device_properties", return_value=gpu):
            importlib.import_module("vllm.platforms.rocm")
    return importlib.import_module("vllm.models.deepseek_v4.amd.rocm")


@contextmanager
def as_gfx950(compute_units: int = COMPUTE_UNITS) -> Iterator[None]:
    if current_platform.is_rocm() and not ops._ON_GFX950:
        raise OverlayError(
            "this runs the gfx950 kernels, which other AMD GPUs do not use. Run it on "
            "an MI350X or MI355X."
        )
    with ExitStack() as stack:

        def replace(owner: object, name: str, value: object) -> None:
            stack.enter_context(mock.patch.object(owner, name, value))

        replace(ops, "_decode_cu_count", lambda: compute_units)
        if not current_platform.is_rocm():
            kernel = ops._sparse_attn_decode_gfx950_partial_kernel
            run = kernel.run

            def run_anywhere(*args: Any, waves_per_eu: int = 0, **kwargs: Any) -> Any:
                return run(*args, **kwargs)

            replace(kernel, "run", run_anywhere)
            replace(ops, "_ON_GFX950", True)
        if current_platform.is_cpu():
            replace(torch.Tensor, "is_cpu", False)
        yield
