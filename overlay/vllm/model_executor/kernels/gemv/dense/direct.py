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
    op: Any, function: Callable[..., torch.Tensor], activations: int = 1
) -> None:
    """It takes that many activations, then weights, then all that is no tensor.

    The function returns a new, contiguous tensor.
    """
    from torch._inductor import ir, lowering
    from torch._inductor.select_algorithm import ExternKernelChoice
    from torch._inductor.utils import convert_shape_to_inductor
    from torch._inductor.virtualized import V

    name = op.name().replace("::", "_")
    choice = ExternKernelChoice(function, name=name, has_out_variant=False)
    through_dispatcher = lowering.fallback_handler(op, add_to_fallback_set=False)

    def by_rows(tensor: Any) -> Any:
        order = [*range(len(tensor.get_size()))][::-1]
        return ir.ExternKernel.require_stride_order(tensor, order)

    def lower(*arguments: Any) -> Any:
        tensors = [each for each in arguments if isinstance(each, ir.IRNode)]
        computed, weights = tensors[:activations], tensors[activations:]
        # Only tensors that nothing in the graph has computed keep their strides.
        if V.graph.cpp_wrapper or not all(each.is_input_buffer() for each in weights):
            return through_dispatcher(*arguments)
        output = V.graph.current_node.meta["val"]
        shape = convert_shape_to_inductor(output.shape)
        kernel = ir.ExternKernelAlloc(
            ir.FixedLayout(output.device, output.dtype, shape),
            [*map(by_rows, computed), *weights],
            arguments[len(tensors) :],
            python_kernel_name=choice.call_name(),
        )
        return ir.TensorBox.create(kernel)

    lowering.register_lowering(op, type_promotion_kind=None)(lower)
