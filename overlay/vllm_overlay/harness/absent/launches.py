# SPDX-License-Identifier: Apache-2.0
"""Build and launch no kernel while a model loads.

The libraries stay installed and importable, so that vLLM chooses among them as usual.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from vllm_overlay.harness.absent.cards import Card
from vllm_overlay.harness.absent.device import constant


def skip_all(card: Card) -> None:
    import triton

    compile_for(card.amd_architecture or card.capability)
    triton.JITFunction.run = constant()
    with suppress(ImportError):
        skip_deep_gemm(card)
    with suppress(ImportError):
        skip_flashinfer(card)
    with suppress(ImportError):
        describe_to_humming(card)
        _skip_humming()


def compile_for(architecture: int | str, device: int = 0) -> None:
    """Have Triton build for a compute capability, such as 80, or for "gfx950"."""
    # Late, since importing Triton decides whether it interprets.
    import triton
    from triton.backends.compiler import GPUTarget

    backend, warp = ("cuda", 32) if isinstance(architecture, int) else ("hip", 64)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=constant(device),
            get_current_stream=constant(0),
            get_current_target=constant(GPUTarget(backend, architecture, warp)),
        )
    )


def skip_deep_gemm(card: Card, **others: Callable[..., Any]) -> None:
    import vllm.third_party.deep_gemm as deep_gemm

    answers = {
        "get_num_sms": constant(card.processors),
        "get_mk_alignment_for_contiguous_layout": constant(128),
        "get_theoretical_mk_alignment_for_contiguous_layout": constant(128),
        # On Hopper, a weight's FP32 scales stay as they are.
        "transform_sf_into_required_layout": lambda sf, **_: sf,
        "get_mn_major_tma_aligned_tensor": lambda sf: sf,
    } | others
    for name, _ in inspect.getmembers(deep_gemm._C, callable):
        if not name.startswith("_"):
            setattr(deep_gemm, name, answers.get(name, constant()))


class _Module:
    def __getattr__(self, _: str) -> Callable[..., None]:
        return constant()


def skip_flashinfer(card: Card) -> None:
    from flashinfer.jit.core import JitSpec

    JitSpec.build_and_load = constant(_Module())
    # It asks a tensor's device, which here is the CPU.
    for name, module in list(sys.modules.items()):
        if name.startswith("flashinfer.") and "get_compute_capability" in vars(module):
            answer = constant(divmod(card.capability, 10))
            vars(module)["get_compute_capability"] = answer


def describe_to_humming(card: Card) -> None:
    from humming import device, tune

    major, minor = divmod(card.capability, 10)
    facts = SimpleNamespace(
        index=0,
        name=card.name,
        is_ppu=False,
        sm_count=card.processors,
        sm_major=major,
        sm_minor=minor,
        sm_version=card.capability,
        max_smem_size=card.shared_kib << 10,
        l2_cache_size=50 << 20,
        max_registers_per_sm=65536,
        max_threads_per_block=1024,
        max_threads_per_sm=2048,
    )
    extension = SimpleNamespace(_DeviceInfo=constant(facts))
    device._get_device_info_extension = constant(extension)
    new = device.DeviceInfo.__new__
    device.DeviceInfo.__new__ = lambda cls, *_: new(cls, 0)
    tune.get_heuristics_config = constant([])


def _skip_humming() -> None:
    from cuda.bindings import driver
    from humming.jit.runtime import KernelRuntime

    KernelRuntime.prepare = KernelRuntime.load_cubin = constant()
    driver.cuLaunchKernelEx = constant()
