# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from vllm_overlay.harness.gains import Gain, gain_of
from vllm_overlay.harness.models import expert_shape
from vllm_overlay.harness.results import Row, mean_speedup, select
from vllm_overlay.harness.tables import Headline, card, newest_run, speedups
from vllm_overlay.suites.linear_gemv.models import published_name


def headline(rows: list[Row]) -> Headline:
    rows = newest_run(select(rows, "linear", m=1))
    gain = f"{mean_speedup(rows):.2f}x a one-token linear layer ({card(rows)})"
    return Headline("Most", "Hopper", gain)


def _format(row: Row) -> str:
    return str(row.case["shape"]).split()[0]


def _gains(rows: list[Row]) -> list[Gain]:
    """Over a model's kinds of layer that have the format of the largest."""
    found, rows = [], select(rows, "linear", m=1)
    for model in dict.fromkeys(str(row.case["model"]) for row in rows):
        own = newest_run(select(rows, "linear", model=model))
        largest = max(own, key=lambda row: row.details["floor_us"])
        own = [row for row in own if _format(row) == _format(largest)]
        text = f"{mean_speedup(own):.2f}x a one-token linear layer"
        shape = expert_shape(published_name(model))
        found.append(gain_of(largest, text, model, shape, format=_format(largest)))
    return found


TABLES = {"linear": speedups("linear", "model", "m", "M={}")}
GAINS = {"linear-gemv": _gains}
