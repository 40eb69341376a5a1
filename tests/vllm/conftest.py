# SPDX-License-Identifier: Apache-2.0
import logging
from types import SimpleNamespace

import pytest

from vllm.logger import _print_info_once
from vllm.utils import mem_utils


@pytest.fixture
def log(caplog, monkeypatch):
    """vLLM's log, with its log-once memory cleared."""
    _print_info_once.cache_clear()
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
