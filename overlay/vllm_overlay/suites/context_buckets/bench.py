# SPDX-License-Identifier: Apache-2.0
"""`bench buckets`: the GPU time of DeepSeek-V4's decode step, overlay off and on."""

from collections.abc import Iterator
from pathlib import Path

from vllm_overlay.core.output import format_table
from vllm_overlay.harness import benchmark, results
from vllm_overlay.harness.server import ARMS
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
    "VLLM_OVERLAY_STEP_FUSIONS": "0",
    "VLLM_OVERLAY_STEP_GRAPHS": "off",
}
_ARMS = ARMS | {"overlay": _OTHERS}


def bench(output: Path | None) -> None:
    unit = "GPU microseconds a decode step"
    benchmark.run("context-buckets", output, _measure, unit, describe)


def _measure(gpu: str) -> Iterator[results.Row]:
    with engine_pair(_ARMS, max(batch for _, batch in CASES)) as engines:
        for n, (tokens, batch) in enumerate(CASES):
            stock, ours, bound = time_decode(engines, tokens, batch)
            details = {"bound": bound, "routes": sorted(engines[1]("routes"))}
            details |= {} if n else {"cost": engines[1]("bucket_cost")}
            case = {"tokens": tokens, "batch": batch}
            yield results.Row("buckets", case, gpu, stock, ours, details)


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
