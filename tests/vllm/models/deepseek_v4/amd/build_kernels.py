# SPDX-License-Identifier: Apache-2.0
"""Compile for the named AMD GPU each launch of the decode kernel, beside stock's."""

import json
import re
import sys
from unittest import mock

import triton

from vllm.v1.attention.ops import rocm_aiter_mla_sparse as ops
from vllm_overlay.harness.absent.launches import compile_for
from vllm_overlay.harness.stock import stock_module
from vllm_overlay.suites.rocm_dense_decode.decode import Layer, Step
from vllm_overlay.suites.rocm_dense_decode.emulation import (
    as_architecture,
    partial_kernel,
)

KERNEL = partial_kernel.fn.__name__
(ARCHITECTURE,) = sys.argv[1:]
compile_for(ARCHITECTURE)
compile_only = triton.JITFunction.run


def launch_of(step, ragged):
    with (
        as_architecture(ARCHITECTURE),
        mock.patch.object(
            ops.current_platform, "is_fp8_fnuz", lambda: ARCHITECTURE == "gfx942"
        ),
        mock.patch.object(triton.JITFunction, "run"),
        mock.patch.object(getattr(ops, KERNEL), "run") as partial,
    ):
        layer = Layer(step, ragged)
        layer.decode(layer.build(), adaptive=step.ratio == 128)
    return partial.call_args


def build(module, launch):
    options = launch.kwargs | {"warmup": True}
    text = compile_only(getattr(module, KERNEL), *launch.args, **options).asm["amdgcn"]
    figures = re.findall(r"\.(vgpr_count|[sv]gpr_spill_count): +(\d+)", text)
    instructions = re.findall(r"^\t([a-z][^;\n]*)", text, re.MULTILINE)
    return {name: int(value) for name, value in figures} | {
        "code": hash(tuple(instructions))
    }


for ratio, rows, heads, topk in [(4, 16, 16, 512), (4, 1, 8, 1024), (128, 16, 32, 512)]:
    heads *= 4 if ARCHITECTURE == "gfx942" else 1
    step = Step(ratio, rows, "cpu", heads, topk, max_length=1024 * ratio)
    step.fill([1024] * rows)
    ragged, dense = launch_of(step, ragged=True), launch_of(step, ragged=False)
    builds = {
        "stock": build(stock_module(ops.__name__), ragged),
        "ragged": build(ops, ragged),
        "dense": build(ops, dense),
    }
    print(json.dumps({"adaptive": dense.kwargs["ADAPTIVE_SPLITS"]} | builds))
