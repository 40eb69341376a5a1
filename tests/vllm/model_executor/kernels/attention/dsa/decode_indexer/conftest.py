# SPDX-License-Identifier: Apache-2.0
import pytest

from vllm.model_executor.kernels.attention.dsa.decode_indexer import hooks, paged
from vllm_overlay.suites.dsv4_indexer.step import ROUNDING

WORKSPACE = "VLLM_OVERLAY_INDEXER_WORKSPACE_MB"


@pytest.fixture(params=["fused", "tiled", "paged"])
def run(request, monkeypatch):
    """Call a step on each route, and check that the route ran and was exact."""
    route = request.param
    if route == "paged":
        # As on a GPU with no FP8, and with no room for a tile.
        monkeypatch.setenv(WORKSPACE, "0")
        monkeypatch.setattr(paged, "_has_fp8", lambda: False)
    else:
        monkeypatch.setattr(paged, "_has_fp8", lambda: True)

    def call(step):
        before = hooks.calls.copy()
        step.indices.fill_(-2)
        indices = step(call.backend)
        assert hooks.calls - before == {route: 1}
        assert step.error() <= call.rounding
        return indices

    call.backend = "fused" if route == "fused" else "tiled"
    call.rounding = ROUNDING if route == "fused" else 1e-5
    return call
