# SPDX-License-Identifier: Apache-2.0
"""Have Inductor's code call a custom op's function itself, and not the dispatcher.

A prefill can wait for the host, and the way through the dispatcher and back into Python
costs as much as a small launch.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch


@functools.cache
def call_directly(
    op: Any, function: Callable[..., torch.Tensor], columns_at: int
) -> None:
    """Its first argument is `x`, whose last size the output replaces.

    That size is the one at `columns_at` of its second argument, the weights.
    """
    from torch._inductor import ir, lowering
    from torch._inductor.select_algorithm import ExternKernelChoice
    from torch._inductor.virtualized import V

    name = op.name().replace("::", "_")
    choice = ExternKernelChoice(function, name=name, has_out_variant=False)
    through_dispatcher = lowering.fallback_handler(op, add_to_fallback_set=False)

    def lower(*arguments: Any) -> Any:
        tensors = [each for each in arguments if isinstance(each, ir.IRNode)]
        x, weight, *_ = tensors
        # Only tensors that nothing in the graph has computed keep their strides.
        are_inputs = all(each.is_input_buffer() for each in tensors[1:])
        if V.graph.cpp_wrapper or not are_inputs:
            return through_dispatcher(*arguments)
        shape = [*x.get_size()[:-1], weight.get_size()[columns_at]]
        by_rows = ir.ExternKernel.require_stride_order(x, [*range(len(shape))][::-1])
        kernel = ir.ExternKernelAlloc(
            ir.FixedLayout(x.get_device(), x.get_dtype(), shape),
            [by_rows, *tensors[1:]],
            arguments[len(tensors) :],
            python_kernel_name=choice.call_name(),
        )
        return ir.TensorBox.create(kernel)

    lowering.register_lowering(op, type_promotion_kind=None)(lower)
