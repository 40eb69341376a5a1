# SPDX-License-Identifier: Apache-2.0
"""Run the CUDA source that vLLM gives to NVRTC on a CPU, compiled by g++."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import numpy as np
import torch

from vllm_overlay.core.errors import OverlayError

if TYPE_CHECKING:
    from vllm.overlay.device import Device

NATIVE = Path(__file__).with_name("native")
_FLAGS = (
    *("-std=c++20", "-O1", "-shared", "-fPIC", "-w", "-fno-strict-aliasing"),
    # The coroutines jump between stacks, and each library has its own statics.
    *("-U_FORTIFY_SOURCE", "-fno-gnu-unique", "-Wl,-Bsymbolic"),
    # Have each load and store call early.h, and nothing else of the sanitizer's.
    *(
        "-fsanitize=kernel-address",
        "--param=asan-instrumentation-with-call-threshold=0",
    ),
    *("--param=asan-stack=0", "--param=asan-globals=0", "-fno-semantic-interposition"),
)
# `launch` in ptx.cuh passes this many, whatever the kernel takes.
_WORDS = 80


class RaceError(OverlayError):
    pass


@dataclass(eq=False)
class CpuNode:
    """Has the interface of `vllm.model_executor.kernels.jit.nvrtc.Node`."""

    name: str
    run: "functools.partial[None]"

    def is_last(self) -> bool:
        return [self] == (_graph or [])[-1:]


_graph: list[CpuNode] | None = None


@contextmanager
def capturing() -> Iterator[list[CpuNode]]:
    """Record our kernels as a CUDA graph would, and run them at the end."""
    from vllm.model_executor.kernels.jit.kernels import Kernels

    global _graph
    nodes: list[CpuNode] = []
    _graph = nodes
    try:
        # The mock keeps each call's tensors, as a graph's pool keeps their memory.
        with mock.patch.object(
            Kernels, "pack", autospec=True, side_effect=Kernels.pack
        ):
            yield nodes
            for node in nodes:
                node.run()
    finally:
        _graph = None


class CpuProgram:
    """Has the interface of `vllm.model_executor.kernels.jit.nvrtc.Program`."""

    def __init__(self, source: str, directories: Sequence[Path]) -> None:
        if not shutil.which("g++"):
            raise OverlayError("with no GPU, CUDA kernels need g++. Put it on PATH.")
        includes = [f"-I{each}" for each in (NATIVE, *directories)]
        with tempfile.TemporaryDirectory() as work:
            library = f"{work}/kernels.so"
            command = ["g++", *_FLAGS, *includes, "-xc++", "-", "-o", library]
            done = subprocess.run(command, input=source, capture_output=True, text=True)
            if done.returncode:
                raise OverlayError(f"g++ cannot compile a kernel:\n{done.stderr}")
            self._library = ctypes.CDLL(library)
        self._library.launch.restype = ctypes.c_size_t

    def load(self, name: str, shared_bytes: int = 0) -> Any:
        return getattr(self._library, name)

    def launch(
        self,
        name: str,
        grid: tuple[int, int],
        threads: int,
        words: np.ndarray,
        shared_bytes: int = 0,
        early: Iterable[torch.Tensor | None] = (),
        instead_of: CpuNode | None = None,
    ) -> CpuNode | None:
        """Raises `RaceError` if it touches anything but `early` before it waits."""
        spans = [_span(each) for each in early if each is not None]
        if instead_of and instead_of.name == name:
            spans += instead_of.run.args[-1]
        run = functools.partial(
            self._run, name, grid, threads, words, shared_bytes, spans
        )
        if _graph is None:
            run()
        elif instead_of:
            instead_of.name, instead_of.run = name, run
        else:
            _graph.append(CpuNode(name, run))
        return instead_of or (_graph[-1] if _graph else None)

    def _run(
        self,
        name: str,
        grid: tuple[int, int],
        threads: int,
        words: np.ndarray,
        shared_bytes: int,
        early: list[tuple[int, int]],
    ) -> None:
        padded = np.pad(words, (0, _WORDS - len(words)))
        spans = np.array(early, np.uint64)
        given = padded.ctypes, shared_bytes, spans.ctypes, len(spans)
        if address := self._library.launch(self.load(name), *grid, threads, *given):
            word = int(np.where(words <= address, words, 0).argmax())
            raise RaceError(
                f"{name} touches what word {word} of its arguments points at before it "
                "waits for the previous kernel, which may still be using that."
            )


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses from its first element to past its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in steps)
    return tensor.data_ptr(), tensor.data_ptr() + max(last + 1, 0) * tensor.itemsize


_compiled = functools.cache(CpuProgram)


def h200() -> "Device":
    from vllm.overlay.device import Device

    return Device("NVIDIA H200", 90, 132, 227 << 10, 50 << 20, 139 << 30)


@contextmanager
def kernels_on(device: str) -> Iterator["Device"]:
    """On the CPU, g++ compiles the kernels. Yields the card to tile them for."""
    from vllm.model_executor.kernels.jit.kernels import Kernels
    from vllm.overlay.device import current_device

    def program(kernels: Kernels) -> CpuProgram:
        return _compiled(kernels.source(), kernels.directories())

    if device != "cpu":
        yield current_device()
        return
    with mock.patch(f"{Kernels.__module__}._program", program):
        yield h200()
