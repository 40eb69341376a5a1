# SPDX-License-Identifier: Apache-2.0
"""The README's table: each patch, whom it is for, its gain, and the evidence."""

from vllm_overlay.suites.dsv4_indexer.bench import on_route
from vllm_overlay.harness.results import Row, mean_speedup, pair, select
from vllm_overlay.core.output import format_table


def describe(rows: list[Row]) -> str:
    (serve,) = _on_one_gpu(select(rows, "serve", model="qwen3-30b", batch=1))
    moe = _on_one_gpu(select(rows, "moe", m=1))
    verifiers = _on_one_gpu(
        on_route(select(rows, "indexer", rows_per_request=6), "fused")
    )
    long = [row for row in verifiers if int(row.case["tokens"]) >= 131072]
    buckets = _on_one_gpu(select(rows, "buckets"))
    shares = [1 - 1 / row.speedup for row in buckets if row.details["bound"]]
    planner = _on_one_gpu(select(rows, "planner"))
    prefills = [row for row in planner if str(row.case["name"]).startswith("prefill")]
    rocm = _on_one_gpu(select(rows, "rocm", ratio=4))
    portable = _on_one_gpu(select(rows, "portable"))
    decode, prefill = (
        max(1 / row.speedup for row in select(portable, "portable", phase=phase))
        for phase in ("decode", "prefill")
    )
    stock, overlay = (
        serve.details[arm]["tokens_per_second"] for arm in ("stock", "overlay")
    )
    lines = (
        (
            "[`moe-dispatch`](docs/moe-dispatch.md)",
            "Block-FP8 MoE",
            "H100, H200; others once calibrated",
            (
                f"{mean_speedup(moe):.2f}x a one-token call ({_card(moe)}); Qwen3-30B "
                f"at batch 1, {pair(stock, overlay, 0)} tokens/s ({_card([serve])})"
            ),
            "Against FP32, and served, on an H100 and an H200",
        ),
        (
            "[`dsv4-indexer`](docs/indexer.md#routes)",
            "DeepSeek-V4",
            "Hopper",
            f"{mean_speedup(long):.2f}x for six rows, from 128k tokens ({_card(long)})",
            "Against FP32, and in a model, on an H100",
        ),
        (
            "[`context-buckets`](docs/indexer.md#context-buckets)",
            "DeepSeek-V4",
            "NVIDIA",
            (
                f"{min(shares):.1%} to {max(shares):.1%} off a decode step, up to 2048 "
                f"tokens ({_card(buckets)})"
            ),
            "In a model, on an H100",
        ),
        (
            "[`msa-planner`](docs/msa-planner.md)",
            "MiniMax-M3",
            "Blackwell",
            f"{_saved(prefills, 0)} a prefill step ({_card(prefills)})",
            "Bit for bit on an H100; not run on Blackwell",
        ),
        (
            "[`rocm-dense-decode`](docs/deepseek-v4.md#dense-rows-on-gfx950)",
            "DeepSeek-V4",
            "MI350X, MI355X",
            f"{_saved(rocm, 1)} a C4 layer ({_card(rocm)})",
            "Bit for bit on Hopper; not run on an AMD GPU",
        ),
        (
            "[`topk-mapper-bounds`](docs/deepseek-v4.md#the-top-k-mapper)",
            "DeepSeek-V4, V4.1",
            "NVIDIA, XPU",
            "Fixes a read past the block table",
            "compute-sanitizer on an H100",
        ),
        (
            "[`dsv4-portable`](docs/portable.md) (experimental)",
            "DeepSeek-V4",
            "A100, A10, L40S, RTX 4090",
            (
                f"Runs where stock cannot. Decode takes up to {decode:.2f}x stock's "
                f"time, prefill {prefill:.2f}x ({_card(portable)})"
            ),
            "Against stock and FP32 on an H100; only compiled for these cards",
        ),
    )
    return format_table(("Patch", "Model", "GPU", "Gain", "Verified"), lines)


def _on_one_gpu(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.gpu == rows[0].gpu]


def _card(rows: list[Row]) -> str:
    return str(rows[0].gpu).split()[1]


def _saved(rows: list[Row], digits: int) -> str:
    saved = [row.stock_us - row.overlay_us for row in rows]
    return f"{min(saved):.{digits}f} to {max(saved):.{digits}f} µs less"
