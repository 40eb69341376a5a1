# SPDX-License-Identifier: Apache-2.0
"""`bench portable`: on Hopper, stock DeepSeek-V4 against the path for sm_80."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.output import format_table
from vllm_overlay.harness import benchmark, results
from vllm_overlay.harness.gpu import architecture
from vllm_overlay.harness.server import ARMS
from vllm_overlay.suites.deepseek_v4 import model
from vllm_overlay.suites.deepseek_v4.engine import Engine
from vllm_overlay.suites.deepseek_v4.engine_pair import engine_pair, time_decode
from vllm_overlay.suites.dsv4_portable import pretend

DECODE = (1024, 32668, 65536, 131072, 178479, 287077)
PREFILL = (8192, 32768, 131072)


def bench(output: Path | None) -> None:
    unit = "the GPU's microseconds for one request"
    benchmark.run("dsv4-portable", output, _rows, unit, describe)


def _rows(gpu: str) -> Iterator[results.Row]:
    if architecture() != "sm_90":
        raise OverlayError(
            "this runs stock and the portable path on one GPU, and only Hopper runs "
            "both. Use an H100 or H200, or time your server with `vllm bench serve`."
        )
    with tempfile.TemporaryDirectory() as plugins:
        arms = {"stock": ARMS["stock"], "sm_80": pretend.variables(Path(plugins), 80)}
        with engine_pair(arms, batch=1) as engines:
            rows = list(_measure(gpu, engines))
            if set(engines[1]("routes")) != {"tiled"}:
                raise OverlayError(
                    "the second engine did not take the portable path's indexer. Unset "
                    "VLLM_PLUGINS and the VLLM_OVERLAY_ variables."
                )
    yield from rows


def _measure(gpu: str, engines: list[Engine]) -> Iterator[results.Row]:
    def row(
        phase: str, tokens: int, stock: float, ours: float, **details: object
    ) -> results.Row:
        print(f"{phase}, {tokens} tokens: {results.pair(stock, ours)}", flush=True)
        case = {"phase": phase, "tokens": tokens}
        return results.Row("portable", case, gpu, stock, ours, details)

    def prefill(method: str, tokens: int) -> list[float]:
        prompt = model.prompt(tokens, next(seeds))
        return [engine(method, prompt) for engine in engines]

    for tokens in DECODE:
        yield row("decode", tokens, *time_decode(engines, tokens, batch=1)[:2])
    # Those prompts have compiled the kernels. New ones miss the prefix cache.
    seeds = itertools.count(1)
    # These come first, because the host's launches stay slower after a profile.
    elapsed = {tokens: prefill("time_prefill", tokens) for tokens in PREFILL}
    for tokens in PREFILL:
        stock, ours = map(round, elapsed[tokens])
        busy = prefill("time_prefill_busy", tokens)
        yield row(
            "prefill", tokens, *busy, elapsed={"stock_us": stock, "overlay_us": ours}
        )


def describe(rows: list[results.Row]) -> str:
    lines = (
        (
            row.case["phase"],
            row.case["tokens"],
            results.pair(row.stock_us, row.overlay_us),
            f"{1 / row.speedup:.2f}x",
            _with_host_time(row),
        )
        for row in rows
    )
    header = ("phase", "tokens", "stock → portable", "as long", "with host time")
    return format_table(header, lines)


def _with_host_time(row: results.Row) -> str:
    elapsed = row.details.get("elapsed")
    return f"{elapsed['overlay_us'] / elapsed['stock_us']:.2f}x" if elapsed else ""
