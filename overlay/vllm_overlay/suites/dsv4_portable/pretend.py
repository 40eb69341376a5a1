# SPDX-License-Identifier: Apache-2.0
"""Tell vLLM on Hopper that the GPU is an older one, in each of its processes.

vLLM's JIT compilers still build for the real GPU. With VLLM_OVERLAY_OTHER_GPUS=1, our
CUDA kernels get the older one's instructions, shared memory and fewest SMs.
"""

import importlib
import importlib.util
import os
import sys
from dataclasses import replace
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from vllm_overlay.core import launch
from vllm_overlay.harness.absent.cards import CARDS

_DEEP_GEMM = ("deep_gemm", "vllm.third_party.deep_gemm")
_FLASH_MLA = ("flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata")


def variables(directory: Path, capability: int) -> dict[str, str]:
    """Write a vLLM plugin under `directory`. These variables make vLLM find it."""
    root = directory / f"sm_{capability}"
    package = root / "pretend-0.dist-info"
    package.mkdir(parents=True, exist_ok=True)
    (package / "METADATA").write_text("Name: pretend\nVersion: 0\n")
    (package / "entry_points.txt").write_text(
        f"[vllm.platform_plugins]\npretend = {__name__}:sm_{capability}\n"
        f"[vllm.general_plugins]\nforbid = {__name__}:forbid_hopper_libraries\n"
        f"build = {__name__}:build_for_the_older_gpu\n"
    )
    path = launch.environment()["PYTHONPATH"]
    return {"PYTHONPATH": f"{path}{os.pathsep}{root}"}


def pretend(capability: int) -> None:
    """Runs as vLLM picks its platform, since some modules ask as they are imported."""
    from vllm.platforms.cuda import CudaPlatform
    from vllm.platforms.interface import DeviceCapability

    answer = DeviceCapability(*divmod(capability, 10))
    CudaPlatform.get_device_capability = staticmethod(lambda *_, **__: answer)
    CudaPlatform.is_arch_support_pdl = staticmethod(lambda: False)


def forbid_hopper_libraries() -> None:
    """They stay importable, as they are on any GPU, and each call into them fails."""
    for name in _DEEP_GEMM:
        sys.modules[name] = _Forbidden(name)
        sys.modules[name].__spec__ = ModuleSpec(name, None)
    flash_mla = importlib.import_module("vllm.v1.attention.ops.flashmla")
    for name in _FLASH_MLA:
        setattr(flash_mla, name, partial(_refuse, f"FlashMLA's {name}"))


def build_for_the_older_gpu() -> None:
    if not importlib.util.find_spec("vllm.overlay"):  # Stock's arm.
        return
    from vllm.overlay import device

    def as_the_older_one(ask: Any = device._ask_the_driver) -> device.Device:
        real = ask()
        if device.OTHER_GPUS.read() == "0" or not real.capability:
            return real
        cards = [n for n in CARDS.values() if n.capability == real.capability]
        sms = min(real.sms, *(each.processors for each in cards))
        return replace(
            real, sms=sms, shared_bytes=cards[0].shared_kib << 10, builds_ptx=True
        )

    device._ask_the_driver = as_the_older_one


class _Forbidden(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return partial(_refuse, f"DeepGEMM's {name}")


def _refuse(function: str, /, *_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(f"{function} was called, and it needs sm_90.")


sm_80, sm_89 = partial(pretend, 80), partial(pretend, 89)
