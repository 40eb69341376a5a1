# SPDX-License-Identifier: Apache-2.0
"""A card that is not there, under vLLM's own platform and worker.

Its tensors are on the CPU, its streams do nothing, and its graphs record nothing.
"""

import contextlib
import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness.absent.cards import Card
from vllm_overlay.harness.offline import OFFLINE

# What vLLM's extensions need in order to load. Each call says "no device".
_DRIVER = (
    *("cuGetProcAddress_v2", "cuPointerGetAttribute"),
    *("cuTensorMapEncodeTiled", "cuDriverGetVersion"),
)


class OnTheHost(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, _types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = dict(options or {})
        options.pop("pin_memory", None)
        if (device := options.get("device")) is not None:
            options["device"] = "cpu" if type(device) is int else _host(device)
        if function in (torch.device, torch.Tensor.to):
            arguments = tuple(map(_host, arguments))
        return function(*arguments, **options)


def _host(value: object) -> object:
    named = isinstance(value, str | torch.device)
    return "cpu" if named and str(value).startswith("cuda") else value


def constant(value: object = None) -> Callable[..., Any]:
    return lambda *_, **__: value


class Idle(contextlib.nullcontext[Any]):
    """A stream or an event."""

    cuda_stream = native_handle = 0
    device = torch.device("cpu")
    query = constant(True)
    record = wait = synchronize = wait_stream = wait_event = constant()

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__(self)

    def record_event(self, *_: object) -> "Idle":
        return Idle()


class Graph:
    capturing = False
    __init__ = replay = reset = constant()

    def capture_begin(self, *_: object, **__: object) -> None:
        Graph.capturing = True

    def capture_end(self, *_: object) -> None:
        Graph.capturing = False

    __enter__, __exit__ = capture_begin, capture_end


def install(card: Card, count: int = 1) -> None:
    """Call this before vLLM is imported."""
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_TRITON_JIT_WARMUP_NUM_THREADS="1",
        VLLM_USE_FLASHINFER_SAMPLER="0",  # It asks the driver.
        **OFFLINE,
    )
    _load_driver()
    _replace_torch_cuda(card)
    from vllm import platforms

    platforms.builtin_platform_plugins.clear()
    platforms.builtin_platform_plugins["absent"] = constant(
        "vllm.platforms.rocm.RocmPlatform"
        if card.amd_architecture
        else "vllm.platforms.cuda.NonNvmlCudaPlatform"
    )
    platform = type(platforms.current_platform)
    platform.dispatch_key, platform.dist_backend = "CPU", "gloo"
    platform.device_count = constant(count)
    platform.get_device_name = constant(card.name)
    platform.get_accelerator_view_from_cpu_tensor = staticmethod(lambda tensor: tensor)
    from vllm.utils import torch_utils  # Where vLLM 0.35.0 has it.

    torch_utils.get_accelerator_view_from_cpu_tensor = lambda tensor: tensor
    OnTheHost().__enter__()


def _load_driver() -> None:
    source = "".join(f"int {name}() {{ return 100; }}" for name in _DRIVER)
    with tempfile.NamedTemporaryFile() as library:
        build = ["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-xc", "-"]
        try:
            subprocess.run(
                [*build, "-o", library.name], input=source.encode(), check=True
            )
        except FileNotFoundError:
            raise OverlayError(
                "this needs a C compiler, as Triton does. Put `cc` on PATH."
            ) from None
        ctypes.CDLL(library.name)


def _replace_torch_cuda(card: Card) -> None:
    major, minor = divmod(card.capability, 10)
    memory = card.memory_gib << 30
    properties = SimpleNamespace(
        name=card.name,
        major=major,
        minor=minor,
        total_memory=memory,
        multi_processor_count=card.processors,
        shared_memory_per_block_optin=card.shared_kib << 10,
        L2_cache_size=50 << 20,
        is_integrated=False,
        gcnArchName=card.amd_architecture,
    )
    answers = {
        "device_count": 1,
        "current_device": 0,
        "current_device_index": 0,
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
        "get_device_name": properties.name,
        "get_memory_info": (memory, memory),
        "mem_get_info": (memory, memory),
        "memory_stats": {},
        "memory_reserved": 0,
        "max_memory_allocated": 0,
        "graph_pool_handle": (0, 1),
        "get_sync_debug_mode": 0,
    }
    actions = (
        *("set_device", "set_device_index", "set_stream", "synchronize"),
        *("empty_cache", "reset_peak_memory_stats", "manual_seed_all"),
        "set_sync_debug_mode",
    )
    things = (
        *("Stream", "Event", "stream", "current_stream"),
        *("default_stream", "device_index", "device"),
    )
    for module in (torch.cuda, torch.accelerator):
        for name, answer in answers.items():
            setattr(module, name, constant(answer))
        for name in actions:
            setattr(module, name, constant())
        for name in things:
            setattr(module, name, Idle)
    torch.Stream = torch.Event = Idle
    torch.cuda.CUDAGraph = torch.cuda.graph = Graph
    torch.cuda.is_current_stream_capturing = lambda: Graph.capturing
    torch.Tensor.pin_memory = torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.Tensor.is_pinned = constant(True)
    torch.Tensor.is_cuda = True
    torch.Tensor.record_stream = constant()
    torch.library.impl("aten::mm.dtype", "CPU", lambda a, b, to: a.to(to) @ b.to(to))
