# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite."""

from vllm_overlay.harness.results import Row
from vllm_overlay.harness.tables import Headline


def headline(rows: list[Row]) -> Headline:
    return Headline("Most", "Hopper", "Half the small kernels of a layer")
