# SPDX-License-Identifier: Apache-2.0
"""Have Inductor write a small step's own kernels for latency, and not for throughput.

A block keeps its row in registers, so that a chain of norms reads it only once. Where
the GPU allows, a kernel starts while the last one ends, and lets the next one start.
"""

import functools
from typing import Any

from torch import fx
from torch._inductor.codegen import common
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.virtualized import V

from vllm.model_executor.kernels.gemv.norm import MOST_COLUMNS
from vllm.overlay.device import current_device

_MARK = "is a small step"


class WholeRows(TritonKernel):
    def should_use_persistent_reduction(self) -> bool:
        features = self.features
        return super().should_use_persistent_reduction() or (
            self.inside_reduction
            and features.get_reduction_hint() == ReductionHint.INNER
            and V.graph.sizevars.statically_known_leq(
                features.reduction_numel, MOST_COLUMNS
            )
        )


class Overlapping(WholeRows):
    """It waits before all else. With `enable_pdl`, some loads would come earlier."""

    @classmethod
    def triton_meta_common(cls) -> Any:
        return super().triton_meta_common() | {"launch_pdl": True}

    def codegen_static_numels(self, code: Any) -> None:
        """These are a kernel's first lines."""
        code.writeline(self.GDC_WAIT)
        # A kernel of a fixed size may compute weights, which the next one reads early.
        if self.features.numel.free_symbols:
            code.writeline(self.GDC_LAUNCH)
        super().codegen_static_numels(code)


def mark(graph: fx.Graph) -> None:
    """Inductor treats every other graph of this process as before."""
    _register()
    graph.owning_module.meta[_MARK] = True


@functools.cache
def _register() -> None:
    common.init_backend_registration()
    stock = common.device_codegens["cuda"]

    def scheduling(scheduler: Any) -> Any:
        found = stock.scheduling(scheduler)
        triton = getattr(found, "_triton_scheduling", None)
        if scheduler is not None and triton and V.graph.module.meta.get(_MARK):
            triton.kernel_type = Overlapping if current_device().has_pdl else WholeRows
        return found

    common.register_backend_for_device(
        "cuda",
        scheduling,
        stock.wrapper_codegen,
        stock.cpp_wrapper_codegen,
        stock.fx_wrapper_codegen,
        common.get_custom_backend_pass_for_device("cuda"),
        common.get_custom_backend_config_for_device("cuda"),
    )
