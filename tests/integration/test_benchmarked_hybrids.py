# SPDX-License-Identifier: Apache-2.0
"""vLLM starts a hybrid model only if its cache has a block for each request."""

import sys

import pytest

from tests.marks import full, needs_block
from tests.sandbox import run
from tests.targets import absent_card_environment
from vllm_overlay.suites.serving.arms import Setup

BYTES_OF_A_BLOCK = """
import os, sys
from vllm_overlay.harness.absent import cards, device, launches
card = cards.CARDS["H200"]
device.install(card, 1)
launches.skip_all(card)
from vllm_overlay.harness.absent import engine
runner = engine.build_runner(engine.configure(sys.argv[1], sys.argv[2:]))
print((card.memory_gib << 30) // runner.kv_cache_config.num_blocks, flush=True)
os._exit(0)
"""
OTHERS = "qwen3.5-35b", "qwen3.5-35b+mtp3", "qwen4-35b", "nemotron-3-nano"


@needs_block
@pytest.mark.parametrize("model", ["qwen3.6-27b", *map(full, OTHERS)])
def test_the_server_for_whole_requests_has_enough_blocks(tmp_path, model):
    setup = Setup(model, [], 1, tmp_path, as_deployed=True)
    directory, *options = setup._random_model(tmp_path) + setup._limits()
    given = dict(each.partition("=")[::2] for each in options)
    cache = int(given["--kv-cache-memory-bytes"])
    others = (each for each in options if "memory" not in each)
    command = sys.executable, "-c", BYTES_OF_A_BLOCK, directory, *others
    block = int(run(*command, env=absent_card_environment()).stdout.split()[-1])
    assert cache // block >= int(given["--max-num-seqs"])
