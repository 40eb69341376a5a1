# SPDX-License-Identifier: Apache-2.0
"""Compile at start what a layer's routes may launch, through vLLM's JIT warm-up."""

from dataclasses import dataclass

from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import Size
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
from vllm.model_executor.warmup.jit_warmup import VllmJitKernel


class DecodeIndexer(VllmJitKernel["DecodeIndexer.CompileKey"]):
    @dataclass(frozen=True)
    class CompileKey:
        tiled: bool
        top_k: int
        rows: int

    def get_warmup_keys(
        self, top_k: int, most_rows: int, most_keys: int, deep_gemm: bool = True
    ) -> list[CompileKey]:
        # Between the shortest and the longest context no other route turns up.
        routes = {
            (rows, choose_route(Size(1, rows, keys, top_k), deep_gemm).name)
            for rows in range(1, most_rows + 1)
            for keys in (1, min(most_keys, MAX_KEYS))
        }
        return [
            self.CompileKey(route == "tiled", top_k, rows)
            for rows, route in sorted(routes)
            if route != "upstream"
        ]

    def compile(self, key: CompileKey) -> None:
        if key.tiled:
            compile_tiled()
        else:
            compile_paged(key.top_k, key.rows)
        compile_select(key.top_k)


warm_up = DecodeIndexer()
