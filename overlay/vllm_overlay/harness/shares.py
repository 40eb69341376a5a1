# SPDX-License-Identifier: Apache-2.0
"""The figures of a patch whose gain is its share of a step, from `bench patches`."""

from dataclasses import dataclass

from vllm_overlay.core.output import format_table
from vllm_overlay.harness.gains import Gain, gain_of
from vllm_overlay.harness.results import Row, pair, select
from vllm_overlay.harness.tables import card, for_each_run, newest_run


@dataclass(frozen=True)
class Shares:
    patch: str

    def table(self, rows: list[Row]) -> str:
        def line(row: Row) -> tuple[object, ...]:
            times = pair(row.stock_us / 1000, row.overlay_us / 1000, 2)
            return row.case["model"], times, f"{row.speedup:.2f}x"

        def of_a_run(own: list[Row]) -> str:
            return format_table(("model", "ms a token", "speed-up"), map(line, own))

        return for_each_run(of_a_run, "patches")(self._own(rows))

    def headline(self, rows: list[Row], of: str) -> str:
        row = newest_run(self._own(rows))[0]
        return f"{row.speedup:.2f}x {of} ({card([row])})"

    def gains(self, rows: list[Row]) -> list[Gain]:
        text = "{:.2f}x a one-token step, beside the other patches"
        own = self._own(rows)
        return [gain_of(n, text.format(n.speedup), n.case["model"]) for n in own]

    def _own(self, rows: list[Row]) -> list[Row]:
        return select(rows, "patches", patch=self.patch)
