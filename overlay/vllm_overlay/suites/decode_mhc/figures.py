# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from vllm_overlay.harness.gains import Gain, gain_of
from vllm_overlay.harness.results import Row, select
from vllm_overlay.harness.tables import Headline, card, newest_run, speedups


def _typical(rows: list[Row]) -> Row:
    return newest_run(select(rows, "mhc", model="v4-flash", m=1))[0]


def _text(row: Row) -> str:
    return f"{row.speedup:.2f}x the hyper-connections at one token"


def headline(rows: list[Row]) -> Headline:
    row = _typical(rows)
    return Headline("DeepSeek-V4", "Hopper", f"{_text(row)} ({card([row])})")


def _gains(rows: list[Row]) -> list[Gain]:
    row = _typical(rows)
    return [gain_of(row, _text(row), "v4-flash")]


TABLES = {"mhc": speedups("mhc", "model", "m", "M={}")}
GAINS = {"decode-mhc": _gains}
