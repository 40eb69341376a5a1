# SPDX-License-Identifier: Apache-2.0
"""Find from which context length the fused route beats stock, on this GPU."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from vllm.config import VllmConfig
from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import (
    PAGE_KEYS,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layer import (
    Crossover,
    LayerInfo,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.select import MAX_KEYS
from vllm.model_executor.kernels.attention.dsa.decode_indexer.trial import (
    Trial,
    random_cache,
)
from vllm.overlay.timing import MIN_SPEEDUP, Stopwatch, are_possible, sample_in_graphs
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.indexer import (
    _supports_native_decode,
    _use_flattening,
)

REQUESTS = (1, 8, 32)
# In units of the top-k, and as the default context buckets have them.
_FLOORS = (0, 1, 2, 8, 32, 64)
_CALLS, _ROUNDS = 4, 5
# The two may break ties within rounding differently.
_MIN_OVERLAP = 0.99


class WrongKeysError(Exception):
    """The fused route does not select what stock does."""


@dataclass(frozen=True)
class Sweep:
    """All of an engine's settings that the result depends on."""

    info: LayerInfo
    # For each number of rows from 1 on, whether stock takes them one by one.
    flattens: tuple[bool, ...]

    @classmethod
    def of(cls, info: LayerInfo, config: VllmConfig) -> "Sweep":
        rows = range(1, config.num_speculative_tokens + 2)
        always = _use_flattening(config)
        return cls(
            info,
            tuple(n > 1 and (always or not _supports_native_decode(n)) for n in rows),
        )

    def batches(self) -> list[tuple[int, int]]:
        """The rows of a request, and the number of requests."""
        return list(itertools.product(range(1, 1 + len(self.flattens)), REQUESTS))

    def floors(self) -> list[int]:
        floors = (n * self.info.top_k for n in _FLOORS)
        return [each for each in floors if each < self._longest]

    def check(self) -> None:
        """Raises `WrongKeysError`."""
        cache = random_cache(current_platform.device_type, self.info.block_keys)
        for rows, requests in self.batches():
            if requests == REQUESTS[1]:
                _check(self._trial(cache, rows, requests, self._longest))

    def crossovers(self, stopwatch: Stopwatch) -> Iterator[Crossover]:
        """Raises `WrongKeysError`."""
        cache = random_cache(current_platform.device_type, self.info.block_keys)
        floors, longest = self.floors(), self._longest
        # Just above each floor, where the fused route is at its worst.
        lengths = [*(min(floor + PAGE_KEYS, longest) for floor in floors), longest]
        for batch in self.batches():
            speedups = []
            for keys in lengths:
                trials = [self._trial(cache, *batch, keys, n) for n in range(_CALLS)]
                speedups.append(_speedup(trials, stopwatch))
            yield Crossover(*batch, least_floor(floors, speedups))

    @property
    def _longest(self) -> int:
        return int(min(self.info.max_keys, MAX_KEYS))

    def _trial(
        self, cache: torch.Tensor, rows: int, requests: int, keys: int, seed: int = 0
    ) -> Trial:
        size = self.info.size(requests, rows, keys)
        return Trial(self.info, size, cache, self.flattens[rows - 1], seed)


def least_floor(floors: list[int], speedups: list[float]) -> int | None:
    """From which on it never loses, if it gains at the last speed-up's length."""
    if speedups[-1] < MIN_SPEEDUP:
        return None
    return next((n for i, n in enumerate(floors) if min(speedups[i:]) >= 1), None)


def _check(trial: Trial) -> None:
    if not trial.overlap() >= _MIN_OVERLAP:
        raise WrongKeysError


def _speedup(trials: list[Trial], stopwatch: Stopwatch) -> float:
    """The fastest round counts, since other work on the GPU only ever adds."""
    _check(trials[0])
    arms = [each.stock for each in trials], [each.fused for each in trials]
    stock, fused = stopwatch.fastest(lambda: sample_in_graphs(arms, _ROUNDS))
    return stock / fused if are_possible((stock, fused)) else 0
