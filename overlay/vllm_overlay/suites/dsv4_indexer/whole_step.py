# SPDX-License-Identifier: Apache-2.0
"""`bench indexer-step`: the GPU time of GLM-5's decode step at a long context."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from vllm_overlay.core.output import format_table
from vllm_overlay.harness import benchmark, results
from vllm_overlay.harness.server import ARMS
from vllm_overlay.suites.deepseek_v4.engine import Engine
from vllm_overlay.suites.deepseek_v4.engine_pair import require_room, time_decode
from vllm_overlay.suites.deepseek_v4.model import VOCABULARY
from vllm_overlay.suites.popular.models import MODELS

TOKENS = 131072
# What one rank of eight has. The indexer is replicated. A step reads eight experts,
# however many there are.
_ONE_RANK = {
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "intermediate_size": 1536,
    "moe_intermediate_size": 256,
    "n_routed_experts": 16,
    "vocab_size": VOCABULARY,
}
_NEEDED_GIB = 50


def bench(output: Path | None) -> None:
    unit = "GPU milliseconds a decode step of one request"
    benchmark.run("dsv4-indexer", output, _measure, unit, describe)


def _measure(gpu: str) -> Iterator[results.Row]:
    require_room(_NEEDED_GIB)
    with tempfile.TemporaryDirectory() as work, ExitStack() as stack:
        print("Starting two engines of 78 layers. This takes minutes.", flush=True)
        config = MODELS["glm-5"].config | _ONE_RANK
        Path(work, "config.json").write_text(json.dumps(config))
        engines = [stack.enter_context(_engine(Path(work), arm)) for arm in ARMS]
        stock, ours, _ = time_decode(engines, TOKENS, 1)
        details = {"routes": engines[1]("routes")}
    case = {"model": "glm-5", "tokens": TOKENS}
    yield results.Row("indexer-step", case, gpu, stock, ours, details)


def _engine(work: Path, arm: str) -> Engine:
    return Engine(
        work,
        work / f"{arm}.log",
        ARMS[arm],
        max_model_len=TOKENS + 1024,
        max_num_seqs=1,
        kv_cache_memory_bytes=8 << 30,
        compilation_config={"cudagraph_mode": "FULL_DECODE_ONLY"},
    )


def describe(rows: list[results.Row]) -> str:
    def line(row: results.Row) -> tuple[object, ...]:
        times = results.pair(row.stock_us / 1000, row.overlay_us / 1000, 2)
        return *row.case.values(), times, f"{row.speedup:.2f}x"

    return format_table(("model", "tokens", "ms a step", "speed-up"), map(line, rows))
