# SPDX-License-Identifier: Apache-2.0
"""Tests import the real vLLM through the overlay: on the GPU, or else interpreted."""

import os

import pytest
from hypothesis import settings

from tests.sandbox import ROOT, Sandbox
from vllm_overlay.core import cache
from vllm_overlay.core.install import Install
from vllm_overlay.core.merge import current_merge
from vllm_overlay.harness.cpu import emulate_gpu
from vllm_overlay.harness.gpu import gpu_name
from vllm_overlay.harness.offline import OFFLINE

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the slow tests too")


def set_up_environment():
    for name in [name for name in os.environ if "VLLM_OVERLAY_" in name]:
        del os.environ[name]
    # Kept between runs, for the bytecode that collects in the tree.
    trees = ROOT / ".pytest_cache" / "trees" / Install.find().version()
    os.environ.update(
        VLLM_OVERLAY_CACHE=str(trees),
        VLLM_CONFIG_ROOT=str(trees / "config"),  # Not the developer's own tables.
        VLLM_CACHE_ROOT=str(trees / "cache"),  # Nor their kernels and timings.
        VLLM_HOST_IP="127.0.0.1",
        RAY_USAGE_STATS_ENABLED="0",
        HF_HUB_OFFLINE="1",
        **OFFLINE,
    )
    cache.prune(trees, keep=cache.tree_path(current_merge(), trees))
    if gpu_name() is None:
        emulate_gpu()


# Now, since pytest may load a conftest that imports vLLM before any hook runs.
set_up_environment()


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and gpu_name() is None:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU with FP8"))
        elif item.get_closest_marker("full") and not config.getoption("--full"):
            item.add_marker(pytest.mark.skip(reason="slow: pass --full"))


@pytest.fixture(scope="session")
def device():
    return "cuda" if gpu_name() else "cpu"


@pytest.fixture(scope="session")
def sdist():
    """Returns a release's unpacked source distribution, which tests must not change."""
    from vllm_overlay.carry.rebasing.downloads import unpacked_release

    return unpacked_release


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)
