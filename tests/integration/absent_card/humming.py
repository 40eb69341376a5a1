# SPDX-License-Identifier: Apache-2.0
"""Let Humming convert weights on the absent card, by its own CUDA source."""

import re
from pathlib import Path

import numpy as np

from vllm_overlay.harness.absent import cards, launches
from vllm_overlay.harness.cpu_cuda import CpuProgram

_BEFORE = """
#include <cassert>
#include <cstdint>
#include <utility>
#include <ptx.cuh>
#define CUDA_INLINE inline
#define PRAGMA_UNROLL
#define PRAGMA_UNROLL_COUNT(n)
#define MAX(a, b) std::max<int64_t>(a, b)
#define MIN(a, b) std::min<int64_t>(a, b)
#define CEIL_DIV(a, b) ((a + b - 1) / (b))
#define static_next_power_of_2 std::bit_ceil
#define __any_sync __ballot_sync
#define atomicExch(target, value) (*(target) = value)
using uint4 = Words<4>;
"""
_AFTER = """
struct Given { i64 z, depth, words[62]; };
template <class... Types> void call(void (*kernel)(Types...), const i64* words) {
  [&]<size_t... n>(std::index_sequence<n...>) {
    kernel((Types)words[n]...);
  }(std::index_sequence_for<Types...>{});
}
extern "C" void run(Given given) {
  griddepcontrol_wait();  // Humming launches these in the usual way.
  blockIdx.z = given.z, gridDim.z = given.depth;
  call(KERNEL, given.words);
}
"""


def install():
    import humming
    from cuda.bindings import driver
    from humming.jit.runtime import KernelRuntime

    def load(kernel):
        body = _expanded(kernel.code, Path(humming.__file__).parent / "include")
        source = _BEFORE + body + _AFTER.replace("KERNEL", kernel.kernel_expr)
        kernel.program = CpuProgram(source, ())

    launches.describe_to_humming(cards.CARDS["H200"])
    KernelRuntime.prepare = load
    KernelRuntime.load_cubin = lambda kernel: kernel.program
    driver.cuLaunchKernelEx = _launch


def _expanded(text, directory):
    """The utilities are assembly, which converting weights does not need."""

    def header(match):
        if "/utils/" in match[1] or not match[1].startswith("humming/"):
            return ""
        return _expanded((directory / match[1]).read_text(), directory)

    return re.sub(r"#include <(.*)>", header, text)


def _launch(config, program, arguments, _):
    for z in range(config.gridDimZ):
        words = np.array([z, config.gridDimZ, *arguments[0]], np.uint64)
        program.launch(
            "run", (config.gridDimX, config.gridDimY), config.blockDimX, words
        )
