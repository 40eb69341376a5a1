# SPDX-License-Identifier: Apache-2.0
"""What the docs show of the saved rows of `bench first-token`."""

from vllm_overlay.core.output import format_table
from vllm_overlay.harness.gains import Gain, gain_of
from vllm_overlay.harness.models import DIMENSIONS, expert_shape
from vllm_overlay.harness.results import Row, mean_speedup, pair, select
from vllm_overlay.harness.tables import Headline, card, for_each_run, newest_run

_TOKENS = 1500


def _waits(rows: list[Row], **case: int) -> list[Row]:
    return select(rows, "first-token", timed="first token", **case)


def headline(rows: list[Row]) -> Headline:
    rows = newest_run(_waits(rows, tokens=_TOKENS))
    gain = f"{mean_speedup(rows):.2f}x the first token, {_TOKENS} in ({card(rows)})"
    return Headline("Most", "Hopper", gain)


def _table(rows: list[Row]) -> str:
    def line(row: Row) -> tuple[object, ...]:
        (gpu,) = select(rows, "first-token", **row.case | {"timed": "GPU"})
        waited, worked = (
            pair(r.stock_us / 1000, r.overlay_us / 1000) for r in (row, gpu)
        )
        tuned = row.details.get("tuned")
        return (
            *(row.case["model"], row.case["tokens"]),
            f"{waited} ({row.speedup:.2f}x)",
            f"{tuned['us'] / 1000:.1f}" if tuned else "",
            worked,
        )

    header = "model", "tokens", "first token, ms", "tuned stock", "the GPU works, ms"
    return format_table(header, map(line, _waits(rows)))


def _gains(rows: list[Row]) -> list[Gain]:
    def gain(row: Row) -> Gain:
        model = str(row.case["model"])
        text = f"the first token {row.speedup:.1f}x as soon after {_TOKENS} tokens"
        return gain_of(row, text, model, expert_shape(model))

    # The served v4-flash is cut down, so its gain is not a published model's.
    waits = _waits(rows, tokens=_TOKENS)
    return [gain(row) for row in waits if row.case["model"] in DIMENSIONS]


TABLES = {"first-token": for_each_run(_table, "first-token")}
GAINS = {"prefill-graphs": _gains}
