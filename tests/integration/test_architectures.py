# SPDX-License-Identifier: Apache-2.0
"""A MoE architecture that stock starts does so with the overlay, and "on" is true."""

import json
import re
import sys

import pytest

from tests.marks import needs_block
from tests.sandbox import run
from tests.targets import absent_card_environment

pytestmark = needs_block
# ZAYA1's routes are its logits. The others' logits are in FP32.
SERVED = ("ZayaForCausalLM", "LagunaForCausalLM", "HYV3ForCausalLM", "HYV4ForCausalLM")
TROUBLE = re.compile(".*(trial failed|cannot read the layer|wrapped or replaced).*")


def start(directory, names, **variables):
    """Each architecture's result, which is None if it did not start, and its log."""
    directory.mkdir()
    script = "-m", "tests.integration.absent_card.architectures", directory, *names
    run(sys.executable, *script, env=absent_card_environment(**variables))
    results = {p.stem: json.loads(p.read_text()) for p in directory.glob("*.json")}
    logs = directory.glob("*.log")
    return {p.stem: (results.get(p.stem), p.read_text()) for p in logs}


@pytest.mark.timeout(3000)
@pytest.mark.full
@pytest.mark.parametrize(
    ("names", "least"), [(SERVED[:2], 2), ((), 40)], ids=["two", "all"]
)
def test_each_starts_and_the_block_serves_where_it_is_on(tmp_path, names, least):
    found = start(tmp_path / "overlay", names, VLLM_OVERLAY_MOE_BACKEND="block")
    started = {name: each for name, each in found.items() if each[0]}
    for name, (result, log) in started.items():
        assert not TROUBLE.search(log), name
        is_served = "moe_block_up" in result["captured"]
        assert result["active"]["moe-dispatch"] == is_served, name
    for name in names or SERVED:
        assert name in started, found[name][1][-4000:]
        assert "moe_block_up" in started[name][0]["captured"], name
    assert len(started) >= least
    if failed := found.keys() - started.keys():
        stock = start(tmp_path / "stock", failed, VLLM_OVERLAY_DISABLE="all")
        assert [name for name, (result, _) in stock.items() if result] == []
