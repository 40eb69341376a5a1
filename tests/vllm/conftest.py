# SPDX-License-Identifier: Apache-2.0
import logging
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests import older_builds
from tests.cards import card
from vllm.logger import _print_info_once, _print_warning_once
from vllm.overlay.device import current_device
from vllm.utils import mem_utils

# Now, before a test has vLLM's platform claim another.
current_device()
older_builds.install_if_asked()


@pytest.fixture
def pretend():
    """Call it as `tests.cards.card`. That holds until the test ends."""
    with ExitStack() as stack:
        yield lambda *what, **facts: stack.enter_context(card(*what, **facts))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty one. Returns a function that lists the tuner's files in it."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    return lambda: list(tmp_path.glob("overlay/*.json"))


@pytest.fixture
def log(caplog, monkeypatch):
    """vLLM's log, with its log-once memory cleared."""
    _print_info_once.cache_clear()
    _print_warning_once.cache_clear()
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    with caplog.at_level(logging.INFO, "vllm"):
        yield caplog


@pytest.fixture
def allocator_peak(monkeypatch):
    """vLLM's measurement of the warm-up's peak memory, on a made-up allocator."""
    if not hasattr(mem_utils, "PeakTracker"):
        pytest.skip("this vLLM sizes its KV cache before the warm-up")
    stats = {}

    def reach(size):
        stats["allocated_bytes.all.peak"] = size

    accelerator = mem_utils.torch.accelerator
    monkeypatch.setattr(accelerator, "memory_stats", lambda _: stats)
    monkeypatch.setattr(accelerator, "reset_peak_memory_stats", lambda _: reach(0))
    tracker = mem_utils.PeakTracker("cuda")
    token = mem_utils.active_peak_tracker.set(tracker)
    reach(7)
    yield SimpleNamespace(before=7, reach=reach, as_vllm_sees_it=tracker.peak)
    mem_utils.active_peak_tracker.reset(token)
