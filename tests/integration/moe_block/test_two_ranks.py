# SPDX-License-Identifier: Apache-2.0
"""Two ranks with the block answer as one rank of stock does. They may share a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.ranks import rank_variables
from tests.integration.test_reload import MOE, run_engine
from tests.marks import needs_block
from vllm_overlay.harness.random_model import write_model
from vllm_overlay.suites.deepseek_v4.model import distance

pytestmark = [pytest.mark.gpu, needs_block]
# Stock's FP8 activations account for most of this. Other weights are 0.5 away.
TOLERANCE = 0.12
ONE = MOE | {"moe_backend": "triton"}
ONE |= {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
TWO = ONE | {"tensor_parallel_size": 2, "disable_custom_all_reduce": True}
TWO |= {"distributed_executor_backend": "external_launcher"}


def test_expert_parallel_ranks_answer_as_stock(tmp_path):
    write_model(tmp_path / "model", shared=256)

    def start(name, options, variables):
        result = tmp_path / f"{name}.json"
        found = run_engine(result, options, tmp_path / "model", **variables)
        return found["fresh"], found["log"]

    options = TWO | {"enable_expert_parallel": True}
    with ThreadPoolExecutor() as pool:
        stock = pool.submit(start, "stock", ONE, {"VLLM_OVERLAY_DISABLE": "all"})
        ranks = [
            pool.submit(start, n, options, own | {"VLLM_OVERLAY_MOE_BACKEND": "block"})
            for n, own in enumerate(rank_variables(2))
        ]
    (first, log), (second, _) = (rank.result() for rank in ranks)
    assert "E=128 N=128 K=2048 top-k=8: fused block from M=1" in log
    assert "no fused block" not in log
    assert first == second
    print(f"distance: {distance(first, stock.result()[0]):.4f}")
    assert distance(first, stock.result()[0]) < TOLERANCE
