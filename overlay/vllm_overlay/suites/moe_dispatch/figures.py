# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

import json

from vllm_overlay.core.output import format_table
from vllm_overlay.core.series import Series
from vllm_overlay.harness.gains import Gain, gain_of
from vllm_overlay.harness.models import expert_shape
from vllm_overlay.harness.results import Row, mean_speedup, select
from vllm_overlay.harness.tables import (
    Headline,
    card,
    for_each_run,
    newest_run,
    speedups,
)
from vllm_overlay.suites.moe_dispatch import block_bench
from vllm_overlay.suites.moe_dispatch.sizes import SHAPES


def _shipped(_: list[Row]) -> str:
    """The GEMV's largest M, and DeepGEMM's smallest, in the shipped tables."""
    configs = Series.default().overlay / "vllm/model_executor/layers/fused_moe/configs"
    tables = [
        json.loads(path.read_bytes())
        for path in sorted(configs.glob("dispatch-*.json"))
    ]
    cells: dict[str, dict[str, str]] = {}
    for table in tables:
        for entry in table["entries"]:
            shape, large = (
                ", ".join(map(str, entry["shape"].values())),
                entry["deepgemm_m"],
            )
            cell = f"M ≤ {entry['gemv_max_m']['captured']}"
            cell += f"; DeepGEMM from {large['min']:,}" if large else ""
            cells.setdefault(shape, {})[table["device"]] = cell
    devices = [table["device"] for table in tables]
    lines = (
        (shape, *(own.get(d, "") for d in devices)) for shape, own in cells.items()
    )
    return format_table(("experts, N, K, top-k", *devices), lines)


def headline(rows: list[Row]) -> Headline:
    rows = newest_run(select(rows, "moe-block", m=1))
    gain = f"{mean_speedup(rows):.2f}x a one-token MoE block ({card(rows)})"
    return Headline("MoE", "Hopper", gain)


def _gains(rows: list[Row]) -> list[Gain]:
    found = []
    for row in select(rows, "moe-block", m=1):
        model, like = str(row.case["model"]), {"format": row.details["format"]}
        text = f"{row.speedup:.2f}x a one-token MoE block on {row.details['stock']}"
        found.append(gain_of(row, text, model, expert_shape(model), by="block", **like))
    for row in select(rows, "moe", m=1):
        model = str(row.case["shape"])
        text = f"{row.speedup:.2f}x a one-token call of the routed experts"
        found.append(gain_of(row, text, model, SHAPES[model], by="gemv"))
    return found


TABLES = {
    "moe-shapes": _shipped,
    "moe-block": for_each_run(block_bench.describe, "moe-block"),
    "moe": speedups("moe", "shape", "m", "M={}"),
}
GAINS = {"moe-dispatch": _gains}
