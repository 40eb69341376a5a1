# SPDX-License-Identifier: Apache-2.0
"""A compiled engine answers as stock does, from a cold compile cache and a warm one.

Gemma's chains of norms are Inductor's own kernels. Two ranks may share a GPU.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.ranks import rank_variables
from tests.integration.step_graphs import models
from tests.integration.test_real_weights import FORCED
from tests.integration.test_reload import MOE, run_engine
from tests.marks import needs_patch
from tests.sandbox import ROOT
from vllm_overlay.core import launch
from vllm_overlay.suites.deepseek_v4.model import distance

pytestmark = [pytest.mark.gpu, needs_patch("step-fusions")]
# On an H200 rounding gives 0.003, and kernels that do not wait gave 0.07.
TOLERANCE = 0.015
ONE = MOE | {"moe_backend": "triton", "load_format": "seeded"}
ONE |= {"worker_extension_cls": "tests.integration.seeded.Extension"}
TWO = ONE | {"tensor_parallel_size": 2, "disable_custom_all_reduce": True}
TWO |= {"distributed_executor_backend": "external_launcher"}
TWO |= {"compilation_config": {"pass_config": {"fuse_allreduce_rms": False}}}


def decode(work, name, cache, options, **variables):
    """The ranks' one answer, and the first one's log."""

    path = os.pathsep.join([launch.environment()["PYTHONPATH"], str(ROOT)])
    variables |= {"VLLM_CACHE_ROOT": str(cache), "PYTHONPATH": path}

    def rank(number, own):
        result = work / f"{name}-{number}.json"
        found = run_engine(result, options, work / "model", **variables | own)
        return found["fresh"], found["log"]

    ranks = rank_variables(options.get("tensor_parallel_size", 1))
    with ThreadPoolExecutor() as pool:
        answers, logs = zip(*pool.map(rank, range(len(ranks)), ranks), strict=True)
    assert answers[0] == answers[-1]
    return answers[0], logs[0]


@pytest.mark.parametrize("options", [ONE, TWO], ids=["one rank", "two ranks"])
def test_overlapping_kernels_answer_as_stock_in_each_start(tmp_path, options):
    models.gemma4(tmp_path / "model")
    cache, off = tmp_path / "cache", {"VLLM_OVERLAY_DISABLE": "all"}
    with ThreadPoolExecutor() as pool:
        stock = pool.submit(decode, tmp_path, "stock", tmp_path / "own", options, **off)
        starts = {
            name: decode(tmp_path, name, cache, options, **FORCED)
            for name in ("cold", "warm")
        }
    assert any("gdc_wait" in file.read_text() for file in cache.rglob("*.py"))
    for name, (answer, log) in starts.items():
        assert ("Directly load" in log) == (name == "warm")
        assert "step-fusions      on" in log
        steps = zip(answer, stock.result()[0], strict=True)
        worst = max(distance([ours], [theirs]) for ours, theirs in steps)
        print(f"{name}: {worst:.4f}")
        assert worst < TOLERANCE
