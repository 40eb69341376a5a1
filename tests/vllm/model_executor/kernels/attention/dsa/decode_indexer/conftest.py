# SPDX-License-Identifier: Apache-2.0
import pytest
import torch

from tests.cards import card
from vllm.model_executor.kernels.attention.dsa.decode_indexer import (
    fused,
    hooks,
    paged,
    route,
)
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales
from vllm_overlay.harness.cpu_cuda import kernels_on
from vllm_overlay.suites.dsv4_indexer.step import ROUNDING

WORKSPACE = "VLLM_OVERLAY_INDEXER_WORKSPACE_MB"


@pytest.fixture
def cuda_source(device, monkeypatch):
    """The fused route runs Hopper's kernels. With no GPU, g++ compiles them."""
    if device != "cpu":
        if not current_platform.is_device_capability(90):
            pytest.skip("needs Hopper")
        torch.zeros(1, device=device)  # Loading a kernel needs CUDA's context.
        assert fused.cuda_kernels(512, 1, 64)
        yield
        return
    monkeypatch.setattr(
        fused,
        "cuda_kernels",
        lambda k, rows, heads, *block: (
            fused.Scorer.of(heads, rows, *block),
            fused.Selector(k),
        ),
    )
    with kernels_on(device), card(0, sms=9):
        yield


@pytest.fixture(params=["fused", "fused in Triton", "tiled", "paged"])
def run(request, monkeypatch):
    """Call a step on each route, and check that the route ran and was exact."""
    name = request.param.split()[0]
    if name == "paged":
        # As on a GPU with no FP8, and with no room for a tile.
        monkeypatch.setenv(WORKSPACE, "0")
    monkeypatch.setattr(paged, "_has_fp8", lambda: name != "paged")
    if request.param == "fused":
        request.getfixturevalue("cuda_source")
        monkeypatch.setattr(fused, "score_paged", None)
    else:
        monkeypatch.setattr(fused, "cuda_kernels", lambda *_: None)

    def call(step):
        before = hooks.calls.copy()
        step.indices.fill_(-2)
        indices = step(call.backend)
        assert hooks.calls - before == {name: 1}
        assert step.error() <= call.rounding
        return indices

    call.backend = "fused" if name == "fused" else "tiled"
    call.rounding = ROUNDING if name == "fused" else 1e-5
    return call


@pytest.fixture
def gpu(monkeypatch, pretend):
    def claim(major, minor, deep_gemm=True):
        pretend(10 * major + minor)
        capability = classmethod(lambda *_, **__: DeviceCapability(major, minor))
        monkeypatch.setattr(type(current_platform), "get_device_capability", capability)
        monkeypatch.setattr(current_platform, "is_cuda", lambda: True)
        monkeypatch.setattr(route, "has_deep_gemm", lambda: deep_gemm)
        uncached = mqa_logits_use_mx_scales.__wrapped__
        monkeypatch.setattr(route, "mqa_logits_use_mx_scales", uncached)

    return claim
