# SPDX-License-Identifier: Apache-2.0
"""`bench moe`: one MoE call through `FusedMoEKernel.apply`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness import benchmark, results

SIZES = (1, 2, 4, 8, 16)
EAGER_SIZES = (1, 16, 128, 1024, 4096, 8192)


def bench(
    names: list[str] | None,
    sizes: list[int] | None,
    output: Path | None,
    eager: bool = False,
    retune: bool = False,
    moe_backend: str = "auto",
) -> None:
    if eager and retune:
        raise OverlayError("--retune times CUDA graphs. Leave out --eager.")
    sizes = sizes or list(EAGER_SIZES if eager else SIZES)
    measure = partial(_measure, names, sizes, eager, retune, moe_backend)
    rows = benchmark.run("moe-dispatch", output, measure, "microseconds a call")
    for m in sizes if rows else ():
        mean = results.mean_speedup([row for row in rows if row.case["m"] == m])
        print(f"M={m}: geometric mean {mean:.2f}x")


def _measure(
    names: list[str] | None,
    sizes: list[int],
    eager: bool,
    retune: bool,
    moe_backend: str,
    gpu: str,
) -> Iterator[results.Row]:
    from vllm_overlay.harness.timing import (
        bytes_per_microsecond,
        sample_eager,
        time_captured,
    )
    from vllm_overlay.suites.moe_dispatch.baseline import baseline
    from vllm_overlay.suites.moe_dispatch.inputs import named_shapes
    from vllm_overlay.suites.moe_dispatch.retune import with_best_tiles
    from vllm_overlay.suites.moe_dispatch.workload import Workload

    area = "moe-eager" if eager else "moe-retuned" if retune else "moe"
    for name, shape in named_shapes(names).items():
        if (experts := baseline(shape, moe_backend)) is None:
            continue
        workload = Workload(shape, None, experts)
        for m in sizes:
            batches = workload.batches(m, "random")
            path = workload.verify(batches[0], workload.expected(m, "random"), eager)
            arms = workload.arms(batches)
            if retune:
                arms[0] = with_best_tiles(arms[0])
            # A busy host only ever adds to an eager round, so the fastest one counts.
            stock, overlay = (
                map(min, sample_eager(arms, 31)) if eager else time_captured(arms)
            )
            floor = workload.weight_bytes(batches) / bytes_per_microsecond()
            details = dict(stock=experts.__name__, path=path, floor_us=round(floor, 1))
            yield results.Row(
                area, {"shape": name, "m": m}, gpu, stock, overlay, details
            )
        del workload, arms  # Free its weights before the next shape's are made.
