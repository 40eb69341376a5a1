# SPDX-License-Identifier: Apache-2.0
import logging

import pytest

from vllm.logger import _print_info_once


@pytest.fixture
def log(caplog, monkeypatch):
    """vLLM's log, with its log-once memory cleared."""
    _print_info_once.cache_clear()
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    with caplog.at_level(logging.INFO, "vllm"):
        yield caplog
