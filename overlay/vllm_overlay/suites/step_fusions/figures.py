# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from vllm_overlay.harness.results import Row
from vllm_overlay.harness.shares import Shares
from vllm_overlay.harness.tables import Headline

_SHARES = Shares("step-fusions")


def headline(rows: list[Row]) -> Headline:
    return Headline("Most", "Hopper", _SHARES.headline(rows, "an INT4 step"))


TABLES = {"fusions": _SHARES.table}
GAINS = {"step-fusions": _SHARES.gains}
