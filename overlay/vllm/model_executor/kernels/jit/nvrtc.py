# SPDX-License-Identifier: Apache-2.0
"""Compile CUDA source with NVRTC, which comes with torch, and launch it."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver, nvrtc

import vllm.envs as envs
from vllm.overlay.device import Device
from vllm.overlay.files import write_file

_OPTIONS = ("--std=c++20", "-default-device")


@dataclass(frozen=True)
class Node:
    """A launch in a CUDA graph."""

    capture: int
    address: int

    def is_last(self) -> bool:
        """Whether the stream's next launch would depend on it alone."""
        return _last_nodes() == [self]


class Program:
    """Each kernel takes one struct, and from sm_90 may overlap the one before it.

    It is never unloaded, because CUDA graphs point at its code.
    """

    def __init__(
        self, source: str, directories: Sequence[Path], device: Device
    ) -> None:
        options = (*_OPTIONS, f"--gpu-architecture={device.target}")
        self.binary = _kept_or_compiled(source, directories, options)
        self._overlaps = device.has_pdl
        self._library: Any = None
        self._kernels: dict[str, Any] = {}

    def load(self, name: str, shared_bytes: int = 0) -> Any:
        """`shared_bytes` is the most dynamic shared memory that a launch will ask."""
        if self._library is None:
            no_options: tuple[Any, ...] = [], [], 0
            self._library = _checked(
                driver.cuLibraryLoadData(self.binary, *no_options, *no_options)
            )
        if name not in self._kernels:
            kernel = _checked(driver.cuLibraryGetKernel(self._library, name.encode()))
            function = _checked(driver.cuKernelGetFunction(kernel))
            limits = driver.CUfunction_attribute
            limit = limits.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
            self._kernels[name] = function
        return self._kernels[name]

    def launch(
        self,
        name: str,
        grid: tuple[int, int],
        threads: int,
        words: np.ndarray,
        shared_bytes: int = 0,
        early: Iterable[torch.Tensor | None] = (),
        instead_of: Node | None = None,
    ) -> Node | None:
        """`early` is all that it may touch before it waits for the kernel before it.

        Nothing checks that on a GPU. The twin for CPUs does. While a graph is captured,
        it returns its node, which may be the last one, taken over.
        """
        function = self.load(name, shared_bytes)
        arguments = np.array([words.ctypes.data], np.uint64)
        config = (
            driver.CUDA_KERNEL_NODE_PARAMS() if instead_of else driver.CUlaunchConfig()
        )
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_bytes
        if instead_of:
            config.func, config.kernelParams = function, arguments.ctypes.data
            node = driver.CUgraphNode(instead_of.address)
            _checked(driver.cuGraphKernelNodeSetParams(node, config))
            return instead_of
        overlap = driver.CUlaunchAttribute()
        ids = driver.CUlaunchAttributeID
        overlap.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config.hStream = torch.cuda.current_stream().cuda_stream
        if self._overlaps:
            config.attrs, config.numAttrs = [overlap], 1
        _checked(driver.cuLaunchKernelEx(config, function, arguments.ctypes.data, 0))
        return next(iter(_last_nodes()), None)


def _last_nodes() -> list[Node]:
    """What the stream's next launch would depend on, if it is being captured."""
    if not torch.cuda.is_current_stream_capturing():
        return []
    answer = driver.cuStreamGetCaptureInfo(torch.cuda.current_stream().cuda_stream)
    _checked(answer)
    _, _, capture, _, nodes, *_ = answer
    return [Node(int(capture), int(each)) for each in nodes]


def _kept_or_compiled(
    source: str, directories: Sequence[Path], options: Sequence[str]
) -> bytes:
    """A file in vLLM's cache holds a binary's SHA-256, and then the binary."""
    headers = [
        header.read_bytes()
        for directory in directories
        for header in sorted(directory.glob("*.cuh"))
    ]
    key = repr((source, headers, options, nvrtc.nvrtcVersion()[1:]))
    name = hashlib.sha256(key.encode()).hexdigest()
    path = Path(envs.VLLM_CACHE_ROOT, "overlay", "kernels", name)
    with suppress(OSError):
        kept = path.read_bytes()
        if kept[:32] == hashlib.sha256(kept[32:]).digest():
            return kept[32:]
    binary = _compile(source, [*options, *(f"-I{each}" for each in directories)])
    with suppress(OSError):
        write_file(path, hashlib.sha256(binary).digest() + binary)
    return binary


def _compile(source: str, options: list[str]) -> bytes:
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"main.cu", 0, [], []))
    try:
        words = [each.encode() for each in options]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(words), words)
        if failed:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC failed:\n{log[:-1].decode(errors='replace')}")
        if size := _checked(nvrtc.nvrtcGetCUBINSize(program)):
            _checked(nvrtc.nvrtcGetCUBIN(program, binary := bytearray(size)))
        else:  # For a target such as compute_80. The driver assembles it.
            binary = bytearray(_checked(nvrtc.nvrtcGetPTXSize(program)))
            _checked(nvrtc.nvrtcGetPTX(program, binary))
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(answer: tuple[Any, ...]) -> Any:
    if answer[0]:
        raise RuntimeError(f"CUDA answered {answer[0].name}.")
    return answer[-1]
