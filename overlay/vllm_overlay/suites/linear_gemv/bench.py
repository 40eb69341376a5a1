# SPDX-License-Identifier: Apache-2.0
"""`bench linear`: each kind of a model's linear layers, stock and as a GEMV."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

from vllm_overlay.core import launch
from vllm_overlay.core.output import check_writable, format_table
from vllm_overlay.harness import engine, results
from vllm_overlay.harness.gpu import require_gpu
from vllm_overlay.suites.linear_gemv.models import MODELS, write_model


class Engine(engine.Engine):
    probe = f"{__package__}.probe:Probe"


def bench(output: Path | None, models: list[str] | None = None) -> None:
    check_writable(output)
    launch.enable("linear-gemv")
    gpu = require_gpu()
    rows = []
    for model in dict.fromkeys(models or MODELS):
        print(f"Loading {model}.", flush=True)
        for row in measure(gpu, model):
            rows.append(row)
            results.save(output, rows)
    print(f"{gpu}, microseconds a layer: stock → GEMV, and the memory's floor.")
    print(describe(rows))


def measure(gpu: str, model: str) -> Iterator[results.Row]:
    with tempfile.TemporaryDirectory() as work:
        directory, log = Path(work, model), Path(work, f"{model}.log")
        options = write_model(directory, model)
        variables = {"VLLM_OVERLAY_LINEAR_GEMV": "1"}
        with Engine(directory, log, variables, **options) as running:
            for kind in running("kinds"):
                for m, details in running("measure", kind).items():
                    stock, ours = details.pop("us")
                    case = {"model": model, "shape": kind, "m": m}
                    yield results.Row("linear", case, gpu, stock, ours, details)


def describe(rows: list[results.Row]) -> str:
    def layer(row: results.Row) -> tuple[object, ...]:
        return row.case["model"], row.case["shape"], row.details["floor_us"]

    lines = (
        (*name, *(results.pair(row.stock_us, row.overlay_us) for row in cells))
        for name, cells in itertools.groupby(rows, layer)
    )
    sizes = dict.fromkeys(f"M={row.case['m']}" for row in rows)
    return format_table(("model", "layer", "floor", *sizes), lines)
