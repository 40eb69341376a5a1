# SPDX-License-Identifier: Apache-2.0
"""Run the CUDA source that vLLM gives to NVRTC on a CPU, compiled by g++."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vllm_overlay.core.errors import OverlayError

NATIVE = Path(__file__).with_name("native")
_FLAGS = (
    *("-std=c++20", "-O1", "-shared", "-fPIC", "-w", "-fno-strict-aliasing"),
    # The coroutines jump between stacks, and each library has its own statics.
    *("-U_FORTIFY_SOURCE", "-fno-gnu-unique", "-Wl,-Bsymbolic"),
)
# `launch` in ptx.cuh passes this many, whatever the kernel takes.
_WORDS = 64


class CpuProgram:
    """Has the interface of `vllm.model_executor.kernels.hopper.nvrtc.Program`."""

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

    def load(self, name: str, shared_bytes: int = 0) -> Any:
        return getattr(self._library, name)

    def launch(
        self,
        name: str,
        grid: tuple[int, int],
        threads: int,
        words: np.ndarray,
        shared_bytes: int = 0,
    ) -> None:
        padded = np.pad(words, (0, _WORDS - len(words)))
        kernel = self.load(name)
        self._library.launch(kernel, *grid, threads, padded.ctypes, shared_bytes)


@functools.cache
def compiled_for_the_cpu(source: str, directories: tuple[Path, ...]) -> CpuProgram:
    return CpuProgram(source, directories)
