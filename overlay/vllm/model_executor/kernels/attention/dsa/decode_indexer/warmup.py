# SPDX-License-Identifier: Apache-2.0
"""Compile at start what a layer's routes may launch, through vLLM's JIT warm-up."""

from collections.abc import Iterator
from typing import Any

from vllm.model_executor.kernels.attention.dsa.decode_indexer.fused import compile_fused
from vllm.model_executor.kernels.attention.dsa.decode_indexer.paged import (
    compile_paged,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.route import choose_route
from vllm.model_executor.kernels.attention.dsa.decode_indexer.select import (
    MAX_KEYS,
    compile_select,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.tiled import (
    compile_tiled,
)
from vllm.overlay.warmup import Build, WarmUp


class DecodeIndexer(WarmUp):
    def builds(self, *arguments: Any) -> Iterator[Build]:
        info, most_rows, most_keys = arguments
        top_k, heads = info.top_k, info.heads
        # Whatever a calibration may find, if the layer can have one.
        wins = True if info.max_keys else None
        for rows in range(1, most_rows + 1):
            # Between the shortest and the longest context no other route turns up.
            for keys in (1, min(most_keys, MAX_KEYS)):
                size = info.size(1, rows, keys)
                route = choose_route(size, info.deep_gemm, wins)
                if route.name == "upstream":
                    continue
                if route.name == "fused":
                    yield Build(compile_fused, (info.size(1, rows, 1),))
                    continue
                yield Build(compile_select, (top_k,))
                if route.tiling:
                    yield Build(compile_tiled, (heads,))
                else:
                    yield Build(compile_paged, (top_k, rows, heads))


warm_up = DecodeIndexer()
