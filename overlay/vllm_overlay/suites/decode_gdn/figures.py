# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from vllm_overlay.harness.results import Row
from vllm_overlay.harness.shares import Shares
from vllm_overlay.harness.tables import Headline

_SHARES = Shares("decode-gdn")


def headline(rows: list[Row]) -> Headline:
    return Headline(
        "Qwen3.5, Qwen3.6, Qwen4", "Hopper", _SHARES.headline(rows, "a step")
    )


TABLES = {"gdn": _SHARES.table}
GAINS = {"decode-gdn": _SHARES.gains}
