# SPDX-License-Identifier: Apache-2.0
"""Compile CUDA source for Hopper with NVRTC, which comes with torch, and launch it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver, nvrtc

_OPTIONS = ("--gpu-architecture=sm_90", "--std=c++20", "-default-device")


class Program:
    """Each kernel takes one struct of 64-bit words, and may overlap the one before it.

    It is never unloaded, because CUDA graphs point at its code.
    """

    def __init__(self, source: str, directories: Sequence[Path]) -> None:
        self.binary = _compile(source, directories)
        self._library: Any = None
        self._kernels: dict[str, Any] = {}

    def launch(
        self, name: str, grid: tuple[int, int], threads: int, words: np.ndarray
    ) -> None:
        if self._library is None:
            no_options: tuple[Any, ...] = [], [], 0
            self._library = _checked(
                driver.cuLibraryLoadData(self.binary, *no_options, *no_options)
            )
        if name not in self._kernels:
            kernel = _checked(driver.cuLibraryGetKernel(self._library, name.encode()))
            self._kernels[name] = _checked(driver.cuKernelGetFunction(kernel))
        overlap = driver.CUlaunchAttribute()
        ids = driver.CUlaunchAttributeID
        overlap.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.hStream = torch.cuda.current_stream().cuda_stream
        config.attrs, config.numAttrs = [overlap], 1
        arguments = np.array([words.ctypes.data], np.uint64)
        _checked(
            driver.cuLaunchKernelEx(
                config, self._kernels[name], arguments.ctypes.data, 0
            )
        )


def _compile(source: str, directories: Sequence[Path]) -> bytes:
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"gemv.cu", 0, [], []))
    try:
        options = [
            each.encode() for each in (*_OPTIONS, *(f"-I{d}" for d in directories))
        ]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if failed:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC failed:\n{log[:-1].decode(errors='replace')}")
        binary = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(answer: tuple[Any, ...]) -> Any:
    if answer[0]:
        raise RuntimeError(f"CUDA answered {answer[0].name}.")
    return answer[-1]
