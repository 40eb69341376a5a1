# SPDX-License-Identifier: Apache-2.0
"""`bench indexer`: scoring plus top-k for one layer, through `sparse_attn_indexer`."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness import benchmark, results
from vllm_overlay.harness.plots import check_plot, save_plot
from vllm_overlay.suites.dsv4_indexer.models import BLOCK_KEYS, DEFAULT, INDEXERS

# Requests, and the rows of each.
BATCHES = ((1, 1), (1, 6), (8, 6), (32, 1))
TOKENS = (1024, 4096, 16384, 32768, 131072, 287077, 1048576)
_CALLS = 8
# Calls that take turns over this much of the cache never find their keys in the L2.
_COLD_BYTES = 256 << 20
_KEY_BYTES = 132


def bench(
    output: Path | None,
    batches: list[tuple[int, int]] | None = None,
    tokens: list[int] | None = None,
    plot_file: Path | None = None,
    models: list[str] | None = None,
) -> None:
    def cases(gpu: str) -> Iterator[results.Row]:
        from vllm.utils.deep_gemm import is_deep_gemm_supported

        if not is_deep_gemm_supported():
            raise OverlayError(
                "stock's indexer needs DeepGEMM, which cannot run here. Use a Hopper "
                "or Blackwell GPU; `vllm-overlay check` runs anywhere."
            )
        for model in dict.fromkeys(models or [DEFAULT]):
            for batch in batches or BATCHES:
                for count in tokens or lengths(model):
                    yield measure(gpu, *batch, count, model)

    if plot_file:
        check_plot(plot_file)
    rows = benchmark.run("dsv4-indexer", output, cases, "microseconds a layer")
    if plot_file:
        save_plot(time_per_key(rows), plot_file)


def lengths(model: str) -> list[int]:
    """The default ones, as far as the model's context goes."""
    return sorted({min(count, INDEXERS[model].max_tokens) for count in TOKENS})


def model_of(row: results.Row) -> str:
    return str(row.case.get("model", DEFAULT))


def on_route(rows: list[results.Row], route: str) -> list[results.Row]:
    rows = results.select(rows, "indexer")
    return [row for row in rows if row.details["route"] == route]


def by_batch(rows: list[results.Row]) -> dict[str, list[results.Row]]:
    """The rows of each `REQUESTSxROWS`, from the shortest context to the longest."""
    batches: dict[str, list[results.Row]] = {}
    for row in sorted(rows, key=lambda row: row.case["tokens"]):
        name = "{requests}x{rows_per_request}".format(**row.case)
        if model_of(row) != DEFAULT:
            name = f"{model_of(row)} {name}"
        batches.setdefault(name, []).append(row)
    return batches


def time_per_key(rows: list[results.Row]) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for number, (name, cells) in enumerate(by_batch(rows).items()):
        tokens = [row.case["tokens"] for row in cells]
        for arm, style in (("stock", "--"), ("overlay", ".-")):
            times = [
                1000 * getattr(row, f"{arm}_us") / _keys(**row.case) for row in cells
            ]
            axes.plot(tokens, times, f"C{number}{style}", label=f"{name}, {arm}")
    axes.set(xlabel="tokens of context", ylabel="ns a key", xscale="log", yscale="log")
    axes.set_title(f"Scoring plus top-k, {rows[0].gpu}")
    axes.legend(fontsize="small")
    return figure


def _keys(requests: Any, tokens: Any, model: Any = DEFAULT, **_: Any) -> int:
    return int(requests * max(1, tokens // INDEXERS[model].tokens_per_key))


def measure(
    gpu: str, requests: int, rows: int, tokens: int, model: str = DEFAULT
) -> results.Row:
    from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import Size
    from vllm.model_executor.kernels.attention.dsa.decode_indexer.hooks import calls
    from vllm.model_executor.kernels.attention.dsa.decode_indexer.route import (
        choose_route,
    )
    from vllm_overlay.harness.timing import (
        bytes_per_microsecond,
        fp8_operations_per_microsecond,
        time_captured,
    )
    from vllm_overlay.suites.dsv4_indexer.step import (
        HEAD_DIM,
        ROUNDING,
        Step,
        causal,
    )

    heads, top_k, ratio, _ = INDEXERS[model]
    keys = _keys(requests, tokens, model)
    layers = min(_CALLS, 1 + _COLD_BYTES // (keys * _KEY_BYTES))
    seen = [causal(max(tokens, rows), rows, ratio)] * requests
    block_keys = BLOCK_KEYS.get(model, 64)
    step = Step(
        seen,
        "cuda",
        top_k,
        layers=layers,
        tokens_per_key=ratio,
        heads=heads,
        block_keys=block_keys,
    )
    backend = os.environ.get("VLLM_OVERLAY_INDEXER_BACKEND", "auto")
    # Also where a server's calibration would find it slower.
    size = Size(requests, rows, keys // requests, top_k, heads, block_keys)
    if choose_route(size, wins=True).name == "fused":
        backend = "fused"
    before = calls.copy()
    step(backend)
    (route,) = calls - before
    if not step.error() < ROUNDING:
        raise OverlayError(
            f"the {route} route selects wrong keys at {tokens} tokens. Serve with "
            "VLLM_OVERLAY_DISABLE=dsv4-indexer, and report this."
        )
    stock, overlay = time_captured(
        [
            [partial(step, arm, n % layers) for n in range(_CALLS)]
            for arm in ("upstream", backend)
        ]
    )
    floor = max(
        keys * _KEY_BYTES / bytes_per_microsecond(),
        2 * keys * rows * heads * HEAD_DIM / fp8_operations_per_microsecond(),
    )
    case = dict(requests=requests, rows_per_request=rows, tokens=tokens, model=model)
    details = {"route": route, "floor_us": round(floor, 2)}
    return results.Row("indexer", case, gpu, stock, overlay, details)
