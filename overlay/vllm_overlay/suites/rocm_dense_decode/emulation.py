# SPDX-License-Identifier: Apache-2.0
"""Run vLLM's code for gfx950 or gfx942 on any device. Its kernels are plain Triton."""

import importlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

import vllm.v1.attention.ops.rocm_aiter_mla_sparse as ops
from vllm.platforms import current_platform
from vllm_overlay.core.errors import OverlayError

try:
    from vllm.v1.attention.ops.rocm_aiter_mla_sparse import (
        _sparse_attn_decode_chunked_partial_kernel as partial_kernel,
    )
except ImportError:  # Its name in vLLM 0.35.0.
    from vllm.v1.attention.ops.rocm_aiter_mla_sparse import (
        _sparse_attn_decode_gfx950_partial_kernel as partial_kernel,
    )

# Of an MI355X and an MI300X. The number of splits depends on it.
COMPUTE_UNITS = 256
_COMPUTE_UNITS = {"gfx950": COMPUTE_UNITS, "gfx942": 304}
# The heads of one rank in checks and benchmarks. gfx942's kernel takes 32 at a time.
HEADS = {"gfx950": 16, "gfx942": 32}


def rocm_attention() -> ModuleType:
    """vLLM's module of DeepSeek-V4's attention on ROCm."""
    # Apart from the rest, which has to see the GPU as it is.
    importlib.import_module("vllm.models.deepseek_v4")
    if not current_platform.is_rocm():
        gpu = SimpleNamespace(gcnArchName="gfx950")
        with mock.patch("torch.cuda.get_device_properties", return_value=gpu):
            importlib.import_module("vllm.platforms.rocm")
    return importlib.import_module("vllm.models.deepseek_v4.amd.rocm")


def architectures() -> list[str]:
    """Those that take dense rows on this vLLM. An AMD GPU can run only its own."""
    # Only here, because the rest of this module also drives stock vLLM.
    from vllm.models.deepseek_v4.amd import dense_decode

    present = {"gfx950": ops._ON_GFX950, "gfx942": ops._ON_GFX942}
    known = ["gfx950", *["gfx942"] * dense_decode.SERVES_GFX942]
    return [each for each in known if present[each] or not current_platform.is_rocm()]


def as_gfx950(compute_units: int = COMPUTE_UNITS) -> AbstractContextManager[None]:
    return as_architecture("gfx950", compute_units)


@contextmanager
def as_architecture(name: str, compute_units: int | None = None) -> Iterator[None]:
    if current_platform.is_rocm() and name not in architectures():
        raise OverlayError(
            f"this runs the {name} kernels, which this AMD GPU does not use. Run it on "
            "an MI350X or MI355X, or from vLLM 0.36.0 on an MI300X or MI325X."
        )
    run = partial_kernel.run

    def run_anywhere(*args: Any, waves_per_eu: int = 0, **kwargs: Any) -> Any:
        return run(*args, **kwargs)

    units = compute_units or _COMPUTE_UNITS[name]
    changes: list[Any] = [mock.patch.object(ops, "_decode_cu_count", lambda: units)]
    if not current_platform.is_rocm():
        changes += [
            mock.patch.object(partial_kernel, "run", run_anywhere),
            mock.patch.object(ops, "_ON_GFX950", name == "gfx950"),
            mock.patch.object(ops, "_ON_GFX942", name == "gfx942"),
            mock.patch.object(rocm_attention(), "_ON_GFX950", name == "gfx950"),
        ]
    if current_platform.is_cpu():
        changes.append(mock.patch.object(torch.Tensor, "is_cpu", False))
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(change)
        yield
