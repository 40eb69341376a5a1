# SPDX-License-Identifier: Apache-2.0
"""Compile the portable path's own kernels for each GPU, as its warm-up does."""

import json

import triton

from vllm.model_executor.kernels.mhc import triton_prenorm
from vllm.models.deepseek_v4.nvidia.portable import compressor, gathered, queries
from vllm.models.deepseek_v4.nvidia.portable.widened import WidenedAttention
from vllm_overlay.harness.absent.launches import compile_for

run = triton.JITFunction.run
built = []


def note(kernel, *arguments, **options):
    binary = run(kernel, *arguments, **options)
    built.append((binary.metadata.target.arch, binary.name, binary.metadata.shared))


def build(capability):
    compile_for(capability, device=capability)  # Triton keeps builds by device.
    for dim, ratio in ((512, 4), (512, 128), (128, 4)):
        compressor._compile(dim, ratio)
    queries.compile_queries()
    triton_prenorm.compile_prenorm(24)
    for rows in (1, 2):
        gathered.compile_gathered(rows)
    for heads, ratio, top_k in ((64, 4, 512), (64, 128, 0), (8, 1, 0)):
        WidenedAttention(heads, 128, ratio, top_k).compile()


triton.JITFunction.run = note
for each in (80, 86, 89):
    build(each)
print(json.dumps(built))
