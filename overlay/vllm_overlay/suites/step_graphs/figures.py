# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from vllm_overlay.harness.gains import Gain, gain_of
from vllm_overlay.harness.models import expert_shape
from vllm_overlay.harness.results import Row, mean_speedup, select
from vllm_overlay.harness.tables import Headline, card, for_each_run, newest_run
from vllm_overlay.suites.step_graphs import bench


def headline(rows: list[Row]) -> Headline:
    rows = newest_run(select(rows, "step", batch=1))
    gain = f"{1 - 1 / mean_speedup(rows):.0%} less host time ({card(rows)})"
    return Headline("Most", "Hopper", gain)


def _gains(rows: list[Row]) -> list[Gain]:
    def gain(row: Row) -> Gain:
        model = str(row.case["model"])
        text = f"{1 - 1 / row.speedup:.0%} less host time a step at batch 1"
        return gain_of(row, text, model, expert_shape(model))

    return list(map(gain, select(rows, "step", batch=1)))


TABLES = {"step": for_each_run(bench.describe, "step")}
GAINS = {"step-graphs": _gains}
