# SPDX-License-Identifier: Apache-2.0
"""Give stock's Triton kernel the best tiles, for a fairer comparison at small M."""

from collections.abc import Callable
from functools import partial

from vllm.model_executor.layers.fused_moe import override_config  # type: ignore[attr-defined]
from vllm_overlay.harness.timing import Calls, sample_captured

TILES = [
    {
        "BLOCK_SIZE_M": 16,
        "BLOCK_SIZE_N": columns,
        "BLOCK_SIZE_K": 128,
        "GROUP_SIZE_M": 1,
        "num_warps": warps,
        "num_stages": stages,
    }
    for columns, warps in ((32, 2), (64, 4), (128, 4), (128, 8))
    for stages in (2, 3, 4, 6)
]


def with_best_tiles(calls: Calls) -> list[Callable[[], object]]:
    """Stock's calls, under the fastest of `TILES` and of the tiles that vLLM picks."""

    def tiled(tiles: dict[str, int], call: Callable[[], object]) -> object:
        with override_config(tiles):
            return call()

    choices: list[list[Callable[[], object]]] = [list(calls)]
    choices += ([partial(tiled, tiles, call) for call in calls] for tiles in TILES)
    times = [min(samples) for samples in sample_captured(choices, rounds=3)]
    return choices[times.index(min(times))]
