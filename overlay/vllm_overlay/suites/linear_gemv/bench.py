# SPDX-License-Identifier: Apache-2.0
"""`bench linear`: each kind of a model's linear layers, stock and as a GEMV."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from vllm_overlay.harness import benchmark, engine, results
from vllm_overlay.suites.linear_gemv.models import MODELS, write_model


class Engine(engine.Engine):
    probe = f"{__package__}.probe:Probe"


def bench(output: Path | None, models: list[str] | None = None) -> None:
    def rows(gpu: str) -> Iterator[results.Row]:
        for model in dict.fromkeys(models or MODELS):
            print(f"Loading {model}.", flush=True)
            yield from measure(gpu, model)

    benchmark.run("linear-gemv", output, rows, "microseconds a layer")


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
