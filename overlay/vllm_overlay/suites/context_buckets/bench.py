# SPDX-License-Identifier: Apache-2.0
"""`bench buckets`: the GPU time of DeepSeek-V4's decode step, overlay off and on."""

from pathlib import Path

from vllm_overlay.core import launch
from vllm_overlay.core.output import check_writable, format_table
from vllm_overlay.harness import results
from vllm_overlay.harness.gpu import require_gpu
from vllm_overlay.harness.server import ARMS
from vllm_overlay.suites.deepseek_v4.engine import Engine
from vllm_overlay.suites.deepseek_v4.engine_pair import engine_pair, time_decode

# Tokens of context, and requests.
CASES = (
    *((1024, batch) for batch in (1, 4, 16, 32)),
    *((tokens, 1) for tokens in (1900, 32668, 178479, 287077)),
)
# Without the patches that gain at every length.
_OTHERS = {
    "VLLM_OVERLAY_MOE_BACKEND": "upstream",
    "VLLM_OVERLAY_DECODE_MHC": "0",
    "VLLM_OVERLAY_LINEAR_GEMV": "0",
    "VLLM_OVERLAY_STEP_GRAPHS": "off",
}
_ARMS = ARMS | {"overlay": _OTHERS}


def bench(output: Path | None) -> None:
    check_writable(output)
    launch.enable("context-buckets")
    gpu = require_gpu()
    with engine_pair(_ARMS, max(batch for _, batch in CASES)) as engines:
        rows = [measure(gpu, engines, *case) for case in CASES]
        rows[0].details["cost"] = engines[1]("bucket_cost")
    results.save(output, rows)
    print(f"{gpu}, GPU microseconds a decode step.")
    print(describe(rows))


def measure(gpu: str, engines: list[Engine], tokens: int, batch: int) -> results.Row:
    stock, overlay, bound = time_decode(engines, tokens, batch)
    print(f"{tokens} tokens, batch {batch}: {results.pair(stock, overlay)}", flush=True)
    case: dict[str, str | int] = {"tokens": tokens, "batch": batch}
    details = {"bound": bound, "routes": sorted(engines[1]("routes"))}
    return results.Row("buckets", case, gpu, stock, overlay, details)


def describe(rows: list[results.Row]) -> str:
    lines = (
        (
            row.case["tokens"],
            row.case["batch"],
            row.details["bound"] or "max_model_len",
            results.pair(row.stock_us, row.overlay_us),
            f"{1 - 1 / row.speedup:.1%}",
        )
        for row in rows
    )
    table = format_table(("tokens", "batch", "graph's bound", "a step", "saved"), lines)
    cost = "The {graphs} added graphs take {seconds} s and {mib} MiB to capture."
    return f"{table}\n\n{cost.format(**rows[0].details['cost'])}"
