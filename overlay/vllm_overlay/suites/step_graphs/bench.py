# SPDX-License-Identifier: Apache-2.0
"""`bench step`: the host's time for a decode step, with step graphs off and on."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.output import format_table
from vllm_overlay.harness import benchmark, engine, results
from vllm_overlay.harness.models import DIMENSIONS, write_config
from vllm_overlay.suites.deepseek_v4 import model as deepseek_v4
from vllm_overlay.suites.step_graphs.cli import MODELS

BATCHES = (1, 4, 16, 32)


class Engine(engine.Engine):
    probe = f"{__package__}.probe:Probe"


def bench(output: Path | None, models: list[str] | None = None) -> None:
    def rows(gpu: str) -> Iterator[results.Row]:
        for model in dict.fromkeys(models or MODELS):
            print(f"Starting {model}. This takes minutes.", flush=True)
            with tempfile.TemporaryDirectory() as work, start(model, Path(work)) as own:
                yield from measure(gpu, model, own)

    benchmark.run("step-graphs", output, rows, "microseconds a step", describe)


def start(model: str, work: Path) -> Engine:
    options: dict[str, Any] = {"max_num_seqs": max(BATCHES)}
    if model in DIMENSIONS:
        write_config(work / model, DIMENSIONS[model])
        options["gdn_prefill_backend"] = "triton"
    else:
        deepseek_v4.write_config(work / model)
        options["kv_cache_dtype"] = "fp8"
        # Graphs for short prefills would double the start.
        options["compilation_config"] = {"cudagraph_mode": "FULL_DECODE_ONLY"}
    return Engine(work / model, work / f"{model}.log", {}, **options)


def measure(gpu: str, model: str, running: Engine) -> Iterator[results.Row]:
    if not running("has_graphs"):
        lines = running.log.read_text(errors="replace").splitlines()
        reason = next((line for line in lines if "Step graphs" in line), "No reason.")
        raise OverlayError(
            f"{model} got no step graphs, so there is nothing to measure. Its log "
            f"says: {reason}"
        )
    cost = {"cost": running("cost")}
    for batch in BATCHES:
        details = running("compare", batch) | (cost if batch == 1 else {})
        stock, overlay = details.pop("host_us")
        print(f"{model}, batch {batch}: {results.pair(stock, overlay)}", flush=True)
        case = {"model": model, "batch": batch}
        yield results.Row("step", case, gpu, stock, overlay, details)


def describe(rows: list[results.Row]) -> str:
    def line(row: results.Row) -> tuple[object, ...]:
        cost = row.details.get("cost")
        steady, changing = row.details["steady_us"], row.details["changing_us"]
        return (
            *row.case.values(),
            results.pair(row.stock_us, row.overlay_us, 0),
            f"{1 / row.speedup:.0%}",
            results.pair(steady[0], steady[1], 0),
            results.pair(changing[0], changing[1], 0),
            "{seconds} s, {mib} MiB".format(**cost) if cost else "",
        )

    header = (
        *("model", "batch", "host's time", "share left", "whole step"),
        *("with a changing batch", "capture"),
    )
    return format_table(header, map(line, rows))
