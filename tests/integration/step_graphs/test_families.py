# SPDX-License-Identifier: Apache-2.0
"""With no GPU, each family's graphs give its model the very inputs that stock does.

vLLM's own runner, scheduler and metadata builders play the schedule. The model only
digests what they prepare. Each way has a fresh engine, so blocks get the same numbers.
"""

from dataclasses import replace

import pytest

from tests.integration.step_graphs.cases import play
from tests.integration.step_graphs.test_exact import CASES, FAMILIES
from tests.marks import needs_patch

pytestmark = [needs_patch("step-graphs"), pytest.mark.full]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_model_gets_what_stock_would_give_it(tmp_path, name):
    small, case = CASES["cpu"], FAMILIES[name]
    options = small.options | {"kv_cache_memory_bytes": 1 << 27} | case.options
    del options["block_size"]
    setup = small.setup | {"steps": 60, "digest": True}
    case = replace(case, options=options, setup=setup)
    runs = {}
    for way in ("off", "on", "stale blocks"):
        (work := tmp_path / way).mkdir()
        runs[way] = [rank[way] for rank in play(work, case, [way])]
    for off, on, stale in zip(*runs.values(), strict=True):
        print(on["calls"], on["seen"])
        # Data-parallel engines replay only while their batches pad to the same size.
        least = 5 if "data-parallel" in name else on["calls"]["stock step"]
        assert on["calls"]["inputs"] > least
        assert on["outcomes"] == off["outcomes"] != stale["outcomes"]
