# SPDX-License-Identifier: Apache-2.0
"""`compare` passes on a trained MoE model in each format, with every fast path on."""

import json
import sys

import pytest

from tests.integration import granite
from tests.marks import needs_block
from tests.sandbox import run
from vllm_overlay.core import launch

pytestmark = [pytest.mark.gpu, pytest.mark.full, needs_block]
OPTIONS = (
    *("--gpu-memory-utilization=0.02", "--kv-cache-memory-bytes=256M"),
    "--max-num-seqs=2",
    '--kernel-config={"enable_jit_warmup":false,"enable_flashinfer_autotune":false}',
)
# Or timings would choose which kernels are compared.
FORCED = {"VLLM_OVERLAY_LINEAR_GEMV": "always", "VLLM_OVERLAY_MOE_BACKEND": "block"}


@pytest.mark.parametrize("format", granite.FORMATS)
def test_perplexity_is_stocks(tmp_path, format):
    granite.write(tmp_path, format)
    result = tmp_path / "result.json"
    # The default for BF16 downloads headers when it starts.
    backend = ["--moe-backend=triton"] if format == "bf16" else []
    command = "-m", "vllm_overlay", "compare", tmp_path, "--json", result
    env = launch.environment(**FORCED)
    done = run(sys.executable, *command, "--", *OPTIONS, *backend, env=env, check=False)
    print(format, done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(result.read_text())
    assert found["stock_perplexity"] < 30  # The checkpoint was loaded as it should be.
    assert "block" in found["fast_paths"]["moe-dispatch"]
    assert {"linear-gemv", "decode-attention"} <= found["fast_paths"].keys()
