# SPDX-License-Identifier: Apache-2.0
"""Have Inductor's code call a custom op's function itself, and not the dispatcher.

A prefill can wait for the host, and the way through the dispatcher and back into Python
costs as much as a small launch. Even a Python function shows, so where stock's kernel
is one expression, the generated code goes there by itself.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch


@functools.cache
def call_directly(
    op: Any,
    function: Callable[..., torch.Tensor],
    activations: int = 1,
    stock: Callable[..., str | None] | None = None,
    most_tokens: int = 0,
) -> None:
    """It takes that many activations, then weights, then all that is no tensor.

    The function returns a new, contiguous tensor. From the source of each argument,
    `stock` may write an expression that does so for a matrix of over `most_tokens`.
    """
    from torch._inductor import ir, lowering
    from torch._inductor.select_algorithm import ExternKernelChoice
    from torch._inductor.utils import convert_shape_to_inductor
    from torch._inductor.virtualized import V

    name = op.name().replace("::", "_")
    choice = ExternKernelChoice(function, name=name, has_out_variant=False)
    through_dispatcher = lowering.fallback_handler(op, add_to_fallback_set=False)

    class Call(ir.ExternKernelAlloc):
        def codegen(self, wrapper: Any) -> None:
            own, (first, *others) = self.get_name(), self.codegen_args()
            larger = stock(own, *others) if stock else None
            if larger is None or len(self.get_size()) != 2:
                super().codegen(wrapper)
                return
            # The tensor tells its size, since Inductor may leave the symbol undefined.
            # It borrows the output's name, so that nothing keeps it alive afterwards.
            wrapper.writeline(f"{own} = {first}")
            wrapper.writeline(
                f"{own} = {choice.call_name()}({own}, {', '.join(others)}) "
                f"if {own}.shape[0] <= {most_tokens} else {larger}"
            )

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
        kernel = Call(
            ir.FixedLayout(output.device, output.dtype, shape),
            [*map(by_rows, computed), *weights],
            arguments[len(tensors) :],
            python_kernel_name=choice.call_name(),
        )
        return ir.TensorBox.create(kernel)

    lowering.register_lowering(op, type_promotion_kind=None)(lower)
