# SPDX-License-Identifier: Apache-2.0
"""`bench moe-block`: a model's router, experts and shared expert, stock and fused."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.output import format_table
from vllm_overlay.harness import benchmark, engine, results
from vllm_overlay.suites.moe_dispatch.block_models import (
    MODELS,
    require_block,
    write_model,
)

SIZES = (1, 2, 4, 8, 16, 32, 64)


class Engine(engine.Engine):
    probe = f"{__package__}.block_probe:Probe"


def bench(
    output: Path | None,
    models: list[str] | None = None,
    sizes: list[int] | None = None,
    moe_backend: str = "auto",
) -> None:
    sizes = list(dict.fromkeys(sizes or SIZES))
    if max(sizes) > SIZES[-1]:
        raise OverlayError(
            f"the fused block takes up to {SIZES[-1]} tokens. Lower --m."
        )

    def rows(gpu: str) -> Iterator[results.Row]:
        require_block()
        for model in dict.fromkeys(models or MODELS):
            print(f"Loading {model}.", flush=True)
            with (
                tempfile.TemporaryDirectory() as work,
                start(model, Path(work), moe_backend) as running,
            ):
                running("prepare", sizes)
                yield from measure(gpu, model, running, sizes)

    unit = "microseconds a block: stock → fused, and the memory's floor"
    benchmark.run("moe-dispatch", output, rows, unit, describe)


def start(model: str, work: Path, moe_backend: str) -> Engine:
    options = write_model(work / model, model) | {"moe_backend": moe_backend}
    # Without its block, a layer is then stock's.
    variables = {"VLLM_OVERLAY_MOE_BACKEND": "upstream"}
    return Engine(work / model, work / f"{model}.log", variables, **options)


def measure(
    gpu: str, model: str, running: Engine, sizes: list[int]
) -> Iterator[results.Row]:
    for m in sizes:
        details = running("measure", m)
        stock, fused = details.pop("us")
        case = {"model": model, "m": m}
        yield results.Row("moe-block", case, gpu, stock, fused, details)


def describe(rows: list[results.Row]) -> str:
    sizes = list(dict.fromkeys(row.case["m"] for row in rows))
    means = (
        results.mean_speedup(results.select(rows, "moe-block", m=m)) for m in sizes
    )
    lines = []
    for model in dict.fromkeys(row.case["model"] for row in rows):
        own = results.select(rows, "moe-block", model=model)
        lines.append((model, *map(results.with_floor, own)))
        rivals = [row.details.get("monomoe_us", "") for row in own]
        if any(rivals):
            lines.append(("its MonoMoE", *rivals))
    return format_table(
        ("model", *(f"M={m}" for m in sizes)),
        [*lines, ("speed-up", *(f"{mean:.2f}x" for mean in means))],
    )
