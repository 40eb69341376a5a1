# SPDX-License-Identifier: Apache-2.0
"""Compile the GEMV kernels with no GPU, and print each one's stack size."""

import re
import subprocess
import tempfile

import triton
from triton.backends.compiler import GPUTarget

from vllm.model_executor.layers.fused_moe.dispatch.gemv import launches
from vllm_overlay.suites.moe_dispatch.inputs import SHAPES

TYPES = {
    "x_ptr": "*bf16",
    "w_ptr": "*fp8e4nv",
    "scale_ptr": "*fp32",
    "ids_ptr": "*i32",
    "router_ptr": "*fp32",
    "out_ptr": "*bf16",
    "limit": "fp32",
}
ALIGNED = ("x_ptr", "w_ptr", "scale_ptr", "out_ptr")


def stack_size(launch, capability):
    names = launch.kernel.arg_names
    source = triton.compiler.ASTSource(
        launch.kernel,
        {name: TYPES.get(name, "constexpr") for name in names},
        {name: launch.options[name] for name in names if name not in TYPES},
        {(names.index(name),): [["tt.divisibility", 16]] for name in ALIGNED},
    )
    options = {key: value for key, value in launch.options.items() if key not in names}
    binary = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return re.search(r"STACK:\d+", subprocess.check_output(command, text=True))[0]


for capability in (89, 90, 100):
    for name in SHAPES if capability == 90 else ["qwen3-30b"]:
        for m in (1, 4, 16) if name == "v4-flash-tp8" else (1, 4):
            for launch in launches(SHAPES[name], m, use_pdl=capability >= 90):
                stack = stack_size(launch, capability)
                print(f"sm_{capability}", name, m, launch.kernel.__name__, stack)
