# SPDX-License-Identifier: Apache-2.0
"""Have the tuner find from which context length the fused route beats stock."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, replace

import torch

import vllm.envs as envs
from vllm.config import VllmConfig
from vllm.model_executor.kernels.attention.dsa.decode_indexer import fused, trial
from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import PAGE_KEYS
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layer import (
    Crossover,
    LayerInfo,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.route import (
    choose_route,
    is_benchmarked,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.select import MAX_KEYS
from vllm.overlay.device import Device
from vllm.overlay.paths.dsv4_indexer import CALIBRATE
from vllm.overlay.reasons import Checks, refuse_if, setting
from vllm.overlay.timing import MIN_SPEEDUP, Calls
from vllm.overlay.tunable import Speedups, Tunable
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.indexer import (
    _supports_native_decode,
    _use_flattening,
)

REQUESTS = (1, 8, 32)
# In units of the top-k, and as the default context buckets have them.
_FLOORS = (0, 1, 2, 8, 32, 64)
_CALLS = 4
# The two may break ties within rounding differently.
_MIN_OVERLAP = 0.99
_WRONG_KEYS = "the fused route selects other keys"


def tunables(
    config: VllmConfig, layers: list[torch.nn.Module], device: Device
) -> list[Tunable]:
    by_info = defaultdict(list)
    for layer in layers:
        by_info[layer.decode_indexer].append(layer)
    rows = range(1, 2 + config.num_speculative_tokens)
    sizes = (info.size(1, n, 1) for info in by_info for n in rows)
    shapes = (
        fused.shape_of(s) for s in sizes if choose_route(s, wins=True).name == "fused"
    )
    found: list[Tunable] = [
        CudaKernels(s) for s in dict.fromkeys(shapes) if device.is_hopper
    ]
    for info, own in by_info.items():
        if (
            info.max_keys
            and envs.VLLM_OVERLAY_INDEXER_BACKEND == "auto"
            and choose_route(info.size(1, rows[-1], 1), wins=True).name == "fused"
        ):
            always = _use_flattening(config)
            flattens = (
                n > 1 and (always or not _supports_native_decode(n)) for n in rows
            )
            found.append(Indexers(Kind(info, tuple(flattens)), own, device))
    return found


class CudaKernels(Tunable):
    """Without them, the fused route runs Triton's on all ranks."""

    kind: fused.Shape
    candidates, otherwise, needs_every_rank = (), "Triton kernels", True

    def __init__(self, kind: fused.Shape) -> None:
        self.kind = kind

    def checks(self) -> Checks:
        yield not fused.cuda_kernels(*self.kind), "the CUDA ones are missing"

    def attach(self, member: object, speedups: Speedups | None) -> None:
        (fused.lacking.add if speedups is None else fused.lacking.discard)(self.kind)


@dataclass(frozen=True)
class Kind:
    info: LayerInfo
    # For each number of rows from 1 on, whether stock takes them one by one.
    flattens: tuple[bool, ...]

    def __str__(self) -> str:
        return f"{self.info.heads} heads and a top-k of {self.info.top_k}"


class Indexers(Tunable):
    """A size is a request's rows, the number of requests, and their keys."""

    kind: Kind
    candidates, needs_every_rank = ("fused",), True

    def __init__(
        self, kind: Kind, layers: list[torch.nn.Module], device: Device
    ) -> None:
        self.kind, self.layers, self._device = kind, layers, device
        self._longest = longest = int(min(kind.info.max_keys, MAX_KEYS))
        self._floors = [
            n * kind.info.top_k for n in _FLOORS if n * kind.info.top_k < longest
        ]
        # Just above each floor, where the fused route is at its worst.
        self._lengths = [*(min(n + PAGE_KEYS, longest) for n in self._floors), longest]
        self._batches = list(
            itertools.product(range(1, 1 + len(kind.flattens)), REQUESTS)
        )
        self.sizes = [
            (*batch, keys) for batch in self._batches for keys in self._lengths
        ]
        # Whether it takes the fused route when it has no crossovers.
        self._is_default = is_benchmarked(kind.info.size(1, 1, 1))

    def kernels(self) -> tuple[()]:
        return ()

    def planned(self) -> Speedups | None:
        """There one row wins at every length. More lose for a short request."""
        is_known = self._device.name == "NVIDIA H200" and len(self.kind.flattens) == 1
        return {} if is_known and self._is_default else None

    def untimed(self) -> Speedups | None:
        if CALIBRATE.read() == "1":
            return None
        refuse_if(not self._is_default, setting(CALIBRATE.name, 0))
        return {}

    def checks(self) -> Checks:
        for rows in range(1, 1 + len(self.kind.flattens)):
            (one,) = self._trials((rows, REQUESTS[1], self._longest), 1)
            yield not one.overlap() >= _MIN_OVERLAP, _WRONG_KEYS

    def arms(self, size: tuple[int, int, int]) -> list[Calls]:
        trials = self._trials(size, _CALLS)
        refuse_if(not trials[0].overlap() >= _MIN_OVERLAP, _WRONG_KEYS)
        return [[each.stock for each in trials], [each.fused for each in trials]]

    def attach(self, member: object, speedups: Speedups | None) -> str | None:
        crossovers = []
        for batch in self._batches:
            if speedups:
                own = [speedups[*batch, keys][0] for keys in self._lengths]
                crossovers.append(Crossover(*batch, least_floor(self._floors, own)))
            elif speedups is None and self._is_default:
                crossovers.append(Crossover(*batch, None))
        for layer in self.layers:
            layer.decode_indexer = replace(self.kind.info, crossovers=tuple(crossovers))
        least = [each.keys for each in crossovers if each.keys is not None]
        return f"the fused route, at best from {min(least)} keys" if least else None

    def _trials(self, size: tuple[int, int, int], count: int) -> list[trial.Trial]:
        info, (rows, requests, keys) = self.kind.info, size
        cache = trial.random_cache(current_platform.device_type, info.block_keys)
        call = (
            info,
            info.size(requests, rows, keys),
            cache,
            self.kind.flattens[rows - 1],
        )
        return [trial.Trial(*call, seed) for seed in range(count)]


def least_floor(floors: list[int], speedups: list[float]) -> int | None:
    """From which on it never loses, if it gains at the last speed-up's length."""
    if speedups[-1] < MIN_SPEEDUP:
        return None
    return next((n for i, n in enumerate(floors) if min(speedups[i:]) >= 1), None)
