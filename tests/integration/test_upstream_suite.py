# SPDX-License-Identifier: Apache-2.0
"""vLLM's own tests of the files that we patch, run through the overlay."""

import json
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.marks import full
from tests.repos import append
from tests.sandbox import PATCHED_FILES, SERIES, run
from vllm_overlay.core import launch
from vllm_overlay.harness.cpu import ENVIRONMENT

MOE = "model_executor/layers/fused_moe"
ORACLE = ["kernels/moe/test_moe_kernel_oracle.py"]
INDEXER = ["model_executor/layers/test_mla_short_prefill_indexer.py"]
# For each file that we patch, upstream's tests that have cases for a CPU.
SUITES = {
    "distributed/parallel_state.py": ["v1/engine/test_dp_world_group_port.py"],
    "envs.py": ["test_envs.py"],
    f"{MOE}/modular_kernel.py": ORACLE,
    f"{MOE}/oracle/fp8.py": ORACLE,
    "model_executor/kernels/mhc/tilelang.py": ["kernels/mhc/test_mhc_kernels.py"],
    "model_executor/layers/sparse_attn_indexer.py": INDEXER,
    "models/deepseek_v4/common/ops/cache_utils.py": [
        "kernels/attention/test_flashmla_sparse.py"
    ],
    "models/deepseek_v4/nvidia/model.py": [
        "model_executor/test_deep_gemm_warmup.py",
        "models/test_deepseek_dspark_packed_mapping.py",
        "models/test_deepseek_v4_fi_moe_ep.py",
    ],
    "v1/attention/backends/mla/indexer.py": [
        "v1/attention/test_indexer_dcp_localize.py",
        "v1/attention/test_indexer_deepseek_v4_slot_mapping.py",
    ],
    "v1/attention/ops/rocm_aiter_mla_sparse.py": [
        "v1/attention/test_rocm_glm5next_sparse.py"
    ],
    "v1/engine/utils.py": [
        "v1/engine/test_dp_placement_node_allowlist.py",
        "v1/engine/test_startup_watch_processes.py",
    ],
    "v1/worker/gpu/cudagraph_utils.py": [
        "v1/cudagraph/test_cudagraph_manager.py",
        "v1/spec_decode/test_dynamic_sd_cug.py",
        "v1/worker/test_gpu_dp_utils.py",
        "v1/worker/test_gpu_pcp_manager.py",
    ],
    "v1/worker/gpu/model_runner.py": [
        "v1/worker/test_gpu_batch_ordering.py",
        "v1/worker/test_gpu_model_runner_v2.py",
        "v1/worker/test_gpu_model_runner_v2_cudagraph_profiling.py",
        "v1/worker/test_gpu_model_runner_v2_eplb.py",
    ],
    # Upstream's tests of these all need a GPU, or it has none.
    f"{MOE}/runner/shared_experts.py": [],
    "models/deepseek_v4/amd/rocm.py": [],
    "models/deepseek_v4/attention.py": [],
    "models/deepseek_v41/common/ops/cache_utils.py": [],
    "v1/executor/ray_executor_v2.py": [],
}
# Each takes a minute or more.
SLOW = {"v1/engine/test_dp_world_group_port.py", "kernels/mhc/test_mhc_kernels.py"}
QUICK = {suite for suites in SUITES.values() for suite in suites} - SLOW
ROCM_SUITE = "tests/kernels/attention/test_rocm_triton_attn_dsv4.py"
# vLLM collects garbage for about a second after each test, to free GPU memory.
NO_CLEAN_UP = """
@pytest.fixture()
def should_do_global_cleanup_after_test():
    return False
"""


def test_every_patched_file_is_listed():
    assert {f"vllm/{path}" for path in SUITES} == {
        path for path in PATCHED_FILES if path.endswith(".py")
    }


@pytest.mark.parametrize(
    ("suites", "least"), [(QUICK, 500), full(SLOW, 2)], ids=["quick", "slow"]
)
def test_upstream_tests_fail_only_where_stock_does(sdist, tmp_path, suites, least):
    """Some cases ask for a GPU or a model, and fail without the patches too."""
    # Away from the source, which would otherwise be imported in place of the wheel.
    shutil.copytree(sdist(SERIES.release()) / "tests", tmp_path / "tests")
    append(tmp_path / "tests/conftest.py", NO_CLEAN_UP)
    files = [f"tests/{suite}" for suite in sorted(suites)]
    present = [file for file in files if (tmp_path / file).exists()]
    assert present == files or SERIES.release() != SERIES.base_version()

    def failures(disabled, *options):
        env = launch.environment(**ENVIRONMENT, VLLM_OVERLAY_DISABLE=disabled)
        env["GLOO_SOCKET_IFNAME"] = "lo"
        if suites is QUICK:
            del env["VLLM_HOST_IP"]  # One test expects its default, and none listens.
        command = (sys.executable, "-m", "pytest", "-qs", "--tb=line", *options)
        done = run(*command, *present, env=env, cwd=tmp_path, check=False)
        assert done.returncode in (0, 1), done.stdout + done.stderr
        return done, set(
            re.findall(r"^(?:FAILED|ERROR) (tests/\S+)", done.stdout, re.M)
        )

    done, failed = failures("")
    assert "applied: overlay-hooks" in done.stderr
    assert int(re.findall(r"(\d+) passed", done.stdout)[-1]) >= least
    if failed:
        assert failed - failures("all", "--last-failed")[1] == set()


@pytest.mark.gpu
def test_upstream_rocm_tests_fare_as_on_stock(sdist, tmp_path):
    """Some need AITER or an AMD GPU's instructions, and fail in both arms."""
    shutil.copytree(sdist(SERIES.release()) / "tests", tmp_path / "tests")
    shutil.copy(Path(__file__).with_name("gfx950_plugin.py"), tmp_path)
    # Two of them take a configuration from this model, which a directory stands for.
    opt = {"model_type": "opt", "architectures": ["OPTForCausalLM"], "dtype": "float16"}
    (tmp_path / "facebook/opt-125m").mkdir(parents=True)
    (tmp_path / "facebook/opt-125m/config.json").write_text(json.dumps(opt))

    def passing(disabled):
        env = launch.environment(VLLM_OVERLAY_DISABLE=disabled)
        env["PYTHONPATH"] += os.pathsep + str(tmp_path)
        options = ("-pgfx950_plugin", "--noconftest", "-n3", "-v", "--tb=line")
        command = (sys.executable, "-m", "pytest", *options, ROCM_SUITE)
        output = run(*command, env=env, cwd=tmp_path, check=False).stdout
        print(output)
        return set(re.findall(r"PASSED \S+::(.*\S)", output))

    with ThreadPoolExecutor() as pool:
        stock, patched = pool.map(passing, ["all", ""])
    assert patched == stock
    assert "test_sparse_attn_decode_gfx950_graph_replay" in patched
