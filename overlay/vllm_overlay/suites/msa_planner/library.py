# SPDX-License-Identifier: Apache-2.0
"""Compile a copy of `plan.cuh` with the harness, and call it."""

import ctypes
import hashlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vllm_overlay.core import cache
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.merge import current_merge
from vllm_overlay.core.settings import Settings
from vllm_overlay.harness.cpu_cuda import NATIVE
from vllm_overlay.suites.msa_planner.case import OUTPUTS, Case

MSA = "third_party/fmha_sm100"
# For each copy, the directory of its plan.cuh, and then others that it includes from.
COPIES = {
    "main": ("csrc/include",),
    "q8kv4": tuple(
        f"decode_q8kv4/csrc/include/sm100/{part}" for part in ("device", "common")
    ),
}
PATHS = ("stock", "uniform", "waves", "adaptive")
_NATIVE = Path(__file__).with_name("native")


@dataclass(frozen=True)
class Plan:
    outputs: dict[str, bytes]
    path: str
    waves: int


class Planner:
    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))
        self._library.run.restype = self._library.launch.restype = ctypes.c_char_p

    def run(self, case: Case) -> Plan:
        arrays, trace = case.arrays(), np.zeros(2, np.int32)
        pointers = np.array([array.ctypes.data for array in arrays], np.uintp)
        sizes = np.array([array.nbytes for array in arrays], np.uintp)
        self._call("run", *(x.ctypes for x in (case.scalars(), pointers, sizes, trace)))
        written = (array.tobytes() for array in arrays[-len(OUTPUTS) :])
        outputs = dict(zip(OUTPUTS, written, strict=True))
        return Plan(outputs, PATHS[trace[0]], int(trace[1]))

    def launch(self, case: Case, pointers: Sequence[int], stream: int) -> None:
        """Start the kernel on the case's arrays, which are on the GPU already."""
        arrays = np.array(pointers, np.uintp)
        self._call(
            "launch", case.scalars().ctypes, arrays.ctypes, ctypes.c_void_p(stream)
        )

    def _call(self, function: str, *arguments: object) -> None:
        if error := getattr(self._library, function)(*arguments):
            raise OverlayError(f"the planner failed on the GPU: {error.decode()}.")


def packages() -> tuple[Path, Path]:
    """MSA as it is installed, and as the overlay runs it."""
    merged = current_merge()
    stock = patched = merged.install.package
    if merged.digest:
        patched = cache.acquire(merged, Settings.from_environment().cache) / "vllm"
    return stock / MSA, patched / MSA


def load_both(copy: str, target: str) -> tuple[Planner, Planner]:
    """The stock planner and the patched one."""
    with ThreadPoolExecutor() as pool:
        stock, patched = pool.map(lambda msa: build(msa, copy, target), packages())
    return Planner(stock), Planner(patched)


def compiler(target: str) -> str | None:
    name = "g++" if target == "cpu" else "nvcc"
    return shutil.which(name) or shutil.which(name, path="/usr/local/cuda/bin")


def build(msa: Path, copy: str, target: str) -> Path:
    """Return the library for `target`, which is "cpu" or such as "sm_90"."""
    program = compiler(target)
    if program is None:
        wanted = "g++" if target == "cpu" else "the CUDA toolkit's nvcc"
        raise OverlayError(f"the planner has to be compiled. Put {wanted} on PATH.")
    includes = [msa / directory for directory in COPIES[copy]]
    flags = _flags(copy, target)
    key = _key(program, flags, [_NATIVE, NATIVE, msa / COPIES["main"][0], *includes])
    library = Settings.from_environment().cache / "planner" / f"{key}.so"
    if library.exists():
        return library

    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as work:
        if target == "cpu":
            text = (includes[0] / "plan.cuh").read_text()
            text = re.sub(r"(\w+)<<<(.*?)>>>", r"configure(\1, \2)", text)
            Path(work, "plan.cuh").write_text(text)
            includes = [Path(work), _NATIVE / "cpu", NATIVE, *includes]
        output = Path(work, library.name)
        command = [program, *flags, *(f"-I{each}" for each in includes)]
        command += [str(_NATIVE / "harness.cu"), "-o", str(output)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise OverlayError(f"cannot compile {msa} for {target}:\n{done.stderr}")
        output.replace(library)
    return library


def _flags(copy: str, target: str) -> list[str]:
    flags = ["-std=c++20", "-O3", "-shared", f"-D{copy.upper()}"]
    host = ["-fPIC", "-fvisibility=hidden"]
    if target != "cpu":
        device = [f"-arch={target}", "-use_fast_math", "-lineinfo"]
        return [*flags, *device, f"-Xcompiler={','.join(host)}"]
    # A GPU's integers wrap, and a fortified longjmp refuses to switch stacks.
    like_gpu = ["-fwrapv", "-fno-strict-aliasing", "-fno-aggressive-loop-optimizations"]
    return [
        *flags,
        *host,
        *like_gpu,
        "-U_FORTIFY_SOURCE",
        "-include",
        "cuda.h",
        "-xc++",
    ]


def _key(program: str, flags: list[str], directories: list[Path]) -> str:
    version = subprocess.run([program, "--version"], capture_output=True).stdout
    hasher = hashlib.sha256(version + " ".join(flags).encode())
    for directory in directories:
        for file in sorted(filter(Path.is_file, directory.rglob("*"))):
            hasher.update(hashlib.sha256(file.read_bytes()).digest())
    return hasher.hexdigest()[:16]
