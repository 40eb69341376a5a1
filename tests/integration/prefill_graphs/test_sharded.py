# SPDX-License-Identifier: Apache-2.0
"""Under tensor parallelism, a replayed prefill shards its own step's queries."""

from functools import partial

import pytest

from tests.integration.prefill_graphs.test_schedule import ON_CPU, TWO_RANKS, case
from tests.integration.step_graphs import models
from tests.integration.step_graphs.cases import play
from tests.marks import needs_patch

pytestmark = [needs_patch("prefill-graphs"), pytest.mark.full]
OPTIONS = ON_CPU | TWO_RANKS | {"block_size": 64, "async_scheduling": False}
OPTIONS |= {
    "max_model_len": 4096,
    "max_num_batched_tokens": 2304,
    "kv_cache_memory_bytes": 1 << 24,
    "hf_overrides": {"first_k_dense_replace": 1, "intermediate_size": 256},
}
GRAPHS = {"VLLM_OVERLAY_PREFILL_GRAPHS": "2304"}
# vLLM shards a prompt that is longer than the indexer's top-k of 2048.
PROMPTS = [700, 2100, 2303, 2050]


@pytest.mark.parametrize(("name", "cache"), [("v3.2", "auto"), ("glm-5", "fp8")])
def test_the_shards_cover_the_steps_tokens_and_not_the_graphs(tmp_path, name, cache):
    write = partial(models.sparse_mla, name=name)
    options = OPTIONS | {"kv_cache_dtype": cache}
    own = case(write, options, (), GRAPHS, prompts=PROMPTS, absent_card=True)
    first, second = play(tmp_path, own, ["on"], "prefill_graphs.sharded")
    assert first == second
    assert [sum(each.get("shards", ())) for each in first] == [0, *PROMPTS[1:]]
    assert all(each["replayed"] for each in first)
