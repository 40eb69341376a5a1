# SPDX-License-Identifier: Apache-2.0
"""What an indexer layer knows and its calls cannot tell from their arguments."""

from collections.abc import Hashable
from dataclasses import dataclass

from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import (
    HEADS,
    PAGE_KEYS,
    Size,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.route import (
    Route,
    choose_route,
)


@dataclass(frozen=True, order=True)
class Crossover:
    """The fused route wins if a batch's longest row has at least `keys` keys."""

    rows: int
    requests: int
    # None if stock is the faster at the longest context.
    keys: int | None


@dataclass(frozen=True)
class LayerInfo:
    """The defaults assume nothing."""

    top_k: int = 0
    tokens_per_key: int = 1
    # Whether a graph replays only batches whose requests have as many rows as its own.
    uniform_graphs: bool = False
    # Whether the layer has stock's kernels to fall back on.
    deep_gemm: bool = True
    heads: int = HEADS
    # The most keys of a row, or 0 if there is nothing to calibrate.
    max_keys: int = 0
    # From calibration.
    crossovers: tuple[Crossover, ...] = ()
    # Calibration times stock through such a layer.
    is_baseline: bool = False
    block_keys: int = PAGE_KEYS

    def size(self, requests: int, rows: int, keys: int) -> Size:
        return Size(requests, rows, keys, self.top_k, self.heads, self.block_keys)

    def route(self, size: Size, least_tokens: int = 0) -> Route:
        """The batch's longest request has at least `least_tokens`, in any replay."""
        wins = self._wins(size, least_tokens // self.tokens_per_key)
        return choose_route(size, self.deep_gemm, wins)

    def graph_variant(
        self, requests: int, rows: int, tokens: int, least_tokens: int = 0
    ) -> Hashable:
        """Equal for two ranges of contexts if their graphs would do the same work."""
        keys = tokens // self.tokens_per_key
        route = self.route(self.size(requests, rows, keys), least_tokens)
        return route.name, route.tiling

    def _wins(self, size: Size, least_keys: int) -> bool | None:
        """Between two timed batch sizes, it has to win at both."""
        timed = sorted(each for each in self.crossovers if each.rows == size.rows)
        if not timed or size != self.size(size.requests, size.rows, size.keys):
            return None
        below = [each for each in timed if each.requests <= size.requests][-1:]
        above = [each for each in timed if each.requests >= size.requests][:1]
        return all(
            each.keys is not None and each.keys <= least_keys for each in below + above
        )
