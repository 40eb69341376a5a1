# SPDX-License-Identifier: Apache-2.0
"""A pytest plugin under which vLLM's ROCm tests take an NVIDIA GPU for a gfx950."""

from unittest import mock

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """The tests ask for the platform as they are imported, to decide what to skip."""
    if not isinstance(collector, pytest.Module):
        return (yield)
    from vllm.platforms import current_platform
    from vllm_overlay.suites.rocm_dense_decode.emulation import rocm_attention

    rocm_attention()
    with mock.patch.object(current_platform, "is_rocm", return_value=True):
        return (yield)


@pytest.fixture(autouse=True)
def gfx950(request, monkeypatch):
    from vllm_overlay.suites.rocm_dense_decode.emulation import as_gfx950

    monkeypatch.setattr(request.module, "_on_gfx950", lambda: True)
    with as_gfx950():
        yield


@pytest.fixture
def default_vllm_config():
    from vllm.config import VllmConfig, set_current_vllm_config

    with set_current_vllm_config(VllmConfig()):
        yield
