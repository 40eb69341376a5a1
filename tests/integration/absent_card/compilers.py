# SPDX-License-Identifier: Apache-2.0
"""Build each JIT kernel for the absent card, launch none, and note the others."""

import os
import re
from collections import Counter
from functools import partial

import torch
import triton

from vllm_overlay.harness.absent.launches import compile_for

# Each build's kernel, and the shared memory that it takes.
built = {}
launched = Counter()
operators = Counter()


def install(capability):
    _triton(capability)
    _tilelang(capability)
    _cute(capability)
    _precompiled()
    _uninitialised()


def skip_all(capability, note):
    """Build nothing either. `note` is given each Triton launch's name and arguments."""
    from cutlass import cute
    from tilelang.jit import JITImpl

    def launch(kernel, *arguments, warmup, **options):
        if not warmup:
            note(kernel.fn.__name__, (*arguments, *options.values()))

    compile_for(capability)
    triton.JITFunction.run = launch
    JITImpl.__call__ = lambda *_, **__: None
    JITImpl.compile = cute.compile = lambda *_, **__: lambda *_, **__: None
    _precompiled()
    _uninitialised()


def _uninitialised():
    torch.library.impl("aten::bmm.dtype_out", "CPU", lambda *_, out: out)
    # What a kernel should have written may be used as an index.
    empty = torch.empty

    def zeros(*sizes, **options):
        """On the meta device, torch's own `zeros` calls `empty`."""
        is_meta = str(options.get("device")) == "meta"
        return (empty if is_meta else torch.zeros)(*sizes, **options)

    torch.empty, torch.empty_like = zeros, torch.zeros_like
    torch.Tensor.new_empty = torch.Tensor.new_zeros


def _triton(capability):
    compile_for(capability)
    run = triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        binary = run(kernel, *arguments, warmup=True, **options)
        name = kernel.fn.__qualname__
        built[binary.hash] = name, binary.metadata.shared
        launched[name] += not warmup
        return binary

    triton.JITFunction.run = compile_only


def _tilelang(capability):
    from tilelang.cuda import target
    from tilelang.jit import JITImpl, JITKernel

    build, names = JITImpl.compile, {}

    def compile_and_note(function, *arguments, **options):
        kernel = build(function, *arguments, **options)
        names[kernel] = function.func.orig_func.__name__
        # The launch's last argument is its shared memory, if it has any.
        last = re.findall(r"\(\(int64_t\)(\d+)\);", kernel.get_host_source())[-1]
        shared = "extern __shared__" in kernel.get_kernel_source()
        built[kernel] = names[kernel], int(last) if shared else 0
        return kernel

    target._detect_torch_cuda_arch = lambda: f"sm_{capability}"
    JITImpl.compile = compile_and_note
    JITKernel.__call__ = lambda kernel, *_: launched.update([names[kernel]])


def _cute(capability):
    os.environ["CUTE_DSL_ARCH"] = f"sm_{capability}"
    from cutlass import cute, utils

    build, allocate, sizes = cute.compile, utils.SmemAllocator.allocate, []

    def allocate_and_note(allocator, layout, *arguments, **options):
        sizes.append(layout.size_in_bytes())
        return allocate(allocator, layout, *arguments, **options)

    def compile_only(kernel, *arguments, **options):
        sizes.clear()
        build(kernel, *arguments, **options)
        built[kernel] = type(kernel).__name__, sum(sizes)
        return lambda *_: launched.update([type(kernel).__name__])

    cute.compile, utils.SmemAllocator.allocate = compile_only, allocate_and_note


def _precompiled():
    import vllm._custom_ops  # noqa: F401

    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith(("_C", "_moe_C")) and has_kernel(name, "CUDA"):
            torch.library.impl(name, "CPU", partial(_skip, name))


def _skip(name, *arguments):
    operators[name] += 1
    return RESULTS[name](*arguments) if name in RESULTS else None


def _repack(weight, depth, width, bits):
    return weight.new_zeros(depth // 16, width * 16 * bits // 32)


def _product(activations, *rest):
    rows, width = rest[8:10]
    return activations.new_zeros(rows, width)


RESULTS = {
    "_C::weak_ref_tensor": lambda tensor: tensor.detach(),
    "_C::gptq_marlin_repack": _repack,
    "_C::marlin_gemm": _product,
    "_C::fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert": lambda q, *_: q.clone(),
    "_moe_C::moe_wna16_marlin_gemm": lambda _, out, *__: out,
}
