# SPDX-License-Identifier: Apache-2.0
"""`bench toy`."""

from pathlib import Path
from timeit import timeit

from vllm_overlay.core import launch
from vllm_overlay.harness import results


def bench(calls: int, output: Path | None) -> None:
    launch.enable_beside_stock("toy-halves")
    from vllm.utils import math_utils
    from vllm_overlay.harness.stock import stock_module

    stock, overlay = (
        timeit("cdiv(7, 2)", number=calls, globals=vars(module)) * 1e6
        for module in (stock_module(math_utils.__name__), math_utils)
    )
    results.save(output, [results.Row("toy", {"calls": calls}, None, stock, overlay)])
