# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from vllm_overlay.core.output import format_table
from vllm_overlay.harness.gains import SERVED, Gain, gain_of
from vllm_overlay.harness.models import expert_shape
from vllm_overlay.harness.results import Row, pair, select
from vllm_overlay.harness.server import ARMS
from vllm_overlay.harness.tables import card, for_each_run


def _serve(rows: list[Row]) -> str:
    def line(row: Row) -> tuple[object, ...]:
        stock, overlay = row.details["stock"], row.details["overlay"]
        calls = overlay.get("moe_calls", {}).items()
        gain = overlay["tokens_per_second"] / stock["tokens_per_second"] - 1
        return (
            *row.case.values(),
            pair(stock["tokens_per_second"], overlay["tokens_per_second"]),
            f"{gain:+.1%}",
            pair(row.stock_us / 1000, row.overlay_us / 1000, 2),
            pair(stock["first_token_us"] / 1000, overlay["first_token_us"] / 1000, 0),
            pair(stock["gpu_busy_percent"], overlay["gpu_busy_percent"], 0),
            f"{overlay['experts_touched']:.0f}",
            ", ".join(f"{n} {path}" for path, n in calls if path in ("block", "gemv")),
        )

    header = (
        *("model", "batch", "tokens a second", "gain", "ms a token"),
        *("first token, ms", "GPU busy, %", "experts a step", "our MoE calls"),
    )
    return format_table(header, map(line, rows))


def _summary(rows: list[Row]) -> str:
    def line(row: Row) -> tuple[object, ...]:
        arms = [row.details[arm] for arm in ("stock", "overlay")]
        rates = [arm["tokens_per_second"] for arm in arms]
        return (
            *(row.case["model"], card([row]), row.details["vllm"]),
            pair(rates[0], rates[1], 0),
            f"{rates[1] / rates[0] - 1:+.1%}",
            f"{arms[1]['gpu_busy_percent']:.0f}%",
        )

    # Each model's newest run on each card.
    newest: dict[tuple[object, ...], Row] = {}
    for row in select(rows, "serve", batch=1):
        newest.setdefault((row.case["model"], row.gpu), row)
    header = ("Model", "GPU", "vLLM", "Tokens a second", "Gain", "GPU busy")
    return format_table(header, (line(newest[key]) for key in sorted(newest)))


def _gains(rows: list[Row]) -> list[Gain]:
    def gain(row: Row) -> Gain:
        stock, overlay = (row.details[arm]["tokens_per_second"] for arm in ARMS)
        text = f"{overlay / stock - 1:+.1%} tokens a second at batch 1"
        model = str(row.case["model"])
        return gain_of(row, text, model, expert_shape(model), vllm=row.details["vllm"])

    return list(map(gain, select(rows, "serve", batch=1)))


TABLES = {"serve": for_each_run(_serve, "serve"), "served": _summary}
GAINS = {SERVED: _gains}
